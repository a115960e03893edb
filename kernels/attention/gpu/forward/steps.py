"""The forward kernel's inner loop, in its two orders."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tilemax.kernels.attention.gpu.coordinates import is_long
from tilemax.kernels.attention.gpu.forward.kernel import Kernel, Sums
from tilemax.kernels.attention.gpu.forward.plan import Item
from tilemax.kernels.mosaic import barriers, registers
from tilemax.kernels.mosaic.indices import Index
from tilemax.kernels.tile.online import OnlineSoftmax

Array = jax.Array


class _State(NamedTuple):
    step: Array  # The next.
    online: OnlineSoftmax
    weights: Array  # The last step's, which are yet to be multiplied.
    weighted: Array
    correction: Array  # What `weighted` is short of.

    def corrected(self) -> "_State":
        weighted = _rescaled(self.weighted, self.correction)
        ones = registers.expand(jnp.float32(1), self.correction)
        return self._replace(weighted=weighted, correction=ones)


def _rescaled(weighted: Array, correction: Array) -> Array:
    return weighted * registers.expand(correction, weighted, 0)


class Overlapped(Kernel):
    """Each tile's softmax runs while the last tile's weights are multiplied by its values."""

    @property
    def keeps_descriptors(self) -> bool:
        """Those of the queries, if nothing else needs the uniform registers that they take."""
        inputs = self.inputs
        is_crowded = self.plan.policy.in_terms or inputs.dropout or is_long(inputs.mask)
        return not (is_crowded or (self.depth > 128 and inputs.scheduler.is_planned))

    @property
    def lags(self) -> bool:
        """That pays for summing rounded weights."""
        return self.plan.rules.is_differentiated

    def over_keys(self, item: Item, sums: Sums) -> Sums:
        if not (self.inputs.scheduler.has_empty_rows or self.plan.streams):
            return self.over_some(item, sums)
        some, none = (functools.partial(x, item) for x in (self.over_some, self.over_none))
        return lax.cond(item.visits.total > 0, some, none, sums)

    def over_none(self, item: Item, sums: Sums) -> Sums:
        if not self.plan.gathers:
            self.wait_for_queries(item)
            self.release_queries(item)
        return sums

    def over_some(self, item: Item, sums: Sums) -> Sums:
        engine, keys, values = self.engine, self.keys, self.values
        q, steps = self.wait_for_queries(item), jnp.asarray(item.visits.total)
        narrow = functools.partial(registers.narrow, dtype=q.ref.dtype)

        def step(state: _State) -> _State:
            (n, online, weights, weighted, _), use = state, item.tiles_before + state.step
            k, v = self.wait_for_keys(item, n), self.wait_for_values(item, n - 1)
            with self.ping_pong.turn():
                products = engine.matmul(q, k.T, steady=self.keeps_descriptors)
                weighted = engine.matmul(weights, v, weighted)
            products = engine.finish(products, later=1)
            keys.release(use)
            online, weights, correction = self.weigh(item, n, products, online)
            barriers.scheduling_fence(online.total)
            weighted = engine.finish(weighted)
            values.release(use - 1)
            return _State(n + 1, online, narrow(weights), weighted, correction)

        products = engine.finish(engine.matmul(q, self.wait_for_keys(item, 0).T))
        keys.release(item.tiles_before)
        online, weights, _ = self.weigh(item, 0, products, sums.online)
        ones = registers.expand(jnp.float32(1), online.total)
        first = _State(jnp.int32(1), online, narrow(weights), sums.weighted, ones)
        _, online, weights, weighted, _ = self.repeat(step, first, steps)
        self.release_queries(item)
        v = self.wait_for_values(item, steps - 1)
        weighted = engine.finish(engine.matmul(weights, v, weighted))
        values.release(item.tiles_before + steps - 1)
        return Sums(online, weighted)

    def repeat(self, step: Callable[[_State], _State], state: _State, steps: Array) -> _State:
        """With a shift that lags, a warp leaves the inner loop only when it has sums to correct."""

        def needs_no_correction(state: _State) -> Array:
            return (state.step < steps) & registers.all_in_warp(state.correction == 1)

        def run(state: _State) -> _State:
            state = lax.while_loop(needs_no_correction, step, state) if self.lags else step(state)
            return state.corrected()

        return lax.while_loop(lambda state: state.step < steps, run, state)


class InOrder(Kernel):
    """Each product is waited for, and each slot is refilled as soon as it is free."""

    def over_keys(self, item: Item, sums: Sums) -> Sums:
        engine, loader, policy, scratch = self.engine, self.loader, self.plan.policy, self.scratch
        count = policy.keys // policy.parts

        def free_keys(n: Index) -> None:
            self.keys.release(item.tiles_before + n)
            engine.refill(lambda: loader.keys(item, n + policy.stages))

        def step(n: Array, sums: Sums) -> Sums:
            (online, weighted), k = sums, self.wait_for_keys(item, n)
            for first in range(0, policy.keys, count):
                products = engine.finish(engine.matmul(q, k.rows(first, count).T))
                if scratch.values and first + count == policy.keys:
                    free_keys(n)
                online, weights, correction = self.weigh(item, n, products, online, first)
                if first == 0:
                    v = self.wait_for_values(item, n)
                weighted = _rescaled(weighted, correction)
                weights = registers.narrow(weights, q.ref.dtype)
                weighted = engine.finish(engine.matmul(weights, v.rows(first, count), weighted))
            if scratch.values:
                self.values.release(item.tiles_before + n)
                engine.refill(lambda: loader.values(item, n + policy.stages))
            else:
                free_keys(n)
            return Sums(online, weighted)

        def fill() -> None:
            loader.queries(item)
            loader.prefetch(item)
            for n in range(policy.stages):
                loader.keys(item, n)
                loader.values(item, n)

        engine.refill(fill)
        q = self.wait_for_queries(item)
        sums = lax.fori_loop(0, jnp.asarray(item.visits.total), step, sums)
        self.release_queries(item)
        return sums
