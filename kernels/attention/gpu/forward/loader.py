"""How the forward kernel's tiles reach shared memory."""

import dataclasses

from jax import lax
from jax.experimental import pallas as pl

from tilemax.kernels.attention.gpu.forward.plan import Inputs, Item, Plan, Scratch, Tiles
from tilemax.kernels.mosaic.engines.protocol import Corner
from tilemax.kernels.mosaic.indices import Index, anew
from tilemax.kernels.mosaic.memory import Ref
from tilemax.kernels.mosaic.pipelines import Ring


@dataclasses.dataclass(frozen=True)
class Loader:
    """A method that takes a step does nothing if the item has no such step."""

    plan: Plan
    inputs: Inputs
    scratch: Scratch

    def open(self) -> None:
        for tiles in (self.scratch.keys, self.scratch.values):
            if tiles and tiles.narrow:
                tiles.narrow.open()

    def load(self, item: Item) -> None:
        """All of an item, in the order in which the steps need the tiles and free the slots."""
        lead = int(self.plan.overlaps)

        def for_step(step: Index, _: None) -> None:
            self.keys(item, step + lead)
            self.values(item, step)

        self.prefetch(item)
        if lead:
            self.keys(item, 0)
        self.queries(item)
        lax.fori_loop(0, item.visits.total, for_step, None)

    def prefetch(self, item: Item) -> None:
        """Starts the first copies of tiles that are stored in 8 bits."""

        def for_step(step: Index, _: None) -> None:
            pairs = (self.inputs.k, self.scratch.keys), (self.inputs.v, self.scratch.values)
            for array, tiles in pairs:
                if array is not None and tiles and tiles.narrow:
                    self._copy(item, step, array, tiles.narrow)

        if self.plan.policy.narrow_stages:
            lax.fori_loop(0, self.plan.policy.narrow_stages, for_step, None)

    def queries(self, item: Item) -> None:
        if self.plan.gathers:
            return
        engine, ring, strip = self.plan.policy.engine, self.scratch.queries, item.strip
        corner, tile = Corner(strip.entry, strip.first_row, item.head), ring.claim(item.number)
        engine.copy_in(self.inputs.q, corner, tile, ring.filled, ring.slot(item.number))

    def keys(self, item: Item, step: Index) -> None:
        self._tile(item, step, self.inputs.k, self.scratch.keys)
        if (bias := self.inputs.bias) and (ring := self.scratch.bias):

            @pl.when(step < item.visits.total)
            def _() -> None:
                start = item.strip.first_row, item.visits.column(step) * self.plan.policy.keys
                corner = bias.corner(self.plan.tiling.sizes, item.strip.batch, item.head, *start)
                tile = ring.claim(item.tiles_before + step)
                self.plan.policy.engine.copy_in(bias.matrices, corner, tile, ring.filled, tile.slot)

    def values(self, item: Item, step: Index) -> None:
        if self.inputs.v is not None and self.scratch.values:
            self._tile(item, step, self.inputs.v, self.scratch.values)

    def _tile(self, item: Item, step: Index, array: Ref, tiles: Tiles) -> None:
        (ring, narrow), policy, use = tiles, self.plan.policy, item.tiles_before + step
        if narrow is None:
            return self._copy(item, step, array, ring)

        @pl.when(step < item.visits.total)
        def _() -> None:
            policy.engine.widen(narrow.wait(use), ring.claim(use), ring.filled)
            narrow.release(use)
            self._copy(item, step + policy.narrow_stages, array, narrow)

    def _copy(self, item: Item, step: Index, array: Ref, ring: Ring) -> None:
        """A tile of pages is one copy for each page."""
        policy, rows = self.plan.policy, self.plan.keys_per_copy(self.inputs.pages)

        @pl.when(step < item.visits.total)
        def _() -> None:
            first_key = item.visits.column(step) * policy.keys
            tile = ring.claim(item.tiles_before + step)
            batch, kv_head = anew(item.tiles_before + step, item.strip.batch, item.kv_head)
            for offset in range(0, policy.keys, rows):
                corner, page = (
                    self._corner(batch, kv_head, first_key + offset),
                    tile.rows(offset, rows),
                )
                policy.engine.copy_in(array, corner, page, ring.filled, tile.slot)

    def _corner(self, batch: Index, kv_head: Index, key: Index) -> Corner:
        if self.inputs.pages is None:
            return Corner(batch, key, kv_head)
        return Corner(*self.inputs.pages.locate(batch, key), kv_head)
