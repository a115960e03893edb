"""One step of the backward kernel, for each way in which its warpgroups divide dK and dV."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from tilemax.kernels.attention.gpu.backward.kernel import Kernel, KeySums, Runs, Strip, cut_as
from tilemax.kernels.attention.gpu.backward.plan import Step
from tilemax.kernels.mosaic import panels
from tilemax.kernels.mosaic.engines.protocol import Products
from tilemax.kernels.mosaic.indices import Index, divide
from tilemax.kernels.mosaic.memory import Ref
from tilemax.kernels.mosaic.panels import Matrix
from tilemax.kernels.mosaic.sizes import PRODUCT_STEP, padded

Array = jax.Array


class _Piece(NamedTuple):
    """64 rows of dQ, and up to 64 columns."""

    factors: tuple[Matrix, Matrix]
    place: tuple[Index, Index, Index]  # The copy of dQ, and the row and column in the step's tile.


class OwnKeys(Kernel):
    """Each warpgroup has 64 keys to itself, so dV and dK are fed from its registers."""

    @property
    def first_key(self) -> Index:
        return self.warpgroup * 64

    @property
    def shares_d_products(self) -> bool:
        return self.plan.policy.shares_d_products(self.inputs.q.shape[-1])

    @property
    def dq_width(self) -> int:
        """The portable engine's products have dQ's columns as their rows, so they take 64."""
        return padded(self.inputs.q.shape[-1], PRODUCT_STEP if self.engine.asynchronous else 64)

    def as_warpgroup(self, compute: Callable[[Index], None], warpgroup: Array) -> None:
        """Where their pieces of dQ differ in width, each warpgroup has code of its own."""
        if not (self.shares_d_products and self.dq_width > 64 and self.dq_width % 64):
            return compute(warpgroup)
        numbers = range(self.plan.policy.warpgroups)
        lax.switch(warpgroup, [functools.partial(compute, number) for number in numbers])

    def step(self, step: Step, k: Matrix, v: Runs, sums: KeySums, *, masked: bool) -> KeySums:
        engine, scratch, policy, (dk, dv) = self.engine, self.scratch, self.plan.policy, sums
        assert scratch.exchange is not None
        q, d_out = self.wait_for_queries(step, masked=masked)
        (q,), (d_out,) = self.own_columns(q, self.inputs.k), self.own_columns(d_out, self.inputs.v)
        shared, products = Matrix.of(scratch.exchange, divide(step.use, 2)[1]), Products(engine)
        for first in range(0, policy.queries, 64):
            strip = Strip(step, first, k, v, q.rows(first, 64), d_out.rows(first, 64), masked)
            d_products, dv = self.differentiate_and_start_dv(strip, products, dv)
            engine.write(shared.rows(self.first_key, 64).columns(first, 64), d_products)
            if first + 64 < policy.queries:
                dk = products.start(d_products, strip.q, dk)
        if self.shares_d_products:
            engine.share()
        else:
            engine.commit()
        self.release_bias(step)
        self.loader.refill_cotangents(step.later(policy.cotangent_stages))

        (factors, place), *more_pieces = self.pieces_of_dq(shared, k)
        dq = self.start_dq(products, *factors)
        dk = products.start(d_products, strip.q, dk)
        dv = products.finish(dv)
        scratch.cotangents.release(step.use)
        self.add_to_dq(step, products.finish(dq), *place)
        dk = products.finish(dk)
        scratch.queries.release(step.use)
        self.loader.refill_queries(step.later(policy.stages))
        for factors, place in more_pieces:
            self.add_to_dq(step, products.finish(self.start_dq(products, *factors)), *place)
        return dk, dv

    def differentiate_and_start_dv(
        self, strip: Strip, products: Products, dv: Array
    ) -> tuple[Array, Array]:
        rules = self.plan.rules
        if self.plan.policy.queries_at_once < 64 or rules.score or rules.dropout or rules.corrected:
            weights, d_products = self.differentiate(strip, products)
            return d_products, products.start(weights, strip.d_out, dv)
        # There are registers for starting on dV at once, which keeps the tensor cores busy.
        tile, qk, d_weights = self.start_logits(strip, 0, products)
        weights = tile.weights(products.finish(qk))
        dv = products.start(self.narrow(weights), strip.d_out, dv)
        return self.narrow(tile.d_scores(weights, products.finish(d_weights))), dv

    def pieces_of_dq(self, d_products: Matrix, k: Matrix) -> list[_Piece]:
        """Those that this warpgroup adds."""
        policy, copy = self.plan.policy, self.replica
        if self.scratch.centred_keys is not None:
            k = dataclasses.replace(k, ref=self.scratch.centred_keys)
        if self.shares_d_products:
            k, first, stride = Matrix.of(k.ref, k.slot), self.warpgroup, policy.warpgroups
        else:
            d_products, first, stride = d_products.rows(self.first_key, 64), 0, 1
            if self.plan.deterministic:
                copy = copy * policy.warpgroups + self.warpgroup
        pieces, across = [], k.shape[1] // 64
        for piece in range(0, policy.queries // 64 * across, stride):
            number = first + piece
            place = divmod(number, across) if isinstance(number, int) else divide(number, across)
            row, column = (64 * i for i in place)
            width = min(self.dq_width - (column if isinstance(column, int) else 0), 64)
            factors = d_products.columns(row, 64).T, k.columns(column, width)
            pieces.append(_Piece(factors, (copy, row, column)))
        return pieces


class OwnColumns(Kernel):
    """Two warpgroups share 64 keys. Each takes half the queries' logits, then half the columns."""

    @property
    def first_key(self) -> Index:
        return 0

    def own_columns(self, matrix: Matrix, array: Ref) -> list[Matrix]:
        """Half of this pass's pairs of panels, and half of any panel that is left over."""
        span = matrix.shape[1] // self.plan.policy.passes
        first, paired, rest = self.column_pass * span, span // 128 * 64, span % 128 // 2
        runs = (first, paired), (first + 2 * paired, rest)
        return [matrix.columns(x + self.warpgroup * width, width) for x, width in runs if width]

    def clear(self, matrix: Matrix, clear: Callable[[Matrix], None]) -> None:
        for first in range(0, matrix.shape[1], 128):
            panel = matrix.columns(first + self.warpgroup * 64, 64)
            pl.when(panel.column < matrix.shape[1])(functools.partial(clear, panel))

    def hold(self, v: Matrix) -> Runs:
        if not self.plan.policy.exchanges_in_values:
            return [v]
        rest = [v.columns(64, v.shape[1] - 64)] if v.shape[1] > 64 else []
        return [panels.read(v.columns(0, 64))[:, : v.shape[1]], *rest]

    def step(self, step: Step, k: Matrix, v: Runs, sums: KeySums, *, masked: bool) -> KeySums:
        scratch, policy, (dk, dv) = self.scratch, self.plan.policy, sums
        q, d_out = self.wait_for_queries(step, masked=masked)
        count, products = policy.queries // policy.warpgroups, Products(self.engine)
        first = self.warpgroup * count
        strip = Strip(step, first, k, v, q.rows(first, count), d_out.rows(first, count), masked)
        weights, d_products = self.exchange(first, self.differentiate(strip, products))
        self.release_bias(step)

        def start(left: Matrix, right: Matrix, array: Ref, onto: Array) -> Callable[[], Array]:
            runs = self.own_columns(right, array)
            pairs = zip(runs, cut_as(runs, onto), strict=True)
            started = [products.start(left.T, run, piece) for run, piece in pairs]
            return lambda: jnp.concatenate([*map(products.finish, started)], 1)

        finish_dv = start(weights, d_out, self.inputs.v, dv)
        self.loader.refill_cotangents(step.later(policy.cotangent_stages))
        pieces = [
            run.columns(column, min(run.shape[1], 64))
            for run in self.own_columns(k, self.inputs.k)
            for column in range(0, run.shape[1], 64)
        ]
        starts = [functools.partial(self.start_dq, products, d_products, x) for x in pieces]
        dq = self.engine.start_each(starts, step.use)
        finish_dk = start(d_products, q, self.inputs.k, dk)
        self.loader.refill_queries(step.later(policy.stages))
        dv = finish_dv()
        scratch.cotangents.release(step.use)
        for piece, product in zip(pieces, dq, strict=True):
            self.add_to_dq(step, products.finish(product), self.replica, 0, piece.column)
        dk = finish_dk()
        scratch.queries.release(step.use)
        return dk, dv

    def exchange(self, first: Index, tiles: Sequence[Array]) -> list[Matrix]:
        """Joins the warpgroups' tiles in shared memory, with a row for each of the queries."""
        policy, scratch = self.plan.policy, self.scratch
        ref = scratch.values if scratch.exchange is None else scratch.exchange
        assert ref is not None
        buffer = Matrix.of(ref).columns(0, policy.keys)
        joined = [buffer.rows(n * policy.queries, policy.queries) for n in range(len(tiles))]
        self.meet()
        for matrix, tile in zip(joined, tiles, strict=True):
            self.engine.write(matrix.rows(first, tile.shape[1]).T, tile)
        self.engine.share()
        return joined
