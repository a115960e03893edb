"""One step of the backward kernel, for each of the two ways in which its warpgroups divide dK and dV."""

from collections.abc import Iterable
from typing import Any

import jax

from tilemax.kernels.attention.backward import Kernel, Runs, Strip
from tilemax.kernels.attention.backward_feed import Step
from tilemax.kernels.runtime import panels, registers
from tilemax.kernels.runtime.engines import Products
from tilemax.kernels.runtime.indices import divide
from tilemax.kernels.runtime.panels import Matrix

Array = jax.Array


class OwnKeys(Kernel):
    """Each warpgroup has 64 keys to itself, so the weights and their cotangents feed dV and dK from registers."""

    @property
    def first_key(self) -> Any:
        return self.warpgroup * 64

    @property
    def shares_d_products(self) -> bool:
        return self.plan.policy.shares_d_products(self.inputs.q.shape[-1])

    def step(self, step: Step, k: Matrix, v: Runs, dk: Array, dv: Array, *, masked: bool) -> tuple[Array, Array]:
        engine, scratch, policy = self.engine, self.scratch, self.plan.policy
        q, d_out = self.wait_for_queries(step, masked=masked)
        # Two slots are enough: to come back to one, a warpgroup passes the next step's barrier.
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
        self.without_loader(self.load_cotangents, step.later(policy.cotangent_stages))
        (factors, place), *more_pieces = self.pieces_of_dq(shared, k)
        dq = self.start_dq(products, *factors)
        dk = products.start(d_products, strip.q, dk)
        dv = products.finish(dv)
        scratch.cotangents.release(step.use)
        self.add_to_dq(step, products.finish(dq), *place)
        dk = products.finish(dk)
        scratch.queries.release(step.use)
        self.without_loader(self.load_queries, step.later(policy.stages))
        for factors, place in more_pieces:
            self.add_to_dq(step, products.finish(self.start_dq(products, *factors)), *place)
        return dk, dv

    def differentiate_and_start_dv(self, strip: Strip, products: Products, dv: Array) -> tuple[Array, Array]:
        rules = self.plan.rules
        if self.plan.policy.queries_at_once < 64 or rules.score or rules.dropout or rules.corrected:
            weights, d_products = self.differentiate(strip, products)
            return d_products, products.start(weights, strip.d_out, dv)
        # There are registers for starting on dV at once, which keeps the tensor cores busy.
        tile, qk, d_weights = self.start_logits(strip, 0, products)
        weights = tile.weights(products.finish(qk))
        dv = products.start(self.narrow(weights), strip.d_out, dv)
        return self.narrow(tile.d_scores(weights, products.finish(d_weights))), dv

    def pieces_of_dq(self, d_products: Matrix, k: Matrix) -> list[tuple[tuple[Matrix, Matrix], tuple[Any, Any, Any]]]:
        """For each 64 x 64 piece that this warpgroup adds to dQ: its factors, and its copy, row and column."""
        policy, copy = self.plan.policy, self.replica
        if self.shares_d_products:
            k, first, stride = Matrix.of(k.ref, k.slot), self.warpgroup, policy.warpgroups
        else:
            d_products, first, stride = d_products.rows(self.first_key, 64), 0, 1
            if self.plan.deterministic:
                copy = copy * policy.warpgroups + self.warpgroup
        pieces = []
        for piece in range(0, policy.queries // 64 * (k.shape[1] // 64), stride):
            row, column = (64 * i for i in divide(first + piece, k.shape[1] // 64))
            pieces.append(((d_products.columns(row, 64).T, k.columns(column, 64)), (copy, row, column)))
        return pieces


class OwnColumns(Kernel):
    """The warpgroups share 64 keys. Each takes half the queries for the logits, and half the columns after that."""

    @property
    def first_key(self) -> Any:
        return 0

    def own_columns(self, matrix: Matrix) -> Matrix:
        width = matrix.shape[1] // self.plan.policy.warpgroups
        return matrix.columns(self.warpgroup * width, width)

    def hold(self, v: Matrix) -> Runs:
        if not self.plan.policy.exchanges_in_values:
            return [v]
        return [panels.read(v.columns(0, 64)), *[v.columns(64, v.shape[1] - 64)] * (v.shape[1] > 64)]

    def step(self, step: Step, k: Matrix, v: Runs, dk: Array, dv: Array, *, masked: bool) -> tuple[Array, Array]:
        scratch, policy, products = self.scratch, self.plan.policy, Products(self.engine)
        q, d_out = self.wait_for_queries(step, masked=masked)
        count = policy.queries // policy.warpgroups
        first = self.warpgroup * count
        strip = Strip(step, first, k, v, q.rows(first, count), d_out.rows(first, count), masked)
        weights, d_products = self.exchange(first, self.differentiate(strip, products))
        dv = products.start(weights.T, self.own_columns(d_out), dv)
        self.without_loader(self.load_cotangents, step.later(policy.cotangent_stages))
        own = self.own_columns(k)
        pieces = [own.columns(column, 64) for column in range(0, own.shape[1], 64)]
        # On wgmma dQ goes ahead of dK, which then hides its stores. On mma it comes last, and hides the loads.
        dq: Iterable[Array] = (self.start_dq(products, d_products, piece) for piece in pieces)
        dq = list(dq) if policy.wgmma else dq
        dk = products.start(d_products.T, self.own_columns(q), dk)
        self.without_loader(self.load_queries, step.later(policy.stages))
        dv = products.finish(dv)
        scratch.cotangents.release(step.use)
        for piece, product in zip(pieces, dq, strict=True):
            self.add_to_dq(step, products.finish(product), self.replica, 0, piece.column)
            if not policy.wgmma and piece is not pieces[-1]:
                registers.settle(step.use)  # There are registers for one piece at a time.
        dk = products.finish(dk)
        scratch.queries.release(step.use)
        return dk, dv

    def exchange(self, first: Array, tiles: tuple[Array, ...]) -> list[Matrix]:
        """Joins the warpgroups' tiles in shared memory, with a row for each of the step's queries."""
        policy, scratch = self.plan.policy, self.scratch
        buffer = Matrix.of(scratch.values if policy.exchanges_in_values else scratch.exchange).columns(0, policy.keys)
        joined = [buffer.rows(n * policy.queries, policy.queries) for n in range(len(tiles))]
        self.meet()  # Whatever was there has been read.
        for matrix, tile in zip(joined, tiles, strict=True):
            self.engine.write(matrix.rows(first, tile.shape[1]).T, tile)
        self.engine.share()
        return joined
