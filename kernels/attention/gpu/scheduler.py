"""A kernel's items of work, one for each batch entry, head and row of tiles, and their tiles."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tilemax.kernels.attention.plan import schedule
from tilemax.kernels.mosaic.indices import Index, divide
from tilemax.kernels.mosaic.memory import Ref, element

Array = jax.Array

# The share of an L2 cache that heads in progress may fill with what all their items read.
_CACHED_BYTES = 32 * 2**20
_STATIC = dict(static=True)


class Visits(NamedTuple):
    """Steps below `partial` need the mask. `column(step)` is the tile of a step below `total`."""

    partial: Index
    total: Index
    column: Callable[[Index], Index]

    def share(self, part: Index, parts: int) -> "Visits":
        """One of `parts` nearly equal runs of the steps."""
        first, last = (divide(self.total * n, parts)[0] for n in (part, part + 1))
        return Visits(self.partial - first, last - first, lambda step: self.column(first + step))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TileScheduler:
    """Takes the heads a `section` at a time, and within a section the longest rows first."""

    # Of shape (batch, heads, rows), or 1 on the first two. None if every tile is full.
    lists: schedule.Lists | None
    order: Ref | None
    rows: int = dataclasses.field(metadata=_STATIC)
    columns: int = dataclasses.field(metadata=_STATIC)
    section: int = dataclasses.field(metadata=_STATIC)
    has_partial: bool = dataclasses.field(metadata=_STATIC)
    has_full: bool = dataclasses.field(metadata=_STATIC)
    has_empty_rows: bool = dataclasses.field(metadata=_STATIC)

    @classmethod
    def of(cls, kinds: schedule.Table, section: int) -> "TileScheduler":
        """For `kinds` of shape (batch, heads, rows, columns)."""
        known, (rows, columns) = isinstance(kinds, np.ndarray), kinds.shape[2:]
        lists = None if known and (kinds == schedule.FULL).all() else schedule.Lists.of(kinds)
        return cls(
            lists=jax.tree.map(jnp.asarray, lists),
            order=None if lists is None or rows == 1 else jnp.asarray(lists.longest_first()),
            rows=rows,
            columns=columns,
            section=section,
            has_partial=not known or bool((kinds == schedule.PARTIAL).any()),
            has_full=not known or bool((kinds == schedule.FULL).any()),
            has_empty_rows=not known or bool((kinds == schedule.EMPTY).all(-1).any()),
        )

    def place(self, item: Array, batch: int, heads: int, ranks: int) -> tuple[Array, Array, Array]:
        """An item's batch entry, head, and rank among the `ranks` items of that head."""
        section, within = divide(item, self.section * ranks)
        first, count = section * self.section, batch * heads
        is_even = count % self.section == 0
        size = self.section if is_even else jnp.minimum(self.section, count - first)
        rank, member = divide(within, size)
        return *divide(first + member, heads), rank

    def row(self, batch: Array, rank: Array) -> Array:
        return rank if self.order is None else element(self.order, batch, rank)

    def visits(self, batch: Index, head: Index, row: Index) -> Visits:
        if self.lists is None:
            return Visits(0, self.columns, lambda step: step)
        columns, *counts = self.lists
        partial, total = (element(ref, batch, head, row) for ref in counts)
        return Visits(partial, total, lambda step: element(columns, batch, head, row, step))


def heads_in_cache(bytes_per_head: int) -> int:
    return max(_CACHED_BYTES // bytes_per_head, 1)
