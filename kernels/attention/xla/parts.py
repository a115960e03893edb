"""Takes a problem a few heads at a time, so that a block of logits stays in a CPU's cache between its products."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tilemax.kernels.attention.plan.problem import Problem

Array = jax.Array


def divisions(problem: Problem, heads: int) -> tuple[int, ...]:
    """Into how many equal runs to cut each batch axis and the key heads, for parts of at least this many heads."""
    counts, wanted = [], -(-heads // problem.group)
    for length in (problem.kv_heads, *reversed(problem.batch_shape)):
        if jax.export.is_symbolic_dim(length):
            counts.append(1)
            continue
        size = next((n for n in range(wanted, length) if length % n == 0), length)
        counts.append(length // size)
        wanted = -(-wanted // size)
    return tuple(reversed(counts))


@dataclasses.dataclass(frozen=True)
class Part:
    """Arrays start with the batch axes.

    Heads follow, or in those that are `by_token`, tokens and then heads.
    """

    counts: tuple[int, ...]
    numbers: Sequence[Any]

    def _window(self, array: Array, by_token: bool) -> tuple[list[Any], list[int]]:
        corner, shape, batch_rank = (
            [jnp.int32(0)] * array.ndim,
            list(array.shape),
            len(self.counts) - 1,
        )
        for axis, count, number in zip(
            (*range(batch_rank), batch_rank + by_token), self.counts, self.numbers, strict=True
        ):
            if count > 1 and shape[axis] > 1:
                shape[axis] //= count
                corner[axis] = jnp.int32(number * shape[axis])
        return corner, shape

    def cut(self, arrays: Any, *, by_token: bool = False) -> Any:
        return jax.tree.map(lambda x: lax.dynamic_slice(x, *self._window(x, by_token)), arrays)

    def put(self, wholes: Any, parts: Any, *, by_token: bool = False) -> Any:
        return jax.tree.map(
            lambda x, y: lax.dynamic_update_slice(x, y, self._window(x, by_token)[0]), wholes, parts
        )

    def add(self, wholes: Any, parts: Any) -> Any:
        """For arrays that may be broadcast, so that several parts share an element."""
        return self.put(wholes, jax.tree.map(jnp.add, self.cut(wholes), parts))

    def of(self, problem: Problem) -> Problem:
        q, k, v = self.cut((problem.q, problem.k, problem.v), by_token=True)
        rest = self.cut(
            {name: getattr(problem, name) for name in ("sinks", "score", "mask", "dropout")}
        )
        return dataclasses.replace(problem, q=q, k=k, v=v, **rest)


def fold(counts: tuple[int, ...], step: Callable[[Part, Any], Any], carry: Any) -> Any:
    if math.prod(counts) == 1:
        return step(Part(counts, (0,) * len(counts)), carry)
    return lax.fori_loop(
        0,
        math.prod(counts),
        lambda n, x: step(Part(counts, jnp.unravel_index(n, counts)), x),
        carry,
    )
