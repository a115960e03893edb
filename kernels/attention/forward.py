"""The forward kernel. A block stays on its multiprocessor, and takes one row of tiles after another.

For decoding, the query heads of a group share a tile's rows, and several items split one row's keys between them.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from tilemax.kernels.attention import frames
from tilemax.kernels.attention.forward_feed import Feed, Item
from tilemax.kernels.attention.frames import Frame
from tilemax.kernels.attention.problem import output_gain
from tilemax.kernels.runtime import memory, registers
from tilemax.kernels.runtime.engines import Hopper
from tilemax.kernels.runtime.panels import Matrix
from tilemax.kernels.runtime.pipelines import Turns
from tilemax.kernels.tile.online import FusedOnlineSoftmax, OnlineSoftmax


@dataclasses.dataclass(frozen=True)
class Kernel(Feed):
    warpgroup: Any = None

    @property
    def turns(self) -> Turns | None:
        return Turns(self.plan.policy.warpgroups, self.warpgroup) if self.plan.policy.take_turns else None

    def run(self) -> None:
        if self.scratch.tickets:
            self.scratch.tickets.ring.open()
        self.engine.divide_roles(
            lambda warpgroup: dataclasses.replace(self, warpgroup=warpgroup).compute_all(),
            lambda: self.for_each_item(self.load, draws=True),
        )

    def compute_all(self) -> None:
        for ring in (self.scratch.queries, self.scratch.keys, self.scratch.values):
            ring.open()
        if self.turns:
            self.turns.open()
        self.for_each_item(self.compute, draws=False)
        if self.turns:
            self.turns.close()
        self.engine.drain()

    def compute(self, item: Item) -> None:
        policy, rules = self.plan.policy, self.plan.rules
        softmax = FusedOnlineSoftmax if rules.tame else OnlineSoftmax
        online = softmax.init(registers.zeros_along(0, policy.rows), scale=rules.factor)
        weighted = registers.zeros((policy.rows, self.scratch.values.buffer.shape[2]))

        def skip(item: Item, *state: Any) -> tuple[Any, ...]:
            self.own_queries(item)
            self.scratch.queries.release(item.number)
            return state

        if not self.engine.has_loader:
            state = self.in_order(item, online, weighted)
        elif self.inputs.work.has_empty_rows or self.plan.splits > 1:
            branches = (functools.partial(branch, item) for branch in (self.overlap, skip))
            state = lax.cond(item.visits.total > 0, *branches, online, weighted)
        else:
            state = self.overlap(item, online, weighted)
        self.write(item, *state)

    def own_queries(self, item: Item) -> Matrix:
        return self.scratch.queries.wait(item.number).rows(
            self.warpgroup * self.plan.policy.rows, self.plan.policy.rows
        )

    def in_order(self, item: Item, online: Any, weighted: jax.Array) -> tuple[Any, jax.Array]:
        """For an engine whose products are synchronous. Each slot is refilled as soon as it is free."""
        engine, policy, (_, keys, values, *_) = self.engine, self.plan.policy, self.scratch
        stages, count = policy.stages, policy.keys // policy.parts

        def step(n: jax.Array, state: tuple[Any, jax.Array]) -> tuple[Any, jax.Array]:
            (online, weighted), k = state, keys.wait(item.tiles_before + n)
            for first in range(0, policy.keys, count):
                products = engine.matmul(q, k.rows(first, count).T)
                if first + count == policy.keys:
                    self.load_tile(item, n + stages, self.inputs.k, keys)
                online, weights, correction = self.weigh(item, n, products, online, first)
                if first == 0:
                    v = self.clean_values(item, n)
                weighted *= registers.expand(correction, weighted, 0)
                weighted = engine.matmul(registers.narrow(weights, q.ref.dtype), v.rows(first, count), weighted)
            self.load_tile(item, n + stages, self.inputs.v, values)
            return online, weighted

        self.load_queries(item)
        for n in range(stages):
            self.load_tile(item, n, self.inputs.k, keys)
            self.load_tile(item, n, self.inputs.v, values)
        q = self.own_queries(item)
        return lax.fori_loop(0, jnp.asarray(item.visits.total), step, (online, weighted))

    def overlap(self, item: Item, online: Any, weighted: jax.Array) -> tuple[Any, jax.Array]:
        """The softmax of each tile runs while the tensor cores multiply the last tile's weights by its values."""
        engine, turns, (queries, keys, values, *_) = self.engine, self.turns, self.scratch
        assert isinstance(engine, Hopper)
        q, steps = self.own_queries(item), jnp.asarray(item.visits.total)
        narrow = functools.partial(registers.narrow, dtype=q.ref.dtype)

        def step(n: jax.Array, state: tuple[Any, jax.Array, jax.Array]) -> tuple[Any, jax.Array, jax.Array]:
            (online, weights, weighted), use = state, item.tiles_before + n
            k, v = keys.wait(use), self.clean_values(item, n - 1)
            if turns:
                turns.take()
            products, weighted = engine.matmul(q, k.T, steady=True), engine.matmul(weights, v, weighted)
            if turns:
                turns.hand_on()
            products = engine.finish(products, later=1)
            keys.release(use)
            online, weights, correction = self.weigh(item, n, products, online)
            registers.settle(online.total)
            weighted = engine.finish(weighted)
            values.release(use - 1)
            return online, narrow(weights), weighted * registers.expand(correction, weighted, 0)

        products = engine.finish(engine.matmul(q, keys.wait(item.tiles_before).T))
        keys.release(item.tiles_before)
        online, weights, _ = self.weigh(item, 0, products, online)
        online, weights, weighted = lax.fori_loop(1, steps, step, (online, narrow(weights), weighted))
        queries.release(item.number)
        weighted = engine.finish(engine.matmul(weights, self.clean_values(item, steps - 1), weighted))
        values.release(item.tiles_before + steps - 1)
        return online, weighted

    def frame(self, item: Item, first_key: Any) -> Frame:
        plan, policy = self.plan, self.plan.policy
        starts = item.first_row + self.warpgroup * policy.rows, first_key
        overhangs = self.inputs.q.shape[1] % policy.queries != 0, plan.sizes[-1] % policy.keys != 0
        shape = policy.rows, policy.keys // policy.parts
        return Frame(plan.sizes, item.batch, item.head * plan.pack, starts, shape, overhangs, pack=plan.pack)

    def weigh(
        self, item: Item, step: Any, products: jax.Array, online: Any, first: int = 0
    ) -> tuple[Any, jax.Array, jax.Array]:
        inputs = self.inputs

        def frame() -> Frame:
            return self.frame(item, item.visits.column(step) * self.plan.policy.keys + first)

        scores = products if inputs.score is None else frame().bind(inputs.score)(inputs.score.program, products)[0]
        if inputs.work.has_partial:
            hide = lambda scores: frame().hide(scores, inputs.mask, sides=[1])  # noqa: E731
            scores = lax.cond(step < item.visits.partial, hide, lambda scores: scores, scores)
        online, weights, correction = online.update(scores)
        if inputs.dropout is not None:
            weights = jnp.where(frame().test(inputs.dropout), weights, 0)
        return online, weights, correction

    def clean_values(self, item: Item, step: Any) -> Matrix:
        """Waits for a step's values, and zeroes those of padding."""
        policy, in_use = self.plan.policy, self.inputs.keys_in_use
        v = self.scratch.values.wait(item.tiles_before + step)

        def clear(piece: jax.Array, _: None) -> None:
            row = (piece * policy.warpgroups + self.warpgroup) * 64
            first_key = item.visits.column(step) * policy.keys + row
            pl.when(row < policy.keys)(lambda: frames.clear_unused(v.rows(row, 64), in_use, item.batch, first_key))

        def clear_together() -> None:
            lax.fori_loop(0, pl.cdiv(policy.keys, 64 * policy.warpgroups), clear, None)
            self.engine.share()

        if in_use is not None:
            assert policy.keys % 64 == 0
            pl.when(step < item.visits.partial)(clear_together)
        return v

    def write(self, item: Item, online: Any, weighted: jax.Array) -> None:
        plan, (out, maximum, total), frame = self.plan, self.outputs, self.frame(item, 0)
        gain = registers.expand(jnp.float32(1), online.total)
        online, gain = online.exact(self.inputs.q.dtype) if plan.rules.tame else (online, gain)
        if plan.splits == 1:
            gain *= output_gain(
                plan.rules, online, None if self.inputs.sinks is None else frame.load_vector(self.inputs.sinks)[0]
            )
        result = (weighted * registers.expand(gain, weighted, 0)).astype(out.dtype)
        batch, first_row = item.split * self.inputs.q.shape[0] + item.batch, frame.starts[0]
        staging = self.engine.own(self.scratch.staging, self.warpgroup)
        columns = plan.policy.staged_columns(out.shape[-1], out.dtype)
        for column in range(0, out.shape[-1], columns):
            corner, whole = (batch, first_row, item.head, column), not frame.overhangs[0] and out.shape[-1] % 64 == 0
            self.engine.store(result[:, column : column + columns], staging, out, corner, whole=whole)
        rows = registers.count_along(0, plan.policy.rows, first_row)
        for ref, values in ((maximum, online.maximum), (total, online.total)):
            memory.scatter(ref, memory.address(ref, (batch, item.head, rows)), values, where=rows < ref.shape[2])
