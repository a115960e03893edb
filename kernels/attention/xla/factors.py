"""Rounds an array as XLA's matmuls would round it."""

import jax
from jax import lax

from tilemax.kernels.attention.plan.problem import Problem
from tilemax.kernels.attention.plan.results import rounded_to
from tilemax.kernels.mosaic import registers


def as_factor(problem: Problem, x: jax.Array) -> jax.Array:
    """Rounds `x` as a matmul would, so that the matmul and a sum beside it see the same numbers."""
    if problem.rules.precision.is_16_bit:
        return x if x.dtype == problem.q.dtype else rounded_to(x, problem.q.dtype)
    if not problem.rules.precision.allows_tf32:
        return x
    return lax.platform_dependent(x, cuda=registers.as_tf32, default=lambda x: x)
