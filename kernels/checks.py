"""Checks on the values that users pass, which may be traced."""

import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np


def is_known(tree: object) -> bool:
    """Whether it can be read while tracing."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def from_zeros_and_ones(array: jax.Array, given: object, name: str) -> jax.Array:
    """Integers, as tokenizers give them, become booleans. `given` is what `array` was made from.

    Other known values, such as ids, are a mistake. Traced ones cannot be checked, and count as
    true.
    """
    if not jnp.issubdtype(array.dtype, jnp.integer):
        return array
    if is_known(given):
        values = np.asarray(given)
        if (others := values[(values != 0) & (values != 1)]).size:
            raise ValueError(
                f"{name} must hold booleans, or integers that are 0 or 1, got {others[0]}"
            )
    return array != 0


def saturated(value: jax.typing.ArrayLike) -> jax.Array:
    """Integers as int32, where those that do not fit become the least or the greatest.

    A cast would wrap them.
    """
    array = (
        np.asarray(value)
        if is_known(value) and not isinstance(value, jax.Array)
        else jnp.asarray(value)
    )
    own, narrow = jnp.iinfo(array.dtype), jnp.iinfo(jnp.int32)
    if own.max > narrow.max:
        array = array.clip(max(own.min, narrow.min), narrow.max)
    return jnp.asarray(array.astype(np.int32))


def beyond_int32(value: jax.typing.ArrayLike) -> int | None:
    """The first of these known integers that does not fit, if any."""
    array, limits = np.asarray(value), np.iinfo(np.int32)
    return next(map(int, array[(array < limits.min) | (array > limits.max)]), None)


def taking[Function: Callable[..., object]](fn: Function, name: str, *parameters: str) -> Function:
    """`fn`, once it is known to be a function of these."""
    expected = f"{name} must be a function of ({', '.join(parameters)})"
    if not callable(fn):
        raise TypeError(f"{expected}, got {type(fn).__name__}")
    try:
        signature = inspect.signature(fn, follow_wrapped=False)
    except ValueError:  # Built-in functions have none.
        return fn
    try:
        signature.bind(*parameters)
    except TypeError:
        raise TypeError(f"{expected}, got one of {signature}") from None
    return fn
