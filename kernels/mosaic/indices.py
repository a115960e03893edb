"""Arithmetic on indices inside a kernel."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from tilemax.kernels.mosaic import registers

# It is known when the kernel is traced, or else int32.
Index = int | jax.Array
# Indices are int32, with room for tiles that hang over the end.
INDEX_LIMIT = 2**31 - 2**24


def int32s(*indices: Index) -> list[jax.Array]:
    return [jnp.asarray(index, jnp.int32) for index in indices]


def divide(number: Index, divisor: Index) -> tuple[jax.Array, jax.Array]:
    """Quotient and remainder of a number that is not negative, which saves instructions."""
    a, b = (x.astype(jnp.uint32) for x in int32s(number, divisor))
    b = registers.expand(b, a) if a.ndim else b
    return lax.div(a, b).astype(jnp.int32), lax.rem(a, b).astype(jnp.int32)


def anew(counter: Index, *indices: Index) -> list[jax.Array]:
    """The same indices, which ptxas cannot tell from new ones each time that a counter moves.

    It would keep in registers whatever does not change in a loop, such as each array's address.
    """
    return [index + (jnp.asarray(counter) >> 31) for index in indices]


def unravel(number: Index, shape: Sequence[int]) -> list[jax.Array]:
    """The index along each axis of an element of a flat array."""
    index: list[jax.Array] = []
    for size in reversed(shape):
        number, position = divide(number, size)
        index.insert(0, position)
    return index
