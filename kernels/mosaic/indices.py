"""Arithmetic on indices inside a kernel."""

import jax
import jax.numpy as jnp
from jax import lax

# It is known when the kernel is traced, or else int32.
Index = int | jax.Array
# Indices are int32, with room for tiles that hang over the end.
INDEX_LIMIT = 2**31 - 2**24


def int32s(*indices: Index) -> list[jax.Array]:
    return [jnp.asarray(index, jnp.int32) for index in indices]


def divide(number: Index, divisor: Index) -> tuple[jax.Array, jax.Array]:
    """Quotient and remainder of a number that is not negative, which saves instructions."""
    a, b = (x.astype(jnp.uint32) for x in int32s(number, divisor))
    return lax.div(a, b).astype(jnp.int32), lax.rem(a, b).astype(jnp.int32)
