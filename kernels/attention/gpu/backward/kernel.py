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

The barriers are these. The loader claims a slot of a ring buffer and fills it, and each computing
warpgroup waits for the slot and later releases it.

| barrier | a warpgroup releases or arrives | so that |
|---|---|---|
| ring `keys`, with the values | when dK and dV have left through them | the next item's may load |
| ring `queries`, with the statistics | when the step's dK has finished | the slot may be refilled |
| ring `cotangents` | when the step's dV has finished | the slot may be refilled |
| ring `bias` | when it has committed the step's exchange | the slot may be refilled |
| `copies.share` | when it has zeroed its share of padding | no product reads padding |
| `copies.share` | when it has written its exchange and centred keys | dQ reads all the parts |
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
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from tilemax.kernels.attention.gpu.backward.base import BackwardBase
from tilemax.kernels.attention.gpu.backward.derivative import Derivative
from tilemax.kernels.attention.gpu.backward.plan import (
    BackwardItem,
    QueryStep,
    for_each_head,
)
from tilemax.kernels.attention.gpu.padding import clear_unused
from tilemax.kernels.attention.plan.results import centred
from tilemax.kernels.mosaic import (
    layouts,
    memory,
    panels,
    pipelines,
    registers,
)
from tilemax.kernels.mosaic.engines.protocol import Corner, InFlight, Matmuls
from tilemax.kernels.mosaic.indices import Index, anew
from tilemax.kernels.mosaic.memory import Ref
from tilemax.kernels.mosaic.panels import Matrix
from tilemax.kernels.mosaic.pipelines import RingBuffer
from tilemax.kernels.mosaic.sizes import PANEL_WIDTH, PRODUCT_STEP, padded

Array = jax.Array
# A matmul's left operand, cut into ranges of columns that are each in shared memory or registers.
Runs = Sequence[Matrix | Array]
KeySums = tuple[Array, Array]  # dK and dV.


def cut_as(runs: Sequence[Matrix], tile: Array) -> list[Array]:
    """Cuts a tile's columns into pieces that are as wide as the `runs`."""
    edges = itertools.accumulate((run.shape[1] for run in runs), initial=0)
    return [tile[:, first:end] for first, end in itertools.pairwise(edges)]


class Subtile(NamedTuple):
    """The operands for a warpgroup's 64 keys against a step's queries from the `first` on."""

    step: QueryStep
    first: Index
    k: Matrix
    v: Runs
    q: Matrix
    d_out: Matrix
    masked: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class BackwardKernel(BackwardBase):
    """The backward kernel for engines whose matmuls accumulate in registers."""

    matmuls: Matmuls

    @abc.abstractmethod
    def step(self, k: Matrix, v: Runs, step: QueryStep, sums: KeySums, *, masked: bool) -> KeySums:
        """Adds one tile of queries to this warpgroup's dK and dV, and to dQ."""

    def own_columns(self, matrix: Matrix, array: Ref) -> list[Matrix]:
        """Returns the column ranges of a tile of `array` whose gradient this warpgroup sums."""
        return [matrix.columns(0, padded(array.shape[-1], PRODUCT_STEP))]

    def clear(self, matrix: Matrix, clear: Callable[[Matrix], None]) -> None:
        """Calls `clear` on this warpgroup's share of `matrix`, so each column is cleared once."""
        clear(matrix)

    def as_warpgroup(self, compute: Callable[[Index], None], warpgroup: Array) -> None:
        compute(warpgroup)

    def hold(self, v: Matrix) -> Runs:
        """Returns the item's values as its steps multiply them, in shared memory or registers."""
        return [v]

    def meet(self) -> None:
        pipelines.meet(self.plan.policy.warpgroups)

    def run(self) -> None:
        def compute_all(warpgroup: Index) -> None:
            scratch = self.scratch
            rings = scratch.keys, scratch.queries, scratch.cotangents, scratch.bias
            for ring in filter(None, rings):
                ring.open()
            self.for_each_item(functools.partial(compute, warpgroup))

        def compute(warpgroup: Index, item: BackwardItem, uses: Array) -> Array:
            own = dataclasses.replace(self, warpgroup=warpgroup, column_pass=item.column_pass)
            return own.compute(item, uses)

        load = functools.partial(self.for_each_item, self.loader.load)
        self.copies.divide_roles(functools.partial(self.as_warpgroup, compute_all), load)

    def compute(self, item: BackwardItem, uses: Array) -> Array:
        plan = self.plan
        inputs = self.inputs
        scratch = self.scratch
        assert scratch.values is not None
        self.loader.refill_keys(item)
        whole = scratch.keys.wait(item.number), Matrix.of(scratch.values)
        k, v = (x.rows(self.first_key, 64) for x in whole)
        first_key = item.row * plan.policy.keys + self.first_key
        if (in_use := inputs.keys_in_use) is not None:
            for matrix in (k, v):
                self.clear(matrix, lambda x: clear_unused(x, in_use, item.batch, 0, first_key))
            self.copies.share()

        self.centre_keys(item, k)
        values = self.hold(v.columns(0, padded(inputs.v.shape[-1], PRODUCT_STEP)))
        own = self.own_columns(k, inputs.k), self.own_columns(v, inputs.v)
        dk, dv = (layouts.zeros((64, sum(run.shape[1] for run in runs))) for runs in own)
        for_head = functools.partial(self.over_queries, functools.partial(self.step, k, values))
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
        self.copies.drain(landed=plan.deterministic)  # The next item must add to dQ after this one.
        scratch.keys.release(item.number)
        return uses

    def centre_keys(self, item: BackwardItem, k: Matrix) -> None:
        """Subtracts the keys' centre from this warpgroup's keys, in a copy for dQ's matmul."""
        centre = self.inputs.key_centre
        buffer = self.scratch.centred_keys
        if centre is None or buffer is None:
            return

        # Unrolled, it would hold every panel in registers at once, and spill.
        @pl.loop(0, k.shape[1], step=PANEL_WIDTH, unroll=False)
        def _(column: Array) -> None:
            keys = registers.widen(panels.read(k.columns(column, PANEL_WIDTH)))
            columns = layouts.count_along(1, PANEL_WIDTH, column)
            address = memory.address(centre, (item.batch, item.kv_head, columns))
            common = memory.gather(centre, address, where=columns < centre.shape[-1])
            keys = centred(keys, registers.expand(common, keys, 1), buffer.dtype)
            target = Matrix.of(buffer).rows(self.first_key, 64).columns(column, PANEL_WIDTH)
            panels.write(target, self.narrow(keys), afresh=True)

    def wait_for_queries(self, step: QueryStep, *, masked: bool) -> list[Matrix]:
        """Waits for a step's tiles of q and dO, zeroes their padding, and returns them."""
        policy = self.plan.policy
        in_use = self.inputs.queries_in_use

        def wait(ring: RingBuffer) -> Matrix:
            matrix = ring.wait(step.use)
            if masked and in_use is not None:
                for row in range(0, policy.queries, 64):
                    rows = matrix.rows(row, min(policy.queries, 64))
                    start = step.column * policy.queries + row
                    clear = functools.partial(clear_unused, rows, in_use, step.item.batch, 0, start)
                    pl.when(self.warpgroup == row // 64 % policy.warpgroups)(clear)
                self.copies.share()
            return matrix

        if self.scratch.bias:
            self.scratch.bias.wait(step.use)
        return [wait(self.scratch.queries), wait(self.scratch.cotangents)]

    def release_bias(self, step: QueryStep) -> None:
        if self.scratch.bias:
            self.scratch.bias.release(step.use)

    def start_logits(
        self, subtile: Subtile, first: int, in_flight: InFlight
    ) -> tuple[Derivative, Array, Array]:
        """Starts `k @ q.T` and `v @ d_out.T` for `queries_at_once` of a subtile's queries.

        Returns the arithmetic for those queries, and the two matmuls in flight.
        """
        count = self.plan.policy.queries_at_once

        def start(runs: Runs, queries: Matrix) -> Array:
            product = None
            column = 0
            for run in runs:
                right = queries.rows(first, count).columns(column, run.shape[1])
                product = in_flight.start(run, right.T, product)
                column += run.shape[1]
            assert product is not None
            return product

        k = subtile.k.columns(0, padded(self.inputs.k.shape[-1], PRODUCT_STEP))
        tile = self.derivative(subtile.step, subtile.first + first, masked=subtile.masked)
        return tile, start([k], subtile.q), start(subtile.v, subtile.d_out)

    def differentiate(self, subtile: Subtile, in_flight: InFlight) -> tuple[Array, Array]:
        """Returns a subtile's weights after dropout and the cotangent of `k @ q.T`, rounded."""
        kept = []
        cotangents = []
        firsts = range(0, subtile.q.shape[0], self.plan.policy.queries_at_once)
        for first in firsts:
            tile, qk, d_weights = self.start_logits(subtile, first, in_flight)
            qk = in_flight.finish(qk)
            weights = tile.weights(qk)
            d_scores = tile.d_scores(weights, in_flight.finish(d_weights))
            cotangent = self.d_products(tile, qk, weights, d_scores)
            kept.append(self.narrow(tile.dropped(weights)))
            cotangents.append(self.narrow(cotangent))
            if len(firsts) > 1 or not (
                self.plan.rules.is_additive and self.matmuls.are_asynchronous
            ):
                self.fence(kept[-1], cotangents[-1])
        return jnp.concatenate(kept, 1), jnp.concatenate(cotangents, 1)

    def start_dq(self, in_flight: InFlight, d_products: Matrix, k: Matrix) -> Array:
        return in_flight.start(*self.matmuls.factors_to_add(d_products, k))

    def add_to_dq(
        self, step: QueryStep, piece: Array, copy: Index, row: Index, column: Index
    ) -> None:
        batch = copy * self.inputs.q.shape[0] + step.item.batch
        corner = Corner(batch, step.column * self.plan.policy.queries + row, step.head, column)
        staging = self.staging
        staging = staging.T if staging and staging.shape[0] < len(piece) else staging
        self.store(piece, staging, self.sums.dq, corner, add=True)
