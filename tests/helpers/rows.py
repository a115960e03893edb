"""Compares an operation with its reference, in values and gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import tilemax
from tests.helpers.attention import quick_jit, typical_size
from tilemax import reference

SOFTMAXES = ["softmax", "log_softmax"]
REDUCTIONS = ["logsumexp", "sum", "prod", "max", "min", "argmax", "argmin"]
# A unit in the last place for the 16-bit types, which round once. Float32 sums many roundings.
TOLERANCES = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 2e-5, "float64": 1e-12}


def normal(shape, dtype=jnp.float32, seed=0, scale=1.0):
    return np.asarray(np.random.default_rng(seed).normal(size=shape) * scale).astype(dtype)


def input_for(op, shape, dtype=jnp.float32, seed=0):
    """A long product stays in range only if its factors are near 1 in size."""
    x = normal(shape, np.float64, seed)
    return np.asarray(np.sign(x + 1) * np.exp(x / 32) if op == "prod" else 2 * x).astype(dtype)


def coins(shape, seed=0, chance=0.7):
    return np.asarray(np.random.default_rng(seed).random(shape) < chance)


def is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def with_gradients(fn):
    """`fn`'s results, and its gradients for cotangents that every dtype holds exactly."""

    def run(*args):
        results, pull = jax.vjp(fn, *args)

        def cotangent(x):
            if not is_float(x):
                return np.zeros(x.shape, jax.dtypes.float0)
            exact = np.round(normal(x.shape, seed=9) * 8) / 8 + 1 / 16
            return jnp.zeros_like(x) + exact.astype(x.dtype)

        return results, [
            x for x in jax.tree.leaves(pull(jax.tree.map(cotangent, results))) if is_float(x)
        ]

    return run


def assert_close(actual, expected, tolerance=None, spread=4):
    """Relative to each element, and as much again to a typical one, for sums that cancel."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if not is_float(want):
            np.testing.assert_array_equal(got, want)
            continue
        relative = max(tolerance or 0, TOLERANCES[want.dtype.name])
        least = float(jnp.finfo(want.dtype).smallest_subnormal)
        got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
        absolute = relative * typical_size(want, spread) / 4 + least
        np.testing.assert_allclose(got, want, rtol=relative, atol=absolute)


class On:
    """The library, with every call on one backend."""

    def __init__(self, backend):
        self.backend = backend

    def __getattr__(self, name):
        return functools.partial(getattr(tilemax, name), backend=self.backend)


def agree(call, backend, *args, **limits):
    """`call(library, *args)` gives the reference's values and gradients."""
    actual, expected = quick_jit(
        lambda *args: [
            with_gradients(functools.partial(call, library))(*args)
            for library in (On(backend), reference)
        ]
    )(*args)
    assert_close(actual, expected, **limits)
