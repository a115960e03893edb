"""The forward kernel: an online softmax over the tiles of keys that a tile of queries can see.

    for each item of this block (a batch entry, a head and a tile of queries):
        for each tile of keys that the mask leaves, partial ones first:
            logits = hide(score(q @ k.T))
            online, weights, correction = online.update(logits)
            weighted = weighted * correction + dropout(weights) @ v
        store weighted / online.total, and the maximum and total

Each warpgroup has its own rows of the queries. `steps` orders the inner loop. When decoding, the
query heads of a group share a tile's rows, and several items split one row's keys between them.

Barriers. `Loader` claims a slot of a ring and fills it; each warpgroup waits for it and releases
it.

| barrier | a warpgroup releases or arrives | so that |
|---|---|---|
| ring `queries` | when the item's last `q @ k.T` has finished | the next item's may load |
| ring `keys` | when that tile's `q @ k.T` has finished | the slot may be refilled |
| ring `values` | when that tile's `weights @ v` has finished | the slot may be refilled |
| `engine.share` | when it has zeroed its share of padded values | no product reads padding |
| `PingPong` | when it has started a step's products | one multiplies while another exponentiates |
| `tickets` | when it has read the next item's number | the loader may draw another |

Where the warpgroups load for themselves, claiming a slot waits for them all, and takes the place of
releasing it. The staging for the output is each warpgroup's own.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from tilemax.kernels.attention.gpu.coordinates import TileCoordinates
from tilemax.kernels.attention.gpu.forward.loader import Loader
from tilemax.kernels.attention.gpu.forward.plan import Inputs, Item, Outputs, Plan, Scratch
from tilemax.kernels.attention.gpu.padding import clear_unused
from tilemax.kernels.attention.plan.problem import output_gain
from tilemax.kernels.mosaic import layouts, memory, pipelines, registers
from tilemax.kernels.mosaic.engines.protocol import Corner, Engine
from tilemax.kernels.mosaic.indices import Index, divide
from tilemax.kernels.mosaic.memory import Ref
from tilemax.kernels.mosaic.panels import Matrix
from tilemax.kernels.mosaic.pipelines import PingPong
from tilemax.kernels.mosaic.sizes import PANEL_WIDTH, cdiv
from tilemax.kernels.tile.online import FusedOnlineSoftmax, OnlineSoftmax

Array = jax.Array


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

    def run(self) -> None:
        if self.scratch.tickets:
            self.scratch.tickets.ring.open()
        self.engine.divide_roles(
            lambda warpgroup: dataclasses.replace(self, warpgroup=warpgroup).compute_all(),
            lambda: self.for_each_item(self.loader.load, draws=True),
        )

    def compute_all(self) -> None:
        for ring in (self.scratch.queries, self.scratch.keys, self.scratch.values):
            ring.open()
        self.ping_pong.open()
        self.for_each_item(self.compute, draws=False)
        self.ping_pong.close()
        self.engine.drain()

    def compute(self, item: Item) -> None:
        rows, rules = self.plan.policy.rows, self.plan.rules
        softmax = FusedOnlineSoftmax if rules.bounded_logits else OnlineSoftmax
        online = softmax.init(layouts.zeros_along(0, rows), scale=rules.factor)
        weighted = layouts.zeros((rows, self.scratch.values.buffer.shape[2]))
        self.write(item, *self.over_keys(item, Sums(online, weighted)))

    def for_each_item(self, handle: Callable[[Item], None], *, draws: bool) -> None:
        plan, scheduler, tickets = self.plan, self.inputs.scheduler, self.scratch.tickets
        batches, _, heads, _ = self.inputs.q.shape

        def body(item: Array, number: Array, tiles: Array) -> Array:
            batch, head, rank = scheduler.place(item, batches, heads, scheduler.rows * plan.splits)
            rank, split = divide(rank, plan.splits)
            row = scheduler.row(batch, rank)
            visits = scheduler.visits(batch, head, row)
            visits = visits.share(split, plan.splits) if plan.splits > 1 else visits
            kv_head = divide(head, heads // self.inputs.k.shape[2])[0]
            first_row = row * plan.policy.queries
            handle(Item(batch, head, kv_head, first_row, split, visits, number, tiles))
            return tiles + visits.total

        def ticket(number: Array) -> Array:
            assert tickets is not None and self.counter is not None
            if draws:
                tickets.draw(number, self.counter)
            return tickets.read(number)

        pipelines.for_each_item(plan.items, plan.blocks, body, ticket if tickets else None)

    def coordinates(self, item: Item, first_key: Index) -> TileCoordinates:
        plan, policy = self.plan, self.plan.policy
        starts = item.first_row + self.warpgroup * policy.rows, first_key
        overhangs = self.inputs.q.shape[1] % policy.queries != 0, plan.sizes[-1] % policy.keys != 0
        shape, head = (policy.rows, policy.keys // policy.parts), item.head * plan.pack
        return TileCoordinates(
            plan.sizes, item.batch, head, starts, shape, overhangs, pack=plan.pack
        )

    def wait_for_queries(self, item: Item) -> Matrix:
        rows = self.plan.policy.rows
        return self.scratch.queries.wait(item.number).rows(self.warpgroup * rows, rows)

    def wait_for_values(self, item: Item, step: Index) -> Matrix:
        """With zeros for padding."""
        policy, in_use = self.plan.policy, self.inputs.keys_in_use
        v = self.scratch.values.wait(item.tiles_before + step)
        if in_use is None:
            return v
        assert policy.keys % 64 == 0

        def clear(piece: Array, _: None) -> None:
            row = (piece * policy.warpgroups + self.warpgroup) * 64
            key = item.visits.column(step) * policy.keys + row
            pl.when(row < policy.keys)(
                lambda: clear_unused(v.rows(row, 64), in_use, item.batch, key)
            )

        @pl.when(step < item.visits.partial)
        def _() -> None:
            lax.fori_loop(0, cdiv(policy.keys, 64 * policy.warpgroups), clear, None)
            self.engine.share()

        return v

    def weigh(
        self, item: Item, step: Index, products: Array, online: OnlineSoftmax, first: int = 0
    ) -> tuple[OnlineSoftmax, Array, Array]:
        """From `q @ k.T`, for a tile's keys from the `first` on, to what `online.update` gives."""
        inputs = self.inputs

        def tile() -> TileCoordinates:
            return self.coordinates(item, item.visits.column(step) * self.plan.policy.keys + first)

        def hide(scores: Array) -> Array:
            return tile().hide(scores, inputs.mask, sides=[1])

        scores = products if inputs.score is None else tile().evaluate(inputs.score, products)
        if inputs.scheduler.has_partial:
            scores = lax.cond(step < item.visits.partial, hide, lambda scores: scores, scores)
        online, weights, correction = online.update(scores)
        if inputs.dropout is not None:
            weights = jnp.where(tile().evaluate(inputs.dropout), weights, 0)
        return online, weights, correction

    def finish(self, tile: TileCoordinates, online: OnlineSoftmax) -> tuple[OnlineSoftmax, Array]:
        """The rows' statistics, and the gain that turns their weighted sums into the output."""
        plan = self.plan
        gain = registers.expand(jnp.float32(1), online.total)
        if isinstance(online, FusedOnlineSoftmax):
            online, gain = online.exact(self.inputs.q.dtype)
        if plan.splits == 1:
            sinks = None if self.inputs.sinks is None else tile.load_line(self.inputs.sinks)[0]
            gain *= output_gain(plan.rules, online, sinks)
        return online, gain

    def write(self, item: Item, online: OnlineSoftmax, weighted: Array) -> None:
        plan, (out, maximum, total), tile = self.plan, self.outputs, self.coordinates(item, 0)
        online, gain = self.finish(tile, online)
        result = (weighted * registers.expand(gain, weighted, 0)).astype(out.dtype)

        batch, first_row = item.split * self.inputs.q.shape[0] + item.batch, tile.starts[0]
        staging, width = self.engine.own(self.scratch.staging, self.warpgroup), out.shape[-1]
        whole = not tile.overhangs[0] and width % PANEL_WIDTH == 0
        columns = plan.policy.staged_columns(width, out.dtype)
        for column in range(0, width, columns):
            piece, corner = (
                result[:, column : column + columns],
                Corner(batch, first_row, item.head, column),
            )
            self.engine.store(piece, staging, out, corner, whole=whole)
        rows = layouts.count_along(0, plan.policy.rows, first_row)
        for ref, values in ((maximum, online.maximum), (total, online.total)):
            address = memory.address(ref, (batch, item.head, rows))
            memory.scatter(ref, address, values, where=rows < ref.shape[2])
