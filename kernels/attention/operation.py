"""Attention as an `Operation`: sends each pass to its backend, and does the per-row arithmetic around them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tilemax.kernels.attention.plan import policy, schedule
from tilemax.kernels.attention.plan.problem import (
    Attended,
    Cotangents,
    Problem,
    Rows,
    Rules,
    log_sum_exp,
    log_total,
    summed_to,
)
from tilemax.kernels.attention.xla import blockwise
from tilemax.kernels.tile.online import origin
from tilemax.kernels.transforms.operation import Arrays, Operation, Signature
from tilemax.kernels.transforms.sharding import Split

# Higher derivatives keep the logits of this many queries at once.
_PLAIN_QUERIES = 256
# A row's total is within this many units in the last place of 1 if one key has all its weight.
_SATURATED = 2


@dataclasses.dataclass(frozen=True)
class Attention(Operation):
    """Takes the inputs that `Problem.of` reads, and gives the output and the log-sum-exp."""

    rules: Rules
    deterministic: bool = False
    forced: policy.Forced = ()

    @property
    def signature(self) -> Signature:
        rules = self.rules
        queries, keys = (
            ("query", "head", "feature"),
            ("page",) * rules.paged + ("key", "head", "feature"),
        )
        operands = [
            ("head", "query", "key") + (None,) * table
            for x in rules.programs
            if x is not None
            for table in x.tables
        ]
        return Signature(
            inputs=(
                queries,
                keys,
                keys,
                *[("page",)] * rules.paged,
                *[("head",)] * rules.has_sinks,
                *operands,
            ),
            results=(queries, ("query", "head")),
            extras=(("head", "query"),) * 2,
            full=1 if rules.paged else 3,
            deciding=frozenset({1, 2}),
            grouped=frozenset({1, 2}),
            unused_results=frozenset({1}),
            splittable=frozenset({"head"}),
            remedy="shard the batch or the heads instead, or "
            + (
                "give each device its own pages in shard_map"
                if rules.paged
                else "split a long sequence with ring_attention"
            ),
        )

    def forward(self, inputs: Arrays, split: Split, *, extras: bool) -> Arrays:
        """The extras are each row's origin and total, which are finite, as `jax_debug_infs` sees them."""
        problem = Problem.of(self.rules, inputs)
        out, maximum, total = self.attend(problem)
        logarithm = log_total(self.rules, maximum, total, problem.sinks)
        lse = log_sum_exp(self.rules, maximum, logarithm)
        if self.rules.paged:
            is_broken = (problem.missing_pages & schedule.pages_seen(problem)).any(-1)[
                ..., None, None
            ]
            out, lse = (
                jnp.where(is_broken[..., None], jnp.nan, out),
                jnp.where(is_broken, jnp.nan, lse),
            )
        return out, lse, *(origin(maximum), total) * extras

    def backward(
        self,
        inputs: Arrays,
        outputs: Arrays,
        cotangents: Sequence[Any],
        wanted: tuple[int, ...],
        split: Split,
    ) -> Arrays:
        rules, problem = self.rules, Problem.of(self.rules, inputs)
        if rules.paged:
            raise TypeError(
                "paged_attention is forward only: to train, call attention on contiguous keys and values"
            )
        (out, _, maximum, total), (d_out, d_lse) = outputs, cotangents
        d_out = jnp.zeros_like(out) if d_out is None else d_out
        empty, logarithm = total == 0, log_total(rules, maximum, total, problem.sinks)
        delta = jnp.where(
            empty, 0, jnp.swapaxes((out.astype(problem.dtype) * d_out).sum(-1), -1, -2)
        )
        d_lse = 0 if d_lse is None else jnp.swapaxes(d_lse, -1, -2)
        delta, to_sink = delta - d_lse, _weight_of_sink(problem, maximum, logarithm)
        expected_sum = jnp.where(empty, 0, delta * to_sink + d_lse)
        rows = Rows(
            maximum, jnp.where(empty, jnp.inf, logarithm), jnp.where(empty, 0, delta), expected_sum
        )

        first, count = rules.first_operand, len(problem.score.operands) if problem.score else 0
        trained = [i for i in wanted if first <= i < first + count]
        pull = functools.partial(
            self.pull, problem, d_out=d_out, operands=[i - first for i in trained]
        )
        found = pull(rows)
        if found.row_sums is not None:
            excess = found.row_sums - expected_sum
            found, delta = found.corrected_by(pull(rows._replace(excess=excess))), delta + excess
        # Where one key has all the weight, dQ is 0, and what was computed is the difference of two
        # roundings.
        saturated = (jnp.abs(logarithm) < _SATURATED * jnp.finfo(problem.dtype).eps) & (d_lse == 0)
        dq = found.q * jnp.swapaxes(~saturated, -1, -2)[..., None].astype(found.q.dtype)
        gradients = {
            0: dq,
            1: found.k,
            2: found.v,
            **dict(zip(trained, found.operands, strict=True)),
        }
        if problem.sinks is not None:
            d_sinks = jnp.where(logarithm == -jnp.inf, 0, -to_sink * delta)
            gradients[3] = summed_to(d_sinks.sum(-1), problem.sinks.shape)
        return tuple(
            gradients[i].astype(inputs[i].dtype) if i in gradients else jnp.zeros_like(inputs[i])
            for i in wanted
        )

    def attend(self, problem: Problem) -> Attended:
        if not self.choice.uses_kernel:
            return blockwise.forward(problem)
        from tilemax.kernels.attention.gpu.forward.launch import forward  # It imports Pallas.

        tiles = policy.choose(policy.forward_pass(problem), problem, self.choice.gpu, self.forced)
        return forward(problem, tiles, self.choice)

    def pull(
        self, problem: Problem, rows: Rows, d_out: jax.Array, operands: Sequence[int]
    ) -> Cotangents:
        if not self.choice.uses_kernel:
            return blockwise.backward(problem, rows, d_out, operands)
        from tilemax.kernels.attention.gpu.backward.launch import backward

        tiles = policy.choose("backward", problem, self.choice.gpu, self.forced)
        return backward(problem, tiles, self.choice, rows, d_out, operands, self.deterministic)

    def plain(self, inputs: Arrays) -> Arrays:
        return blockwise.differentiable(Problem.of(self.rules, inputs), _PLAIN_QUERIES)


def _weight_of_sink(
    problem: Problem, maximum: jax.Array, logarithm: jax.Array
) -> jax.Array | float:
    if problem.sinks is None:
        return 0.0
    weight = jnp.exp(problem.sinks[..., None] - maximum * problem.rules.factor - logarithm)
    return jnp.where(logarithm == -jnp.inf, 0, weight)
