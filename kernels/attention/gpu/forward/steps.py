"""The forward kernel's inner loop, in the two orders that suit asynchronous and plain products."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from tilemax.kernels.attention.gpu.forward.kernel import Kernel, Sums
from tilemax.kernels.attention.gpu.forward.plan import Item
from tilemax.kernels.mosaic import barriers, registers
from tilemax.kernels.tile.online import OnlineSoftmax

Array = jax.Array
_State = tuple[OnlineSoftmax, Array, Array]  # With the last weights and the weighted sum.


class Overlapped(Kernel):
    """Each tile's softmax runs while the last tile's weights are multiplied by its values."""

    def over_keys(self, item: Item, sums: Sums) -> Sums:
        if not (self.inputs.scheduler.has_empty_rows or self.plan.splits > 1):
            return self.over_some(item, sums)
        some, none = (functools.partial(x, item) for x in (self.over_some, self.over_none))
        return lax.cond(item.visits.total > 0, some, none, sums)

    def over_none(self, item: Item, sums: Sums) -> Sums:
        self.wait_for_queries(item)
        self.scratch.queries.release(item.number)
        return sums

    def over_some(self, item: Item, sums: Sums) -> Sums:
        engine, ping_pong, (queries, keys, values, *_) = self.engine, self.ping_pong, self.scratch
        q, steps = self.wait_for_queries(item), jnp.asarray(item.visits.total)
        narrow = functools.partial(registers.narrow, dtype=q.ref.dtype)

        def step(n: Array, state: _State) -> _State:
            (online, weights, weighted), use = state, item.tiles_before + n
            k, v = keys.wait(use), self.wait_for_values(item, n - 1)
            with ping_pong.turn():
                products = engine.matmul(q, k.T, steady=True)
                weighted = engine.matmul(weights, v, weighted)
            products = engine.finish(products, later=1)
            keys.release(use)
            online, weights, correction = self.weigh(item, n, products, online)
            barriers.scheduling_fence(online.total)
            weighted = engine.finish(weighted)
            values.release(use - 1)
            return online, narrow(weights), weighted * registers.expand(correction, weighted, 0)

        products = engine.finish(engine.matmul(q, keys.wait(item.tiles_before).T))
        keys.release(item.tiles_before)
        online, weights, _ = self.weigh(item, 0, products, sums.online)
        first = online, narrow(weights), sums.weighted
        online, weights, weighted = lax.fori_loop(1, steps, step, first)
        queries.release(item.number)
        v = self.wait_for_values(item, steps - 1)
        weighted = engine.finish(engine.matmul(weights, v, weighted))
        values.release(item.tiles_before + steps - 1)
        return Sums(online, weighted)


class InOrder(Kernel):
    """The warpgroups load for themselves, and refill each slot as soon as it is free."""

    def over_keys(self, item: Item, sums: Sums) -> Sums:
        engine, loader, policy = self.engine, self.loader, self.plan.policy
        count = policy.keys // policy.parts

        def step(n: Array, sums: Sums) -> Sums:
            (online, weighted), k = sums, self.scratch.keys.wait(item.tiles_before + n)
            for first in range(0, policy.keys, count):
                products = engine.matmul(q, k.rows(first, count).T)
                if first + count == policy.keys:
                    loader.keys(item, n + policy.stages)
                online, weights, correction = self.weigh(item, n, products, online, first)
                if first == 0:
                    v = self.wait_for_values(item, n)
                weighted *= registers.expand(correction, weighted, 0)
                weights = registers.narrow(weights, q.ref.dtype)
                weighted = engine.matmul(weights, v.rows(first, count), weighted)
            loader.values(item, n + policy.stages)
            return Sums(online, weighted)

        loader.queries(item)
        for n in range(policy.stages):
            loader.keys(item, n)
            loader.values(item, n)
        q = self.wait_for_queries(item)
        return lax.fori_loop(0, jnp.asarray(item.visits.total), step, sums)
