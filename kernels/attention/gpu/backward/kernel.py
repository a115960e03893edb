"""The backward kernel: a block keeps a tile of keys and values, and the queries stream past.

    for each item of this block (a batch entry, a key head and a tile of keys):
        for each head of the group, and each tile of its queries that the mask leaves:
            weights = exp(hide(score(k @ q.T)) - each query's log-sum-exp)
            d_products = score'(weights * (v @ d_out.T - delta))
            dv += weights @ d_out
            dk += d_products @ q
            dq += d_products.T @ k, in a float32 array in global memory
        store dk and dv

Logits are computed transposed, so that dV and dK are fed from registers. `steps` has the two ways
in which warpgroups divide a tile, and `derivative` the arithmetic between the products. If tiles
of keys are too few to fill the chip, several items split a tile's queries, and XLA adds up their dK
and dV. For wide heads, several items each take a pass over some of the columns.

Barriers. `Loader` claims a slot of a ring and fills it; each warpgroup waits for it and releases
it.

| barrier | a warpgroup releases or arrives | so that |
|---|---|---|
| ring `keys`, with the values | when dK and dV have left through them | the next item's may load |
| ring `queries`, with the statistics | when the step's dK has finished | the slot may be refilled |
| ring `cotangents` | when the step's dV has finished | the slot may be refilled |
| ring `bias` | when it has committed the step's exchange | the slot may be refilled |
| `engine.share` | when it has zeroed its share of padding | no product reads padding |
| `engine.share` | when it has written its exchange and centred keys | dQ reads all the parts |
| `meet` | before it writes a single-slot exchange | the last step's has been read |
| `meet` | after an item's last step | dK and dV overwrite keys that nobody reads |

An exchange of two slots needs no `meet`: to come back to a slot, a warpgroup passes the next step's
`share`. Where the warpgroups load for themselves, claiming a slot waits for them all, and takes the
place of releasing it.
"""

import abc
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from tilemax.kernels.attention.gpu.backward.derivative import Derivative
from tilemax.kernels.attention.gpu.backward.loader import Loader
from tilemax.kernels.attention.gpu.backward.plan import (
    Inputs,
    Item,
    Plan,
    Scratch,
    Step,
    Sums,
    for_each_head,
)
from tilemax.kernels.attention.gpu.bias import Bias
from tilemax.kernels.attention.gpu.coordinates import TileCoordinates
from tilemax.kernels.attention.gpu.padding import clear_unused
from tilemax.kernels.attention.plan.problem import centred
from tilemax.kernels.mosaic import (
    barriers,
    launch,
    layouts,
    memory,
    panels,
    pipelines,
    registers,
    terms,
)
from tilemax.kernels.mosaic.engines.protocol import Corner, Engine, Products
from tilemax.kernels.mosaic.indices import Index, anew, divide, unravel
from tilemax.kernels.mosaic.memory import Ref
from tilemax.kernels.mosaic.panels import Matrix
from tilemax.kernels.mosaic.pipelines import Ring
from tilemax.kernels.mosaic.sizes import PANEL_WIDTH, PRODUCT_STEP, padded

Array = jax.Array
# The columns of a product's left factor, side by side, each run in shared memory or in registers.
Runs = Sequence[Matrix | Array]
KeySums = tuple[Array, Array]  # dK and dV.


def cut_as(runs: Sequence[Matrix], tile: Array) -> list[Array]:
    """A tile's columns, in pieces as wide as the runs."""
    edges = itertools.accumulate((run.shape[1] for run in runs), initial=0)
    return [tile[:, first:end] for first, end in itertools.pairwise(edges)]


class Strip(NamedTuple):
    """A warpgroup's 64 keys against some of a step's queries, from the `first` on."""

    step: Step
    first: Index
    k: Matrix
    v: Runs
    q: Matrix
    d_out: Matrix
    masked: bool


@dataclasses.dataclass(frozen=True)
class Kernel(abc.ABC):
    plan: Plan
    inputs: Inputs
    outputs: tuple[Ref, Ref]
    sums: Sums
    scratch: Scratch
    warpgroup: Index = 0
    column_pass: Index = 0

    @property
    @abc.abstractmethod
    def first_key(self) -> Index:
        """Of this warpgroup's 64, within the tile."""

    @abc.abstractmethod
    def step(self, step: Step, k: Matrix, v: Runs, sums: KeySums, *, masked: bool) -> KeySums:
        """Adds one tile of queries to this warpgroup's dK and dV, and to dQ."""

    def own_columns(self, matrix: Matrix, array: Ref) -> list[Matrix]:
        """Of a tile of `array`, the runs of columns whose gradient this warpgroup sums."""
        return [matrix.columns(0, padded(array.shape[-1], PRODUCT_STEP))]

    def clear(self, matrix: Matrix, clear: Callable[[Matrix], None]) -> None:
        """Has each of the columns of this warpgroup's keys cleared once."""
        clear(matrix)

    def as_warpgroup(self, compute: Callable[[Index], None], warpgroup: Array) -> None:
        compute(warpgroup)

    def hold(self, v: Matrix) -> Runs:
        """The values, as the steps of an item multiply them."""
        return [v]

    @property
    def engine(self) -> Engine:
        engine, rules = self.plan.policy.engine, self.plan.rules
        is_crowded = rules.dropout or any(rules.pads) or (rules.mask and any(rules.mask.tables))
        return engine.sparing_registers() if is_crowded else engine

    @property
    def loader(self) -> Loader:
        return Loader(self.plan, self.inputs, self.scratch)

    def meet(self) -> None:
        pipelines.meet(self.plan.policy.warpgroups)

    def run(self) -> None:
        def compute_all(warpgroup: Index) -> None:
            keys, _, queries, cotangents, *_, bias = self.scratch
            for ring in filter(None, (keys, queries, cotangents, bias)):
                ring.open()
            self.for_each_item(functools.partial(compute, warpgroup))

        def compute(warpgroup: Index, item: Item, uses: Array) -> Array:
            own = dataclasses.replace(self, warpgroup=warpgroup, column_pass=item.column_pass)
            return own.compute(item, uses)

        load = functools.partial(self.for_each_item, self.loader.load)
        self.engine.divide_roles(functools.partial(self.as_warpgroup, compute_all), load)

    def for_each_item(self, handle: Callable[[Item, Array], Array]) -> None:
        scheduler, (batches, _, kv_heads, _) = self.inputs.scheduler, self.inputs.k.shape
        ranks = scheduler.rows, self.plan.splits, self.plan.policy.passes

        def body(item: Array, number: Array, uses: Array) -> Array:
            batch, kv_head, rank = scheduler.place(item, batches, kv_heads, math.prod(ranks))
            rank, split, column_pass = unravel(rank, ranks)
            row = scheduler.row(batch, rank)
            return handle(Item(batch, kv_head, row, number, split, ranks[1], column_pass), uses)

        pipelines.for_each_item(self.plan.items, self.plan.blocks, body)

    def compute(self, item: Item, uses: Array) -> Array:
        plan, inputs, scratch = self.plan, self.inputs, self.scratch
        assert scratch.values is not None
        self.loader.refill_keys(item)
        whole = scratch.keys.wait(item.number), Matrix.of(scratch.values)
        k, v = (x.rows(self.first_key, 64) for x in whole)
        first_key = item.row * plan.policy.keys + self.first_key
        if (in_use := inputs.keys_in_use) is not None:
            for matrix in (k, v):
                self.clear(matrix, lambda x: clear_unused(x, in_use, item.batch, 0, first_key))
            self.engine.share()

        self.centre_keys(item, k)
        values = self.hold(v.columns(0, padded(inputs.v.shape[-1], PRODUCT_STEP)))
        own = self.own_columns(k, inputs.k), self.own_columns(v, inputs.v)
        dk, dv = (layouts.zeros((64, sum(run.shape[1] for run in runs))) for runs in own)
        for_head = functools.partial(self.over_queries, k, values)
        uses, (dk, dv) = for_each_head(inputs, item, for_head, uses, (dk, dv))

        self.meet()
        gradients = dk * plan.scale, dv * plan.rules.dropout_gain
        # Otherwise the loads' addresses are kept for these stores, all through the loops.
        batch, kv_head = anew(uses, item.split * inputs.k.shape[0] + item.batch, item.kv_head)
        for gradient, runs, ref in zip(gradients, own, self.outputs, strict=True):
            for run, piece in zip(runs, cut_as(runs, gradient.astype(ref.dtype)), strict=True):
                shares_a_panel = plan.policy.split_columns and run.shape[1] < PANEL_WIDTH
                staging = None if shares_a_panel or ref.dtype != run.terms[0].ref.dtype else run
                self.store(piece, staging, ref, Corner(batch, first_key, kv_head, run.column))
        self.engine.drain(landed=plan.deterministic)  # The next item must add to dQ after this one.
        scratch.keys.release(item.number)
        return uses

    def centre_keys(self, item: Item, k: Matrix) -> None:
        """Writes this warpgroup's keys, less their centre, where dQ's product reads them."""
        centre, buffer = self.inputs.key_centre, self.scratch.centred_keys
        if centre is None or buffer is None:
            return
        for column in range(0, k.shape[1], PANEL_WIDTH):
            keys = registers.widen(panels.read(k.columns(column, PANEL_WIDTH)))
            columns = layouts.count_along(1, PANEL_WIDTH, column)
            address = memory.address(centre, (item.batch, item.kv_head, columns))
            common = memory.gather(centre, address, where=columns < centre.shape[-1])
            keys = centred(keys, registers.expand(common, keys, 1), buffer.dtype)
            target = Matrix.of(buffer).rows(self.first_key, 64).columns(column, PANEL_WIDTH)
            panels.write(target, self.narrow(keys), afresh=True)

    def over_queries(self, k: Matrix, v: Runs, first: Step, sums: KeySums) -> KeySums:
        """One head's."""
        policy, scheduler = self.plan.policy, self.inputs.scheduler

        def body(n: Array, sums: KeySums, *, masked: bool) -> KeySums:
            return self.step(first.later(n), k, v, sums, masked=masked)

        for n in range(policy.stages):
            self.loader.refill_queries(first.later(n))
        for n in range(policy.cotangent_stages):
            self.loader.refill_cotangents(first.later(n))
        partial, total, _ = first.visits
        if scheduler.has_partial:
            sums = lax.fori_loop(0, partial, functools.partial(body, masked=True), sums)
        if scheduler.has_full:
            sums = lax.fori_loop(partial, total, functools.partial(body, masked=False), sums)
        return sums

    def wait_for_queries(self, step: Step, *, masked: bool) -> list[Matrix]:
        """The step's queries and the cotangents of their outputs, with zeros for padding."""
        policy, in_use = self.plan.policy, self.inputs.queries_in_use

        def wait(ring: Ring) -> Matrix:
            matrix = ring.wait(step.use)
            if masked and in_use is not None:
                for row in range(0, policy.queries, 64):
                    rows = matrix.rows(row, min(policy.queries, 64))
                    start = step.column * policy.queries + row
                    clear = functools.partial(clear_unused, rows, in_use, step.item.batch, 0, start)
                    pl.when(self.warpgroup == row // 64 % policy.warpgroups)(clear)
                self.engine.share()
            return matrix

        if self.scratch.bias:
            self.scratch.bias.wait(step.use)
        return [wait(self.scratch.queries), wait(self.scratch.cotangents)]

    def release_bias(self, step: Step) -> None:
        if self.scratch.bias:
            self.scratch.bias.release(step.use)

    def start_logits(
        self, strip: Strip, first: int, products: Products
    ) -> tuple[Derivative, Array, Array]:
        """For `queries_at_once` of a strip's queries: their arithmetic, k . q and v . dO."""
        count = self.plan.policy.queries_at_once

        def start(runs: Runs, queries: Matrix) -> Array:
            product, column = None, 0
            for run in runs:
                right = queries.rows(first, count).columns(column, run.shape[1])
                product = products.start(run, right.T, product)
                column += run.shape[1]
            assert product is not None
            return product

        k = strip.k.columns(0, padded(self.inputs.k.shape[-1], PRODUCT_STEP))
        return self.derivative(strip, first), start([k], strip.q), start(strip.v, strip.d_out)

    def differentiate(self, strip: Strip, products: Products) -> tuple[Array, Array]:
        """A strip's weights after dropout, and the cotangent of its k . q, both in 16 bits."""
        kept, cotangents = [], []
        firsts = range(0, strip.q.shape[0], self.plan.policy.queries_at_once)
        for first in firsts:
            tile, qk, d_weights = self.start_logits(strip, first, products)
            qk = products.finish(qk)
            weights = tile.weights(qk)
            d_scores = tile.d_scores(weights, products.finish(d_weights))
            cotangent = self.d_products(tile, qk, weights, d_scores)
            kept.append(self.narrow(tile.dropped(weights)))
            cotangents.append(self.narrow(cotangent))
            if len(firsts) > 1 or not (self.plan.rules.is_additive and self.engine.asynchronous):
                self.fence(kept[-1], cotangents[-1])
        return jnp.concatenate(kept, 1), jnp.concatenate(cotangents, 1)

    def d_products(self, tile: Derivative, qk: Array, weights: Array, d_scores: Array) -> Array:
        """The cotangent of k . q, or in a correcting pass what the first one's fell short by."""
        plan, where = self.plan, tile.coordinates

        def add(number: int, cotangent: Array, place: Array | None) -> None:
            sums, cotangent = self.sums.operands[number], self.once(cotangent)
            if tile.bias and self.inputs.bias and plan.wanted[number] == self.inputs.bias.number:
                self.add_to_bias(self.inputs.bias, sums, where, cotangent)
            else:
                where.add(sums, self.warp(cotangent), cotangent, place=place)

        def pull(d_scores: Array, wanted: Sequence[int]) -> Array:
            if self.inputs.score is None:
                return d_scores
            cotangent = d_scores * (plan.rules.factor / plan.operand_scale)
            pulled = tile.pull(qk, weights, cotangent, wanted, add)
            return d_scores if plan.rules.is_additive else pulled

        if self.sums.rows is not None:
            where.add(self.sums.rows, self.warp(d_scores), self.once(d_scores))
        if self.inputs.excess is None:
            return pull(d_scores, plan.wanted)
        first = pull(d_scores, ())
        rounding = first - self.narrow(first).astype(first.dtype)
        return rounding + pull(-weights * where.load(self.inputs.excess), plan.wanted)

    def once(self, tile: Array) -> Array:
        """Zeros in all passes over the columns but the first."""
        return tile if self.plan.policy.passes == 1 else jnp.where(self.column_pass == 0, tile, 0)

    def add_to_bias(self, bias: Bias, sums: Ref, where: TileCoordinates, tile: Array) -> None:
        if self.plan.deterministic:
            bias = dataclasses.replace(bias, leading=self.plan.sizes[:-2])
        corner = bias.corner(self.plan.sizes, where.batch, where.head, *where.starts)
        staging = self.engine.own(self.scratch.staging, self.warpgroup)
        self.store(tile, staging and staging.rows(0, tile.shape[1]).T, sums, corner, add=True)

    def derivative(self, strip: Strip, offset: int) -> Derivative:
        policy, sizes, step = self.plan.policy, self.plan.sizes, strip.step
        first, ring, bias = strip.first + offset, self.scratch.bias, None
        query = step.column * policy.queries + first
        key = step.item.row * policy.keys + self.first_key
        overhangs = sizes[-2] % policy.queries != 0, sizes[-1] % policy.keys != 0
        shape = 64, policy.queries_at_once
        tile = TileCoordinates(
            sizes, step.item.batch, step.head, (query, key), shape, overhangs, transposed=True
        )
        statistics = self.scratch.statistics, self.scratch.queries.slot(step.use), first
        if ring:
            whole = Matrix.of(ring.buffer, ring.slot(step.use))
            bias = whole.rows(first, shape[1]).columns(self.first_key, 64).T
        tile = tile.anew(step.use)
        return Derivative(self.plan.rules, tile, self.inputs, strip.masked, *statistics, bias)

    def narrow(self, tile: Array) -> Array:
        return registers.narrow(tile, self.inputs.q.dtype)

    def fence(self, *tiles: Array) -> None:
        """Has narrowed tiles computed, as products will read them, before what follows."""
        barriers.scheduling_fence(*(terms.like(self.inputs.q, tile)[-1] for tile in tiles))

    def start_dq(self, products: Products, d_products: Matrix, k: Matrix) -> Array:
        return products.start(*self.engine.factors_to_add(d_products, k))

    def add_to_dq(self, step: Step, piece: Array, copy: Index, row: Index, column: Index) -> None:
        batch = copy * self.inputs.q.shape[0] + step.item.batch
        corner = Corner(batch, step.column * self.plan.policy.queries + row, step.head, column)
        staging = self.engine.own(self.scratch.staging, self.warpgroup)
        staging = staging.T if staging and staging.shape[0] < len(piece) else staging
        self.store(piece, staging, self.sums.dq, corner, add=True)

    def store(
        self,
        values: Array,
        staging: Matrix | None,
        array: Ref,
        corner: Corner,
        *,
        add: bool = False,
    ) -> None:
        policy, (_, length, _, width) = self.plan.policy, array.shape
        columns = policy.width(1) if add or policy.split_columns else PRODUCT_STEP
        whole = length % max(policy.queries, policy.keys) == 0 and width % columns == 0
        self.engine.store(values, staging, array, corner, whole=whole, add=add)

    @property
    def replica(self) -> Index:
        """In deterministic mode, which of the blocks that work on one key head this is."""
        batches, _, kv_heads, _ = self.inputs.k.shape
        return divide(launch.block_index(), batches * kv_heads)[0] if self.plan.deterministic else 0

    def warp(self, tile: Array) -> Array:
        """Which of those that work on one key head holds each element."""
        warpgroup = self.replica * self.plan.policy.warpgroups + self.warpgroup
        return warpgroup * 4 + (registers.iota(tile, 0) >> 4)
