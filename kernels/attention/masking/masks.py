"""Which keys each query may see."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tilemax.kernels.attention.masking.formulas import (
    Along,
    Formula,
    Parameter,
    integers,
    typed_array,
)
from tilemax.kernels.checks import beyond_int32, from_zeros_and_ones, is_known, taking
from tilemax.kernels.transforms.debugging import opaque

_INT32_MAX = 2**31 - 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Mask(Formula):
    """A pytree that says, for an `ix`, whether that query sees that key.

    Combine masks with `&`, `|` and `~`.
    """

    # Has NumPy and JAX leave `array & mask` to us.
    __array_ufunc__ = None
    __array_priority__ = 1000

    def __and__(self, other: Any) -> "Mask":
        return Mask.of(_both, self, as_mask(other))

    def __or__(self, other: Any) -> "Mask":
        return Mask.of(_either, self, as_mask(other))

    def __invert__(self) -> "Mask":
        return Mask.of(_not, self)

    __rand__, __ror__ = __and__, __or__

    def __bool__(self) -> bool:
        raise TypeError(
            "a mask has no truth value: combine masks with &, | and ~, not with `and`, `or` and `not`"
        )

    def pads(self, side: Along) -> bool:
        """Whether the mask is meant to hide whole queries ("q") or keys ("kv"), which may then hold anything."""
        inner = [part.pads(side) for part in self.parts if isinstance(part, Mask)]
        if inner:
            return all(inner) if self.rule is _either else any(inner)
        if self.rule is _valid:
            return self.parts[0].along == side
        if self.rule is _dense:
            return self.parts[0].array.shape[-1 if side == "q" else -2] == 1
        return self.rule is _padded_segments or (self.rule is _prefix and side == "kv")


def as_mask(mask: Any, name: str = "mask") -> Mask:
    """A mask object from one, from a function of `ix`, or from a boolean array."""
    if isinstance(mask, Mask):
        return mask
    return from_function(mask) if callable(mask) else Mask.of(_dense, _booleans(mask, name, "all"))


def causal(*, window_size: Any = None) -> Mask:
    """`q_pos - window_size < kv_pos <= q_pos`: the window counts the token itself."""
    return Mask.of(_causal, _count(window_size, "window_size", least=1))


def window(*, left: Any = None, right: Any = None) -> Mask:
    """`q_pos - left <= kv_pos <= q_pos + right`. None leaves that side open."""
    return Mask.of(
        _window, _count(left, "left", least=-_INT32_MAX), _count(right, "right", least=-_INT32_MAX)
    )


def chunked(size: Any) -> Mask:
    """`q_pos // size == kv_pos // size`."""
    return Mask.of(_chunked, _count(size, "size", least=1, optional=False))


@opaque
def prefix(length: Any) -> Mask:
    """`kv_pos < length`, for a scalar or one length per batch entry.

    A prefix LM is `causal() | prefix(length)`.
    """
    return Mask.of(_prefix, _count(length, "length", least=0, along="batch", optional=False))


@opaque
def segments(q_ids: Any, kv_ids: Any = None, *, pad_id: Any = None) -> Mask:
    """Tokens with equal ids, of shape (*B, T) and (*B, S), see each other.

    `pad_id` matches nothing.
    """
    queries = _ids(q_ids, "q_ids", "q")
    keys = (
        _ids(q_ids, "q_ids, used for the keys too,", "kv")
        if kv_ids is None
        else _ids(kv_ids, "kv_ids", "kv")
    )
    ids = [queries, keys, *([] if pad_id is None else [_ids(pad_id, "pad_id", "nothing")])]
    dtype = jnp.int64 if any(x.array.itemsize == 8 for x in ids) else jnp.int32
    return Mask.of(
        _segments if pad_id is None else _padded_segments,
        *jax.tree.map(lambda x: x.astype(dtype), ids),
    )


@opaque
def valid(*, q: Any = None, kv: Any = None) -> Mask:
    """Hides the queries (*B, T) and keys (*B, S) that are False.

    What they hold has no effect, NaN included.
    """
    queries = None if q is None else Mask.of(_valid, _booleans(q, "masks.valid's q", "q"))
    keys = None if kv is None else Mask.of(_valid, _booleans(kv, "masks.valid's kv", "kv"))
    if queries is None or keys is None:
        return next((mask for mask in (queries, keys) if mask is not None), window())
    return queries & keys


@opaque
def dense(array: Any) -> Mask:
    """A boolean array of shape (*B, H, T, S), with 1 on any axis."""
    return Mask.of(_dense, _booleans(array, "mask", "all"))


def from_function(fn: Callable[[Any], Any]) -> Mask:
    """`fn(ix) -> bool`, in elementwise `jnp` code that may index the arrays it closes over."""
    if not callable(fn):
        raise TypeError(f"fn must be a function of ix, got {type(fn).__name__}")
    if fn in (causal, window, chunked, prefix, segments, valid, dense, from_function):
        raise TypeError(
            f"mask must be the result of calling masks.{fn.__name__}(...), got the function itself"
        )
    return Mask.of(_from_function, taking(fn, "a mask function", "ix"))


def _booleans(value: Any, name: str, along: Along) -> Parameter:
    array = from_zeros_and_ones(typed_array(value, name, jnp.generic), value, name)
    return Parameter(typed_array(array, name, jnp.bool_), name, along)


def _ids(value: Any, name: str, along: Along) -> Parameter:
    """They keep 64 bits if they may need them."""
    array = typed_array(value, name, jnp.integer)
    if not is_known(value) or (isinstance(value, jax.Array) and value.itemsize < 8):
        return Parameter(array, name, along)
    if (large := beyond_int32(value)) is not None and np.asarray(value).itemsize > array.itemsize:
        raise ValueError(f"{name} must fit in int32 unless jax_enable_x64 is on, got {large}")
    return Parameter(array.astype(jnp.int32) if large is None else array, name, along)


def _count(
    value: Any, name: str, *, least: int, along: Along = "nothing", optional: bool = True
) -> Any:
    """A Python integer stays one, so that the tiles to visit are known when tracing."""
    if value is None and optional:
        return None
    is_scalar = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    count = min(int(value), _INT32_MAX) if is_scalar else integers(value, name, along)
    if is_known(value) and np.any(np.asarray(value) < least):
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return count


# The rules compare a difference with the window, as adding a huge window to a position would
# overflow.
def _causal(ix: Any, window_size: Any) -> Any:
    before = ix.kv_pos <= ix.q_pos
    return before if window_size is None else before & (ix.q_pos - ix.kv_pos < window_size)


def _window(ix: Any, left: Any, right: Any) -> Any:
    after_left = True if left is None else ix.q_pos - ix.kv_pos <= left
    return jnp.logical_and(after_left, True if right is None else ix.kv_pos - ix.q_pos <= right)


def _chunked(ix: Any, size: Any) -> Any:
    return ix.q_pos // size == ix.kv_pos // size


def _prefix(ix: Any, length: Any) -> Any:
    return ix.kv_pos < length


def _segments(ix: Any, q_id: Any, kv_id: Any) -> Any:
    return q_id == kv_id


def _padded_segments(ix: Any, q_id: Any, kv_id: Any, pad_id: Any) -> Any:
    # Either test against `pad_id` implies the other, but each lets the schedule see one side's
    # padding.
    return (q_id == kv_id) & (q_id != pad_id) & (kv_id != pad_id)


def _valid(ix: Any, is_valid: Any) -> Any:
    return is_valid


def _dense(ix: Any, visible: Any) -> Any:
    return visible


def _from_function(ix: Any, fn: Callable[[Any], Any]) -> Any:
    return typed_array(fn(ix), "the result of a mask function", jnp.bool_)


def _both(ix: Any, a: Callable[[Any], Any], b: Callable[[Any], Any]) -> Any:
    return a(ix) & b(ix)


def _either(ix: Any, a: Callable[[Any], Any], b: Callable[[Any], Any]) -> Any:
    return a(ix) | b(ix)


def _not(ix: Any, a: Callable[[Any], Any]) -> Any:
    return ~a(ix)
