"""The work of a kernel: one item for each batch entry, head and row of tiles, and the tiles that each item visits."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tilemax.kernels.attention import frames, schedule
from tilemax.kernels.attention.problem import Problem
from tilemax.kernels.runtime.indices import divide

# The share of an L2 cache that heads in progress may fill with what all their items read.
_CACHED_BYTES = 32 * 2**20


class Visits(NamedTuple):
    """Steps below `partial` need the mask. `column(step)` is the tile of a step below `total`."""

    partial: Any
    total: Any
    column: Callable[[Any], Any]

    def share(self, part: Any, parts: int) -> "Visits":
        """One of `parts` nearly equal runs of the steps."""
        first, last = (divide(self.total * n, parts)[0] for n in (part, part + 1))
        return Visits(self.partial - first, last - first, lambda step: self.column(first + step))


def _static() -> Any:
    return dataclasses.field(metadata=dict(static=True))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Work:
    """Items go through the heads a `section` at a time, and within a section from the longest row to the shortest."""

    lists: schedule.Lists | None  # Of shape (batch, heads, rows), or 1 on the first two. None if every tile is full.
    order: Any
    rows: int = _static()
    columns: int = _static()
    section: int = _static()
    has_partial: bool = _static()
    has_full: bool = _static()
    has_empty_rows: bool = _static()

    @classmethod
    def of(cls, kinds: Any, section: int) -> "Work":
        """For `kinds` of shape (batch, heads, rows, columns)."""
        known = isinstance(kinds, np.ndarray)
        lists = None if known and (kinds == schedule.FULL).all() else schedule.Lists.of(kinds)
        return cls(
            lists=jax.tree.map(jnp.asarray, lists),
            order=None if lists is None or kinds.shape[2] == 1 else jnp.asarray(lists.longest_first()),
            rows=kinds.shape[2],
            columns=kinds.shape[3],
            section=section,
            has_partial=not known or bool((kinds == schedule.PARTIAL).any()),
            has_full=not known or bool((kinds == schedule.FULL).any()),
            has_empty_rows=not known or bool((kinds == schedule.EMPTY).all(-1).any()),
        )

    def place(self, item: jax.Array, batch: int, heads: int, ranks: int) -> tuple[jax.Array, jax.Array, jax.Array]:
        """An item's batch entry, head, and rank among the `ranks` items of that head."""
        section, within = divide(item, self.section * ranks)
        first = section * self.section
        size = self.section if batch * heads % self.section == 0 else jnp.minimum(self.section, batch * heads - first)
        rank, member = divide(within, size)
        return *divide(first + member, heads), rank

    def row(self, batch: Any, rank: Any) -> Any:
        return rank if self.order is None else frames.element(self.order, batch, rank)

    def visits(self, batch: Any, head: Any, row: Any) -> Visits:
        if self.lists is None:
            return Visits(0, self.columns, lambda step: step)
        columns, *counts = self.lists
        partial, total = (frames.element(ref, batch, head, row) for ref in counts)
        return Visits(partial, total, lambda step: frames.element(columns, batch, head, row, step))


def flat_kinds(problem: Problem, tile: schedule.Pair) -> Any:
    """The kinds of tiles as (batch, heads, query tiles, key tiles), with 1 on the first two where they do not vary."""
    kinds = schedule.classify(problem.mask, problem.lengths, tile)
    return kinds[None, None] if kinds.ndim == 2 else flat_batch(problem, kinds, 3)


def flat_in_use(problem: Problem, side: int) -> jax.Array | None:
    in_use = schedule.in_use_if_padded(problem, side)
    return None if in_use is None else flat_batch(problem, in_use, 1)


def flat_batch(problem: Problem, array: jax.Array, trailing: int) -> jax.Array:
    """Joins the batch axes, which are all but the `trailing` ones."""
    rest = array.shape[array.ndim - trailing :]
    if array.size > math.prod(rest):
        array = jnp.broadcast_to(array, problem.batch_shape + rest)
    return array.reshape(-1, *rest)


def heads_in_cache(bytes_per_head: int) -> int:
    return max(_CACHED_BYTES // bytes_per_head, 1)
