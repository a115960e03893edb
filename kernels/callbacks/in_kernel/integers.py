"""Integer primitives for the cases that XLA defines and the GPU does not, such as division by 0.

`bits` is the width of the callback's own dtype. LLVM removes the checks when a divisor or a shift
count is a constant.
"""

from collections.abc import Callable

import jax
import numpy as np
from jax import lax

from tilemax.kernels.callbacks.in_kernel.conversions import full, where
from tilemax.kernels.mosaic import libdevice, registers

Array = jax.Array


def _all_ones(like: Array) -> Array:
    return full(like, int(~np.zeros((), like.dtype)))


def invert(x: Array) -> Array:
    return x ^ _all_ones(x)


def _is_minus_one(x: Array) -> Array:
    return x == -1 if x.dtype.kind == "i" else full(x, False, bool)


def _safe_divisor(b: Array) -> Array:
    return where((b == 0) | _is_minus_one(b), 1, b)


def quotient(a: Array, b: Array) -> Array:
    return where(b == 0, _all_ones(a), where(_is_minus_one(b), 0 - a, lax.div(a, _safe_divisor(b))))


def remainder(a: Array, b: Array) -> Array:
    return where(b == 0, a, lax.rem(a, _safe_divisor(b)))


def _unsigned(x: Array, bits: int) -> Array:
    """Returns the low `bits` bits of `x` as an unsigned value."""
    word = registers.bitcast(x, f"u{x.dtype.itemsize}")
    return word if bits == 8 * x.dtype.itemsize else word & (2**bits - 1)


def _shift(shift: Callable[[Array, Array], Array], x: Array, count: Array, *, bits: int) -> Array:
    count = _unsigned(count, bits)
    return registers.bitcast(where(count < bits, shift(_unsigned(x, bits), count), 0), x.dtype)


def shift_left(x: Array, count: Array, *, bits: int) -> Array:
    return _shift(lax.shift_left, x, count, bits=bits)


def shift_right_logical(x: Array, count: Array, *, bits: int) -> Array:
    return _shift(lax.shift_right_logical, x, count, bits=bits)


def shift_right_arithmetic(x: Array, count: Array, *, bits: int) -> Array:
    """Shifts right and repeats the top bit, even that of an unsigned value."""
    signed = f"i{x.dtype.itemsize}"
    spare = 8 * x.dtype.itemsize - bits
    count = lax.min(_unsigned(count, bits), full(x, bits - 1, f"u{x.dtype.itemsize}"))
    count = registers.bitcast(count, signed)
    return registers.bitcast((registers.bitcast(x, signed) << spare >> spare) >> count, x.dtype)


def population_count(x: Array, *, bits: int) -> Array:
    return registers.bitcast(libdevice.function("population_count")(_unsigned(x, bits)), x.dtype)


def leading_zeros(x: Array, *, bits: int) -> Array:
    zeros = registers.bitcast(libdevice.function("clz")(_unsigned(x, bits)), x.dtype)
    return zeros - (8 * x.dtype.itemsize - bits)
