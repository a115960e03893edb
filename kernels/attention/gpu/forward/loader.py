"""How the forward kernel's tiles reach shared memory."""

import dataclasses

from jax import lax
from jax.experimental import pallas as pl

from tilemax.kernels.attention.gpu.forward.plan import Inputs, Item, Plan, Scratch
from tilemax.kernels.mosaic import memory
from tilemax.kernels.mosaic.engines.protocol import Corner
from tilemax.kernels.mosaic.indices import Index, divide
from tilemax.kernels.mosaic.memory import Ref
from tilemax.kernels.mosaic.pipelines import Ring


@dataclasses.dataclass(frozen=True)
class Loader:
    plan: Plan
    inputs: Inputs
    scratch: Scratch

    def load(self, item: Item) -> None:
        """All of an item, in the order in which `Overlapped` needs the tiles and frees the slots."""

        def for_step(step: Index, _: None) -> None:
            self.keys(item, step + 1)
            self.values(item, step)

        self.keys(item, 0)
        self.queries(item)
        lax.fori_loop(0, item.visits.total, for_step, None)

    def queries(self, item: Item) -> None:
        engine, ring = self.plan.policy.engine, self.scratch.queries
        corner, tile = Corner(item.batch, item.first_row, item.head), ring.claim(item.number)
        engine.copy_in(self.inputs.q, corner, tile, ring.filled, ring.slot(item.number))

    def keys(self, item: Item, step: Index) -> None:
        self._tile(item, step, self.inputs.k, self.scratch.keys)

    def values(self, item: Item, step: Index) -> None:
        self._tile(item, step, self.inputs.v, self.scratch.values)

    def _tile(self, item: Item, step: Index, array: Ref, ring: Ring) -> None:
        """If there is such a step. A tile of pages is one copy for each page."""
        policy, rows = self.plan.policy, self.plan.keys_per_copy

        @pl.when(step < item.visits.total)
        def _() -> None:
            first_key = item.visits.column(step) * policy.keys
            tile = ring.claim(item.tiles_before + step)
            for offset in range(0, policy.keys, rows):
                corner = self._corner(item, first_key + offset)
                policy.engine.copy_in(
                    array, corner, tile.rows(offset, rows), ring.filled, tile.slot
                )

    def _corner(self, item: Item, key: Index) -> Corner:
        if self.inputs.page_table is None:
            return Corner(item.batch, key, item.kv_head)
        page, row = divide(key, self.plan.page_size)
        return Corner(memory.element(self.inputs.page_table, item.batch, page), row, item.kv_head)
