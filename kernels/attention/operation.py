"""Attention as an `Operation`: sends each pass to its backend, and does the per-row arithmetic around them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tilemax.kernels.attention import blockwise, launches, policy
from tilemax.kernels.attention.problem import Problem, Rows, Rules, log_sum_exp, log_total
from tilemax.kernels.runtime.operation import Arrays, Operation, Signature, Split
from tilemax.kernels.tile.online import origin

# Higher derivatives keep the logits of this many queries at once.
_PLAIN_QUERIES = 256


@dataclasses.dataclass(frozen=True)
class Attention(Operation):
    """Takes the inputs that `Problem.of` reads, and gives the output and the log-sum-exp."""

    rules: Rules
    deterministic: bool = False
    forced: policy.Forced = ()

    @property
    def signature(self) -> Signature:
        rules = self.rules
        queries, keys = ("query", "head", "feature"), ("page",) * rules.paged + ("key", "head", "feature")
        operands = [
            ("head", "query", "key") + (None,) * table for x in rules.programs if x is not None for table in x.tables
        ]
        return Signature(
            inputs=(queries, keys, keys, *[("page",)] * rules.paged, *[("head",)] * rules.has_sinks, *operands),
            results=(queries, ("query", "head")),
            extras=(("head", "query"),) * 2,
            full=1 if rules.paged else 3,
            deciding=frozenset({1, 2}),
            grouped=frozenset({1, 2}),
            splittable=frozenset({"head"}),
            remedy="shard the batch or the heads instead, or "
            + (
                "give each device its own pages in shard_map"
                if rules.paged
                else "split a long sequence with ring_attention"
            ),
        )

    def forward(self, inputs: Arrays, split: Split, *, extras: bool) -> Arrays:
        """The extras are each row's maximum score and the logarithm of its total."""
        problem = Problem.of(self.rules, inputs)
        out, maximum, total = self.attend(problem)
        logarithm = log_total(self.rules, maximum, total, problem.sinks)
        return out, log_sum_exp(self.rules, maximum, logarithm), *(maximum, logarithm) * extras

    def backward(
        self, inputs: Arrays, outputs: Arrays, cotangents: Sequence[Any], wanted: tuple[int, ...], split: Split
    ) -> Arrays:
        rules, problem = self.rules, Problem.of(self.rules, inputs)
        if rules.paged:
            raise TypeError("paged_attention is forward only: to train, call attention on contiguous keys and values")
        (out, _, maximum, logarithm), (d_out, d_lse) = outputs, cotangents
        d_out = jnp.zeros_like(out) if d_out is None else d_out
        empty = maximum == -jnp.inf
        delta = jnp.where(empty, 0, jnp.swapaxes((out.astype(problem.dtype) * d_out).sum(-1), -1, -2))
        delta = delta if d_lse is None else delta - jnp.swapaxes(d_lse, -1, -2)
        rows = Rows(origin(maximum), jnp.where(empty, jnp.inf, logarithm), jnp.where(empty, 0, delta))

        first, count = rules.first_operand, len(problem.score.operands) if problem.score else 0
        trained = [i for i in wanted if first <= i < first + count]
        operands = [i - first for i in trained]
        dq, dk, dv, rest = self.pull(problem, rows, d_out, operands)
        gradients = {0: dq, 1: dk, 2: dv, **dict(zip(trained, rest, strict=True))}
        if problem.sinks is not None:
            share = jnp.exp(problem.sinks[..., None] - rows.origin * rules.factor - logarithm)
            gradients[3] = launches.summed_to(
                jnp.where(logarithm == -jnp.inf, 0, -share * delta).sum(-1), problem.sinks.shape
            )
        return tuple(
            gradients[i].astype(inputs[i].dtype) if i in gradients else jnp.zeros_like(inputs[i]) for i in wanted
        )

    def attend(self, problem: Problem) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The output, and each row's maximum and total."""
        if not self.choice.uses_kernel:
            return blockwise.forward(problem)
        tiles = policy.choose(policy.forward_pass(problem), problem, self.choice.gpu, self.forced)
        return launches.run_forward(problem, tiles, self.choice)

    def pull(self, problem: Problem, rows: Rows, d_out: jax.Array, operands: Sequence[int]) -> Any:
        """The cotangents of q, k and v, and a list of those of the score's `operands`."""
        if not self.choice.uses_kernel:
            return blockwise.backward(problem, rows, d_out, operands)
        tiles = policy.choose("backward", problem, self.choice.gpu, self.forced)
        return launches.run_backward(problem, tiles, self.choice, rows, d_out, operands, self.deterministic)

    def plain(self, inputs: Arrays) -> Arrays:
        return blockwise.differentiable(Problem.of(self.rules, inputs), _PLAIN_QUERIES)
