"""The arithmetic around the backward pass that keeps rounding from spoiling a gradient.

A logit's cotangent is its weight times `dO . v - dO . out`, and a row's cotangents sum to about 0.
On trained heads both of those cancel nearly all that went into them, so a rounding that is made on
one side alone can outgrow the result.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from tilemax.kernels.attention.plan import schedule
from tilemax.kernels.attention.plan.problem import Problem
from tilemax.kernels.attention.plan.results import Attended, rounded_to
from tilemax.kernels.attention.plan.tiles import BackwardPolicy
from tilemax.kernels.attention.xla import factors
from tilemax.kernels.dispatch.backends import Choice
from tilemax.kernels.mosaic import registers, terms

Array = jax.Array
_SAMPLED_KEYS = 64
# Where padding leaves fewer of them than this, one unusual key could become the centre.
_FEWEST_SAMPLES = 8


def mean_d_weight(
    problem: Problem, saved: Attended, d_out: Array, choice: Choice, tiles: BackwardPolicy | None
) -> Array:
    """Returns `dO . out` as (*B, H, T), with the roundings of the backward pass's `dO . v`.

    `tiles` is the kernel's policy, or None on XLA.
    """
    out = saved.unrounded(problem.dtype)
    if tiles is None:
        products = out * factors.as_factor(problem, d_out)
    elif problem.rules.precision.is_16_bit:
        products = out * d_out
    elif tiles.in_terms:
        # The kernel leaves out the product of the two low parts. That matters where one key has
        # nearly all of a row's weight, and that key's value is then the output times the total.
        total = jnp.maximum(saved.total, 1).mT[..., None]
        high, low = (x.astype(out.dtype) for x in terms.split_array(d_out))
        low_of_value = terms.split_array(jnp.nan_to_num(out * total))[1].astype(out.dtype)
        products = out * (high + low) - low * low_of_value / total
    else:
        products = out * registers.as_tf32(d_out, ties_away=choice.gpu.capability < 90)
    return products.sum(-1).mT


def key_centre(problem: Problem) -> Array:
    """Returns what a head's keys have in common, as (*B, Hkv, D), for dQ's product to leave out.

    dQ multiplies the rounding of the logits' cotangents by the keys, offset and all. Any centre
    gives the same exact dQ, so it is taken from a sample. A feature's centre is its mean, but at
    most twice its least magnitude: no sampled key grows, and keys with no offset stay as they are.
    """
    # The first key is often a sink token, which is unlike the rest.
    last = jnp.asarray(problem.lengths[1] - 1, jnp.int32)
    places = jnp.linspace(jnp.minimum(last, 1), last, _SAMPLED_KEYS).astype(jnp.int32)
    keys = jnp.take(problem.k, places, axis=-3, mode="clip").astype(problem.dtype)
    counts = jnp.isfinite(keys)
    if (in_use := schedule.in_use_if_padded(problem, 1)) is not None:
        counts &= jnp.take(in_use, places, axis=-1, mode="clip")[..., None, None]
    # These four statistics share one reduction, so that they take one launch.
    starts = tuple(keys.dtype.type(x) for x in (jnp.inf, -jnp.inf, 0, 0))
    folded: tuple[Array | int, ...] = keys, keys, keys, 1
    columns = tuple(jnp.where(counts, x, y) for x, y in zip(folded, starts, strict=True))
    least, greatest, total, count = lax.reduce(columns, starts, _combine, [counts.ndim - 3])
    mean = jnp.nan_to_num(total / jnp.maximum(count, 1))
    centre = jnp.clip(mean, 2 * jnp.minimum(greatest, 0), 2 * jnp.maximum(least, 0))
    return rounded_to(jnp.where(count < _FEWEST_SAMPLES, 0, centre), problem.q.dtype)


def _combine(some: Sequence[Array], others: Sequence[Array]) -> tuple[Array, ...]:
    folds = lax.min, lax.max, lax.add, lax.add
    return tuple(fold(x, y) for fold, x, y in zip(folds, some, others, strict=True))


def with_centre_restored(problem: Problem, dq: Array, centre: Array, row_sums: Array) -> Array:
    """Returns the dQ of the whole keys, given what each row's cotangents sum to, (*B, H, T)."""
    by_head = jnp.repeat(centre, problem.group, axis=-2)[..., None, :, :]
    return dq.astype(centre.dtype) + problem.rules.slope * row_sums.mT[..., None] * by_head
