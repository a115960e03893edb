"""Reductions along a tile's rows or columns, the expansions that undo them, and the softmax made of both."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from tilemax.kernels.mosaic import registers
from tilemax.kernels.tile.reducers import AlongTile, Kind, widen
from tilemax.kernels.tile.summaries import Extremum

_LINES = ("column", "row")  # What a reduction along each axis gives one value for.


def as_tile(value: ArrayLike, argument: str) -> jax.Array:
    tile = jnp.asarray(value)
    if tile.ndim != 2:
        raise ValueError(f"{argument} must be a tile with 2 axes, got shape {tile.shape}")
    return tile


def softmax(x: ArrayLike, axis: int = 1) -> jax.Array:
    """The softmax within a tile, computed in float32."""
    gaps, over, dtype = _below_maximum(x, axis)
    weights = registers.exp(gaps)
    return (weights * over.spread(1 / over.within("sum", weights))).astype(dtype)


def log_softmax(x: ArrayLike, axis: int = 1) -> jax.Array:
    """The logarithm of the softmax within a tile, computed in float32."""
    gaps, over, dtype = _below_maximum(x, axis)
    return (gaps - over.spread(jnp.log(over.within("sum", registers.exp(gaps))))).astype(dtype)


def _below_maximum(x: ArrayLike, axis: int) -> tuple[jax.Array, AlongTile, Any]:
    if axis not in range(-2, 2):
        raise ValueError(f"axis must be 0 or 1, got {axis!r}")
    tile = _floats(x)
    values = widen(tile)
    over = AlongTile(values, axis % 2)
    return values - over.spread(over.within("max", values)), over, tile.dtype


def _floats(x: ArrayLike) -> jax.Array:
    tile = as_tile(x, "x")
    return tile if jnp.issubdtype(tile.dtype, jnp.floating) else tile.astype(jnp.float32)


def _named[F: Callable[..., jax.Array]](function: F, axis: int, name: str, doc: str) -> F:
    function.__name__ = function.__qualname__ = f"{_LINES[axis][:3]}_{name}"
    function.__doc__ = doc.format(line=_LINES[axis])
    return function


def _reduction(kind: Kind, axis: int) -> Callable[[ArrayLike], jax.Array]:
    def reduce(x: ArrayLike) -> jax.Array:
        tile = as_tile(x, "x")
        result = AlongTile(tile, axis).within(kind, widen(tile))
        return result.astype(tile.dtype) if jnp.issubdtype(tile.dtype, jnp.floating) else result

    return _named(
        reduce, axis, kind, f"The {kind} of each {{line}}. 16-bit floats are combined in float32."
    )


def _position(kind: Literal["max", "min"], axis: int) -> Callable[[ArrayLike], jax.Array]:
    def position(x: ArrayLike) -> jax.Array:
        tile = widen(as_tile(x, "x"))
        return Extremum(kind).merge([(tile, registers.iota(tile, axis))], AlongTile(tile, axis))[1]

    return _named(
        position,
        axis,
        f"arg{kind}",
        f"The int32 index of each {{line}}'s first NaN, or else first {kind}.",
    )


def _spread(v: ArrayLike, tile: jax.Array, axis: int) -> jax.Array:
    vector, length = jnp.asarray(v), tile.shape[1 - axis]
    if vector.shape != (length,):
        raise ValueError(
            f"v must have shape {(length,)}, one value for each {_LINES[axis]}, got shape {vector.shape}"
        )
    return AlongTile(tile, axis).spread(vector)


def _expansion(axis: int) -> Callable[[ArrayLike, ArrayLike], jax.Array]:
    def expand(v: ArrayLike, like: ArrayLike) -> jax.Array:
        return _spread(v, as_tile(like, "like"), axis)

    return _named(
        expand,
        axis,
        "expand",
        "A tile with the shape and layout of `like`, whose {line} `i` is all `v[i]`.",
    )


def _expdif(axis: int) -> Callable[[ArrayLike, ArrayLike], jax.Array]:
    def expdif(x: ArrayLike, v: ArrayLike) -> jax.Array:
        tile = _floats(x)
        values = widen(tile)
        shift = _spread(jnp.asarray(v).astype(values.dtype), values, axis)
        return registers.exp(
            values - jnp.where((values == -jnp.inf) & (shift == -jnp.inf), 0.0, shift)
        ).astype(tile.dtype)

    return _named(
        expdif,
        axis,
        "expand_expdif",
        "`exp(x - v)` with a `v` for each {line}, and 0 where both are -inf.",
    )


row_max, col_max = _reduction("max", 1), _reduction("max", 0)
row_min, col_min = _reduction("min", 1), _reduction("min", 0)
row_sum, col_sum = _reduction("sum", 1), _reduction("sum", 0)
row_prod, col_prod = _reduction("prod", 1), _reduction("prod", 0)
row_argmax, col_argmax = _position("max", 1), _position("max", 0)
row_argmin, col_argmin = _position("min", 1), _position("min", 0)
row_expand, col_expand = _expansion(1), _expansion(0)
row_expand_expdif, col_expand_expdif = _expdif(1), _expdif(0)
