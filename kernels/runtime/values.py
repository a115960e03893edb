"""Checks on the values that users pass, which may be traced."""

import jax
import jax.numpy as jnp
import numpy as np


def is_known(tree: object) -> bool:
    """Whether it can be read while tracing."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def from_zeros_and_ones(array: jax.Array, given: object, name: str) -> jax.Array:
    """Integers, as tokenizers give them, become booleans. `given` is what `array` was made from.

    Other known values, such as ids, are a mistake. Traced ones cannot be checked, and count as true.
    """
    if not jnp.issubdtype(array.dtype, jnp.integer):
        return array
    if is_known(given):
        values = np.asarray(given)
        if (others := values[(values != 0) & (values != 1)]).size:
            raise ValueError(f"{name} must hold booleans, or integers that are 0 or 1, got {others[0]}")
    return array != 0
