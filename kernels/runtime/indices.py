"""Arithmetic on indices inside a kernel."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

# Indices are int32, with room for tiles that hang over the end.
INDEX_LIMIT = 2**31 - 2**24


def divide(number: Any, divisor: Any) -> tuple[jax.Array, jax.Array]:
    """Quotient and remainder of a non-negative int32, without the instructions that signs would cost."""
    number, divisor = (jnp.asarray(x, jnp.int32).astype(jnp.uint32) for x in (number, divisor))
    return lax.div(number, divisor).astype(jnp.int32), lax.rem(number, divisor).astype(jnp.int32)
