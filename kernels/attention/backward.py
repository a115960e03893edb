"""The backward kernel. A block keeps a tile of keys and values, and the queries of their group of heads stream past.

Logits are computed transposed, with keys along their rows. With dV, dK and dQ that makes five products a tile. dQ is
added to a float32 array in global memory. How the warpgroups divide a tile between them is in `backward_steps`.
"""

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from tilemax.kernels.attention import frames
from tilemax.kernels.attention.backward_feed import Feed, Item, Step
from tilemax.kernels.attention.derivative import Derivative
from tilemax.kernels.attention.frames import Frame
from tilemax.kernels.attention.policy import padded
from tilemax.kernels.runtime import launch, pipelines, registers
from tilemax.kernels.runtime.engines import Products
from tilemax.kernels.runtime.indices import divide
from tilemax.kernels.runtime.panels import Matrix
from tilemax.kernels.runtime.pipelines import Ring

Array = jax.Array
# The columns of a product's left factor, side by side, each run in shared memory or in registers.
Runs = Sequence[Matrix | Array]


class Strip(NamedTuple):
    """A warpgroup's 64 keys against some of a step's queries, from the `first` on."""

    step: Step
    first: Any
    k: Matrix
    v: Runs
    q: Matrix
    d_out: Matrix
    masked: bool


@dataclasses.dataclass(frozen=True)
class Kernel(Feed, abc.ABC):
    warpgroup: Any = None

    @property
    @abc.abstractmethod
    def first_key(self) -> Any:
        """Of this warpgroup's 64, within the tile."""

    @abc.abstractmethod
    def step(self, step: Step, k: Matrix, v: Runs, dk: Array, dv: Array, *, masked: bool) -> tuple[Array, Array]:
        """Adds one tile of queries to this warpgroup's dK and dV, and to dQ."""

    def own_columns(self, matrix: Matrix) -> Matrix:
        """Those whose dK and dV this warpgroup sums."""
        return matrix

    def hold(self, v: Matrix) -> Runs:
        """The values, as the steps of an item multiply them."""
        return [v]

    def meet(self) -> None:
        pipelines.meet(self.plan.policy.warpgroups)

    def run(self) -> None:
        def compute_all(warpgroup: Array) -> None:
            for ring in (self.scratch.keys, self.scratch.queries, self.scratch.cotangents):
                ring.open()
            self.for_each_item(dataclasses.replace(self, warpgroup=warpgroup).compute)

        self.engine.divide_roles(compute_all, lambda: self.for_each_item(self.load))

    def compute(self, item: Item, uses: Array) -> Array:
        plan, engine, scratch, work = self.plan, self.engine, self.scratch, self.inputs.work
        if not engine.has_loader:
            self.load_keys(item)
        k, v = (x.rows(self.first_key, 64) for x in (scratch.keys.wait(item.number), Matrix.of(scratch.values)))
        own, first_key = [self.own_columns(x) for x in (k, v)], item.row * plan.policy.keys + self.first_key
        if self.inputs.keys_in_use is not None:
            for matrix in own:
                frames.clear_unused(matrix, self.inputs.keys_in_use, item.batch, first_key)
            engine.share()
        values = self.hold(v.columns(0, padded(self.inputs.v.shape[-1])))

        def for_head(first: Step, sums: Any) -> Any:
            def body(n: Array, sums: Any, *, masked: bool) -> Any:
                return self.step(first.later(n), k, values, *sums, masked=masked)

            for n in range(plan.policy.stages):
                self.without_loader(self.load_queries, first.later(n))
            for n in range(plan.policy.cotangent_stages):
                self.without_loader(self.load_cotangents, first.later(n))
            partial, total, _ = first.visits
            if work.has_partial:
                sums = lax.fori_loop(0, partial, functools.partial(body, masked=True), sums)
            if work.has_full:
                sums = lax.fori_loop(partial, total, functools.partial(body, masked=False), sums)
            return sums

        uses, sums = self.for_each_head(item, for_head, uses, tuple(registers.zeros(x.shape) for x in own))
        self.meet()  # Nobody reads the keys and values any more, so dK and dV leave through their slots.
        gradients = sums[0] * plan.scale, sums[1] * plan.rules.dropout_gain
        for gradient, staging, ref in zip(gradients, own, self.outputs, strict=True):
            self.store(gradient.astype(ref.dtype), staging, ref, (item.batch, first_key, item.kv_head, staging.column))
        engine.drain(landed=plan.deterministic)  # The next item must add to dQ after this one has.
        scratch.keys.release(item.number)
        return uses

    def store(self, values: Array, staging: Any, array: Any, corner: tuple[Any, ...], *, add: bool = False) -> None:
        policy, (_, length, _, width) = self.plan.policy, array.shape
        whole = length % max(policy.queries, policy.keys) == 0 and width == policy.width(width)
        self.engine.store(values, staging, array, corner, whole=whole, add=add)

    def wait_for_queries(self, step: Step, *, masked: bool) -> list[Matrix]:
        """The step's queries and the cotangents of their outputs, with zeros for padding."""
        policy, in_use = self.plan.policy, self.inputs.queries_in_use

        def wait(ring: Ring) -> Matrix:
            matrix = ring.wait(step.use)
            if masked and in_use is not None:
                for row in range(0, policy.queries, 64):
                    rows, start = matrix.rows(row, min(policy.queries, 64)), step.column * policy.queries + row
                    clear = functools.partial(frames.clear_unused, rows, in_use, step.item.batch, start)
                    pl.when(self.warpgroup == row // 64 % policy.warpgroups)(clear)
                self.engine.share()
            return matrix

        return [wait(self.scratch.queries), wait(self.scratch.cotangents)]

    def start_logits(self, strip: Strip, first: int, products: Products) -> tuple[Derivative, Array, Array]:
        """For `queries_at_once` of a strip's queries: their arithmetic, and k . q and v . dO in flight."""
        count = self.plan.policy.queries_at_once

        def start(runs: Runs, queries: Matrix) -> Any:
            product, column = None, 0
            for run in runs:
                product = products.start(run, queries.rows(first, count).columns(column, run.shape[1]).T, product)
                column += run.shape[1]
            return product

        k = strip.k.columns(0, padded(self.inputs.k.shape[-1]))
        return self.derivative(strip, first), start([k], strip.q), start(strip.v, strip.d_out)

    def differentiate(self, strip: Strip, products: Products) -> tuple[Array, Array]:
        """A strip's weights after dropout, and the cotangent of its k . q, both in 16 bits."""
        plan, kept, cotangents = self.plan, [], []
        for first in range(0, strip.q.shape[0], plan.policy.queries_at_once):
            tile, qk, d_weights = self.start_logits(strip, first, products)
            qk = products.finish(qk)
            weights = tile.weights(qk)
            cotangent = self.d_products(tile, qk, weights, tile.d_scores(weights, products.finish(d_weights)))
            kept.append(self.narrow(tile.dropped(weights)))
            cotangents.append(self.narrow(cotangent))
            registers.settle(kept[-1], cotangents[-1])
        return jnp.concatenate(kept, 1), jnp.concatenate(cotangents, 1)

    def d_products(self, tile: Derivative, qk: Array, weights: Array, d_scores: Array) -> Array:
        """The cotangent of k . q, or in a correcting pass what the first one's fell short of it by."""
        plan = self.plan

        def pull(d_scores: Array, wanted: Sequence[int]) -> Array:
            if self.inputs.score is None:
                return d_scores
            add = functools.partial(self.add_to_operand, tile.frame)
            return tile.pull(qk, weights, d_scores * (plan.rules.factor / plan.scale), wanted, add)

        if self.sums.rows is not None:
            tile.frame.add(self.sums.rows, self.warp(d_scores), d_scores)
        if self.inputs.excess is None:
            return pull(d_scores, plan.wanted)
        first = pull(d_scores, ())
        return (
            first
            - self.narrow(first).astype(first.dtype)
            + pull(-weights * tile.frame.load(self.inputs.excess), plan.wanted)
        )

    def narrow(self, tile: Array) -> Array:
        return registers.narrow(tile, self.inputs.q.dtype)

    def derivative(self, strip: Strip, first: int) -> Derivative:
        plan, policy, inputs, step, first = self.plan, self.plan.policy, self.inputs, strip.step, strip.first + first
        # `use >> 31` is 0. Not knowing that keeps ptxas from holding, across steps, all that depends on the keys alone.
        starts = step.column * policy.queries + first, step.item.row * policy.keys + self.first_key + (step.use >> 31)
        overhangs = plan.sizes[-2] % policy.queries != 0, plan.sizes[-1] % policy.keys != 0
        shape = 64, policy.queries_at_once
        frame = Frame(plan.sizes, step.item.batch, step.head, starts, shape, overhangs, transposed=True)
        statistics = self.scratch.statistics, self.scratch.queries.slot(step.use), first
        return Derivative(plan.rules, frame, inputs.score, inputs.mask, inputs.dropout, strip.masked, *statistics)

    @property
    def replica(self) -> Any:
        """In deterministic mode, which of the blocks that work on one key head this is."""
        batches, _, kv_heads, _ = self.inputs.k.shape
        return divide(launch.block_index(), batches * kv_heads)[0] if self.plan.deterministic else 0

    def start_dq(self, products: Products, d_products: Matrix, k: Matrix) -> Array:
        """`d_products @ k`, the way round that the engine adds it."""
        return products.start(k.T, d_products.T) if self.engine.adds_transposed else products.start(d_products, k)

    def add_to_dq(self, step: Step, piece: Array, copy: Any, row: Any, column: Any) -> None:
        batch = copy * self.inputs.q.shape[0] + step.item.batch
        corner = batch, step.column * self.plan.policy.queries + row, step.head, column
        self.store(piece, self.engine.own(self.scratch.staging, self.warpgroup), self.sums.dq, corner, add=True)

    def add_to_operand(self, frame: Frame, number: int, cotangent: Array, place: Array | None) -> None:
        frame.add(self.sums.operands[number], self.warp(cotangent), cotangent, place=place)

    def warp(self, tile: Array) -> Array:
        """Which of those that work on one key head holds each element."""
        return (self.replica * self.plan.policy.warpgroups + self.warpgroup) * 4 + (registers.iota(tile, 0) >> 4)
