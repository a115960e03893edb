"""The checks that operations share, on the values that users pass. Those may be traced."""

import inspect
import os
import pathlib
import warnings
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

_KINDS: dict[DTypeLike, str] = {
    jnp.integer: "an integer",
    jnp.floating: "a floating-point",
    jnp.bool_: "the bool",
}


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issues a warning at the line that called into the library."""
    package = str(pathlib.Path(__file__).parents[1]) + os.sep
    warnings.warn(message, category, skip_file_prefixes=(package,), stacklevel=2)


def is_known(tree: object) -> bool:
    """Whether it can be read while tracing."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def as_array(value: object, name: str) -> jax.Array:
    try:
        return jnp.asarray(value)
    except OverflowError as error:
        message = f"{name} must fit in 32 bits unless jax_enable_x64 is on, got {value}"
        raise ValueError(message) from error
    except (TypeError, ValueError) as error:
        message = f"{name} must be an array of numbers, got {type(value).__name__}"
        raise TypeError(message) from error


def typed_array(value: object, name: str, kind: DTypeLike) -> jax.Array:
    """`value` as an array of this kind: `jnp.integer`, `jnp.floating` or `jnp.bool_`."""
    array = as_array(value, name)
    if not jnp.issubdtype(array.dtype, kind):
        raise ValueError(f"{name} must have {_KINDS[kind]} dtype, got {array.dtype}")
    return array


def trailing_axes_fit(shape: Sequence[int], full: Sequence[int]) -> bool:
    """Whether each of the last axes that both shapes have is 1 or as long as it is in `full`."""
    return all(size in (1, length) for size, length in zip(shape[::-1], full[::-1], strict=False))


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


def saturated(value: ArrayLike) -> jax.Array:
    """Integers as int32, where those that do not fit become the least or the greatest.

    A cast would wrap them.
    """
    on_host = is_known(value) and not isinstance(value, jax.Array)
    array = np.asarray(value) if on_host else jnp.asarray(value)
    own, narrow = jnp.iinfo(array.dtype), jnp.iinfo(jnp.int32)
    if own.max > narrow.max:
        array = array.clip(max(own.min, narrow.min), narrow.max)
    return jnp.asarray(array.astype(np.int32))


def beyond_int32(value: ArrayLike) -> int | None:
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
