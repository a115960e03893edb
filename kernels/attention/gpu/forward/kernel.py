"""The forward kernel: an online softmax over the tiles of keys that a tile of queries can see.

    for each item of this block (a batch entry, a head and a tile of queries):
        for each tile of keys that the mask leaves, partial ones first:
            logits = hide(score(q @ k.T))
            online, weights, correction = online.update(logits)
            weighted = weighted * correction + dropout(weights) @ v
        store weighted / online.total, and the maximum and total

Each warpgroup has its own rows of the queries or, for wide heads, its own columns of the values.
`steps` orders the inner loop. When decoding, the query heads of a group share a tile's rows. If
rows are too few or too uneven to fill the chip, `streams` cuts them into runs.

Barriers. `Loader` claims a slot of a ring and fills it; each warpgroup waits for it and releases
it.

| barrier | a warpgroup releases or arrives | so that |
|---|---|---|
| ring `queries` | when the item's last `q @ k.T` has finished | the next item's may load |
| ring `keys` | when that tile's last product has finished | the slot may be refilled |
| ring `values` | when that tile's `weights @ v` has finished | the slot may be refilled |
| ring `bias` | when it has read its rows, and committed | the slot may be refilled |
| a `narrow` ring | the loader, when it has widened the tile | the slot may be refilled |
| `meet`, then `engine.share` | around gathering queries | no product reads them meanwhile |
| `engine.share` | when it has zeroed its share of padded values | no product reads padding |
| the whole block's | when the block's segment is in shared memory | all may read it |
| `PingPong` | when it has started a step's products | one multiplies while another exponentiates |
| `tickets` | when it has read the next item's number | the loader may draw another |

Where the warpgroups load for themselves, claiming a slot waits for them all, and takes the place of
releasing it. The staging for the output is each warpgroup's own.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax import lax
from jax.experimental import pallas as pl

from tilemax.kernels.attention.gpu.coordinates import TileCoordinates
from tilemax.kernels.attention.gpu.forward.items import Items
from tilemax.kernels.attention.gpu.forward.loader import Loader
from tilemax.kernels.attention.gpu.forward.plan import Inputs, Item, Outputs, Plan, Scratch
from tilemax.kernels.attention.gpu.forward.writer import Writer
from tilemax.kernels.attention.gpu.padding import clear_unused
from tilemax.kernels.mosaic import clusters, launch, layouts, memory, panels, pipelines, registers
from tilemax.kernels.mosaic.engines.protocol import Engine
from tilemax.kernels.mosaic.indices import Index
from tilemax.kernels.mosaic.memory import Ref
from tilemax.kernels.mosaic.panels import Matrix
from tilemax.kernels.mosaic.pipelines import PingPong, Ring
from tilemax.kernels.mosaic.sizes import PANEL_WIDTH, PRODUCT_STEP, cdiv, padded
from tilemax.kernels.tile.online import FusedOnlineSoftmax, OnlineSoftmax, UnboundedOnlineSoftmax

Array = jax.Array
_DROPOUT_RUN = 64  # Columns.


class Sums(NamedTuple):
    online: OnlineSoftmax
    weighted: Array


@dataclasses.dataclass(frozen=True)
class Kernel(abc.ABC):
    plan: Plan
    inputs: Inputs
    outputs: Outputs
    counter: Ref | None
    scratch: Scratch
    warpgroup: Index = 0

    @abc.abstractmethod
    def over_keys(self, item: Item, sums: Sums) -> Sums:
        """The inner loop."""

    @property
    def engine(self) -> Engine:
        return self.plan.policy.engine

    @property
    def loader(self) -> Loader:
        return Loader(self.plan, self.inputs, self.scratch)

    @property
    def ping_pong(self) -> PingPong:
        return PingPong(self.plan.policy.warpgroups, self.warpgroup, self.plan.policy.ping_pong)

    @property
    def keys(self) -> Ring:
        return self.scratch.keys.ring

    @property
    def values(self) -> Ring:
        """That of the keys, for a latent cache."""
        return (self.scratch.values or self.scratch.keys).ring

    @property
    def depth(self) -> int:
        """Of `q @ k.T`."""
        return padded(self.inputs.q.shape[-1], PRODUCT_STEP)

    @property
    def first_row(self) -> Index:
        """Of this warpgroup's, within a tile."""
        return 0 if self.plan.policy.split_columns else self.warpgroup * self.plan.policy.rows

    @property
    def own_columns(self) -> tuple[Index, int]:
        """The first of the values' columns that this warpgroup sums, and their number."""
        policy, width = self.plan.policy, self.plan.value_width
        if not policy.split_columns:
            return 0, padded(width, PRODUCT_STEP)
        count = policy.value_columns(width) // policy.warpgroups
        return self.warpgroup * count, count

    def run(self) -> None:
        if self.scratch.tickets:
            self.scratch.tickets.ring.open()
        if self.plan.streams:
            pl.when(launch.warpgroup_index() == 0)(self.items.find_segment)
            clusters.synchronize_block()
        self.engine.divide_roles(
            lambda warpgroup: dataclasses.replace(self, warpgroup=warpgroup).compute_all(),
            self.load_all,
            busy_loader=self.plan.has_busy_loader,
        )

    @property
    def items(self) -> Items:
        return Items(self.plan, self.inputs, self.scratch, self.counter, self.outputs.handed_on)

    def for_each_item(self, handle: Callable[[Item], None], *, draws: bool) -> None:
        self.items.for_each(handle, draws=draws)

    def load_all(self) -> None:
        self.loader.open()
        self.for_each_item(self.loader.load, draws=True)

    def compute_all(self) -> None:
        queries, keys, values, bias, *_ = self.scratch
        for ring in filter(None, (queries, keys.ring, values and values.ring, bias)):
            ring.open()
        self.ping_pong.open()
        self.for_each_item(self.compute, draws=False)
        self.ping_pong.close()
        self.engine.drain()

    def compute(self, item: Item) -> None:
        rules, rows = self.plan.rules, self.plan.policy.rows
        softmax = FusedOnlineSoftmax if rules.bounded_logits else UnboundedOnlineSoftmax
        start = self.as_needed(softmax.init(layouts.zeros_along(0, rows), scale=rules.factor))
        start = dataclasses.replace(start, lags=self.lags and rules.bounded_logits)
        first_column, columns = self.own_columns
        online, weighted = self.over_keys(item, Sums(start, layouts.zeros((rows, columns))))

        staging = self.engine.own(self.scratch.staging, self.warpgroup)
        writer = Writer(self.plan, self.inputs, self.outputs, staging, self.first_row, first_column)
        writer.write(item, *self.finish(item, online), weighted)

    @property
    def lags(self) -> bool:
        """Whether `over_keys` skips the corrections that are 1, so that most should be."""
        return False

    def as_needed(self, start: FusedOnlineSoftmax) -> FusedOnlineSoftmax:
        """A backward pass needs the output to be a true mean of the values. Terms come close."""
        rules = self.plan.rules
        if not rules.is_differentiated or self.plan.policy.in_terms:
            return start
        return start.summing_rounded(self.inputs.q.dtype, keeps_unrounded=rules.returns_lse)

    def finish(self, item: Item, online: OnlineSoftmax) -> tuple[OnlineSoftmax, Array]:
        """The rows' statistics, and a gain that their weighted sums are short of."""
        assert isinstance(online, FusedOnlineSoftmax)
        inputs = self.inputs
        online, gain = online.exact(inputs.q.dtype)
        if inputs.v_scale is not None:
            gain *= memory.element(inputs.v_scale, item.strip.batch, item.kv_head)
        if inputs.poison is not None:
            address = memory.address(inputs.poison, [item.strip.batch])
            poison = memory.gather(inputs.poison, address, where=item.strip.is_owned)
            online = dataclasses.replace(online, total=online.total + poison)
        return online, gain

    def coordinates(self, item: Item, first_key: Index) -> TileCoordinates:
        policy = self.plan.policy
        shape = policy.rows, policy.keys // policy.parts
        return self.plan.tiling.coordinates(item.strip, item.head, self.first_row, first_key, shape)

    def wait_for_queries(self, item: Item) -> Matrix:
        ring = self.scratch.queries
        q = Matrix.of(ring.buffer) if self.plan.gathers else ring.wait(item.number)
        q = q.rows(self.first_row, self.plan.policy.rows)
        if self.plan.gathers:
            self.gather_queries(item, q)
        return q.columns(0, self.depth)

    def gather_queries(self, item: Item, q: Matrix) -> None:
        """Warpgroups that share the rows take the panels in turn."""
        policy, like = self.plan.policy, layouts.zeros((q.shape[0], PANEL_WIDTH))
        rows = layouts.count_along(0, q.shape[0], self.first_row)
        tokens = self.plan.tiling.tokens(item.strip, item.head, rows)
        sharers, own = (policy.warpgroups, self.warpgroup) if policy.split_columns else (1, 0)
        pipelines.meet(policy.warpgroups)
        for panel in range(0, q.shape[1] // PANEL_WIDTH, sharers):
            column = (panel + own) * PANEL_WIDTH
            columns = registers.expand(layouts.count_along(1, PANEL_WIDTH, column), like, 1)
            target, values = q.columns(column, PANEL_WIDTH), tokens.read(self.inputs.q, columns)
            pl.when(column < q.shape[1])(functools.partial(self.engine.write, target, values))
        self.engine.share()

    def release_queries(self, item: Item) -> None:
        if not self.plan.gathers:
            self.scratch.queries.release(item.number)

    def wait_for_keys(self, item: Item, step: Index) -> Matrix:
        k = self.keys.wait(item.tiles_before + step)
        if self.scratch.values is None:
            self.clear_padding(item, step, k)
        return k.columns(0, self.depth)

    def wait_for_values(self, item: Item, step: Index) -> Matrix:
        """This warpgroup's columns, with zeros for padding."""
        use, keys = item.tiles_before + step, self.keys
        if self.scratch.values is None:
            return Matrix.of(keys.buffer, keys.slot(use)).columns(*self.own_columns)
        v = self.values.wait(use)
        self.clear_padding(item, step, v)
        return v.columns(*self.own_columns)

    def clear_padding(self, item: Item, step: Index, tile: Matrix) -> None:
        policy, in_use = self.plan.policy, self.inputs.keys_in_use
        if in_use is None:
            return
        rows, where = min(policy.keys, 64), (item.strip.batch, item.head)

        def clear(piece: Array, _: None) -> None:
            row = (piece * policy.warpgroups + self.warpgroup) * rows
            key, own = item.visits.column(step) * policy.keys + row, tile.rows(row, rows)
            pl.when(row < policy.keys)(lambda: clear_unused(own, in_use, *where, key))

        @pl.when(step < item.visits.partial)
        def _() -> None:
            lax.fori_loop(0, cdiv(policy.keys, rows * policy.warpgroups), clear, None)
            self.engine.share()

    def weigh(
        self, item: Item, step: Index, products: Array, online: OnlineSoftmax, first: int = 0
    ) -> tuple[OnlineSoftmax, Array, Array]:
        """From `q @ k.T`, for a tile's keys from the `first` on, to what `online.update` gives."""
        inputs, scores = self.inputs, products

        def tile() -> TileCoordinates:
            return self.coordinates(item, item.visits.column(step) * self.plan.policy.keys + first)

        def hide(scores: Array) -> Array:
            return tile().anew(item.tiles_before + step).hide(scores, inputs.mask, sides=[1])

        if inputs.k_scale is not None:
            scale = memory.element(inputs.k_scale, item.strip.batch, item.kv_head)
            scores = registers.rounded(scores * scale)
        if inputs.score is not None:
            run = tile().bind(inputs.score, self.read_bias(item, step))
            scores = run(inputs.score.program, scores)[0]
        if inputs.scheduler.has_partial:
            scores = lax.cond(step < item.visits.partial, hide, lambda scores: scores, scores)
        online, weights, correction = online.update(scores)
        if inputs.dropout is not None:
            # Beside a mask's code there are registers for only so many random words.
            run_width = _DROPOUT_RUN if inputs.scheduler.has_partial else weights.shape[1]
            weights = tile().drop(weights, inputs.dropout, run_width)
        return online, weights, correction

    def read_bias(self, item: Item, step: Index) -> dict[int, Array]:
        """By its number among the score's operands."""
        bias, ring, use = self.inputs.bias, self.scratch.bias, item.tiles_before + step
        if bias is None or ring is None:
            return {}
        tile = panels.read(ring.wait(use).rows(self.first_row, self.plan.policy.rows))
        self.engine.commit()
        ring.release(use)
        return {bias.number: tile}
