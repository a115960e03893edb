"""Tiles of which only the top left corner is valid, as at the edge of an array."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from tilemax.kernels.mosaic import registers
from tilemax.kernels.tile.axes import as_tile
from tilemax.kernels.tile.reducers import PAIRWISE, Kind, identity

Corner = Sequence[Any]  # Rows and columns. Either may be traced.


def fillpad(x: ArrayLike, valid_shape: Corner, value: ArrayLike) -> jax.Array:
    """`x` in its first `valid_shape` rows and columns, and `value` everywhere else."""
    return _filled(as_tile(x, "x"), valid_shape, "valid_shape", value)


def _filled(tile: jax.Array, corner: Corner, argument: str, value: ArrayLike) -> jax.Array:
    if not hasattr(corner, "__len__") or len(corner) != 2 or any(np.ndim(size) for size in corner):
        raise ValueError(
            f"{argument} must be a count of rows and a count of columns, got {corner!r}"
        )
    rows, columns = (
        registers.iota(tile, axis) < jnp.asarray(size, jnp.int32)
        for axis, size in enumerate(corner)
    )
    return jnp.where(rows & columns, tile, jnp.asarray(value, tile.dtype))


def _partial(name: str, kind: Kind) -> Callable[[ArrayLike, Corner, ArrayLike, Corner], jax.Array]:
    def combine(
        a: ArrayLike, a_valid_shape: Corner, b: ArrayLike, b_valid_shape: Corner
    ) -> jax.Array:
        a, b = as_tile(a, "a"), as_tile(b, "b")
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            raise ValueError(
                f"a and b must be alike, got {a.dtype}{list(a.shape)} and {b.dtype}{list(b.shape)}"
            )
        fill = identity(kind, a.dtype)
        a, b = (
            _filled(a, a_valid_shape, "a_valid_shape", fill),
            _filled(b, b_valid_shape, "b_valid_shape", fill),
        )
        return PAIRWISE[kind](a, b)

    combine.__name__ = combine.__qualname__ = name
    combine.__doc__ = (
        f"The {kind} where both tiles are valid, a copy where one is, and elsewhere the identity."
    )
    return combine


part_add, part_mul = _partial("part_add", "sum"), _partial("part_mul", "prod")
part_max, part_min = _partial("part_max", "max"), _partial("part_min", "min")
