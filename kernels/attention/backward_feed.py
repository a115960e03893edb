"""What the backward kernel works on, how its items are dealt out, and how their tiles reach shared memory."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from tilemax.kernels.attention.policy import BackwardPolicy
from tilemax.kernels.attention.problem import Callback, Rules
from tilemax.kernels.attention.work import Visits, Work
from tilemax.kernels.runtime import memory, panels, pipelines
from tilemax.kernels.runtime.engines import Engine
from tilemax.kernels.runtime.panels import Matrix
from tilemax.kernels.runtime.pipelines import Ring

Array = jax.Array


class Inputs(NamedTuple):
    q: Any
    k: Any
    v: Any
    d_out: Any
    statistics: Any  # (batch, heads, query tiles, 3, queries)
    excess: Any  # (*B, H, T, 1), in a pass that corrects another.
    queries_in_use: Any
    keys_in_use: Any
    score: Callback | None
    mask: Callback | None
    dropout: Callback | None
    work: Work


class Sums(NamedTuple):
    """Still to be multiplied by `Plan.scale`. In deterministic mode, whatever adds concurrently has its own copy."""

    dq: Any  # (copies * batch, T, H, D)
    operands: list[Any]  # (copies, *an operand's axes)
    rows: Any  # (copies, *B, H, T, 1): the logits' cotangents, not scaled, in a pass that is to be corrected.


class Scratch(NamedTuple):
    keys: Ring
    values: Any  # These travel with the keys.
    queries: Ring
    cotangents: Ring
    statistics: Any  # These travel with the queries.
    exchange: Any
    staging: Any


@dataclasses.dataclass(frozen=True)
class Plan:
    rules: Rules
    policy: BackwardPolicy
    sizes: tuple[int, ...]  # (*B, H, T, S)
    wanted: tuple[int, ...]  # Of the score's operands.
    # What the products' cotangents are short of when they are rounded to 16 bits.
    scale: float
    items: int
    blocks: int
    deterministic: bool

    def scratch(self, inputs: Inputs) -> Scratch:
        policy, engine, dtype = self.policy, self.policy.engine, inputs.q.dtype

        def buffer(slots: int, rows: int, array: Any) -> Any:
            return panels.buffer(slots, rows, policy.width(array.shape[-1]), dtype)

        return Scratch(
            keys=engine.ring(buffer(1, policy.keys, inputs.k), copies=2),
            values=buffer(1, policy.keys, inputs.v),
            queries=engine.ring(buffer(policy.stages, policy.queries, inputs.q), copies=2),
            cotangents=engine.ring(buffer(policy.cotangent_stages, policy.queries, inputs.d_out)),
            statistics=plgpu.SMEM((policy.stages, 3, policy.queries), jnp.float32),
            exchange=None if policy.exchanges_in_values else panels.buffer(*policy.exchange_shape, dtype),
            staging=engine.staging(64, 64, jnp.float32),
        )


class Item(NamedTuple):
    batch: Any
    kv_head: Any
    row: Any
    number: Any  # How many the block has had before this one.


class Step(NamedTuple):
    item: Item
    head: Any
    visits: Visits
    number: Any  # Among the visits.
    use: Any  # Of the rings of queries and cotangents.

    @property
    def column(self) -> Any:
        return self.visits.column(self.number)

    def later(self, steps: Any) -> "Step":
        return self._replace(number=self.number + steps, use=self.use + steps)


@dataclasses.dataclass(frozen=True)
class Feed:
    plan: Plan
    inputs: Inputs
    outputs: tuple[Any, Any]
    sums: Sums
    scratch: Scratch

    @property
    def engine(self) -> Engine:
        return self.plan.policy.engine

    def for_each_item(self, handle: Callable[[Item, Array], Array]) -> None:
        work, (batches, _, kv_heads, _) = self.inputs.work, self.inputs.k.shape

        def body(item: Array, number: Array, uses: Array) -> Array:
            batch, kv_head, rank = work.place(item, batches, kv_heads, work.rows)
            return handle(Item(batch, kv_head, work.row(batch, rank), number), uses)

        pipelines.for_each_item(self.plan.items, self.plan.blocks, body)

    def for_each_head(self, item: Item, body: Callable[..., Any], uses: Array, carry: Any) -> tuple[Array, Any]:
        """Folds `body(the head's first step, carry)` over the group's heads, counting the uses of the rings."""
        group = self.inputs.q.shape[2] // self.inputs.k.shape[2]

        def for_head(member: Any, state: tuple[Array, Any]) -> tuple[Array, Any]:
            (uses, carry), head = state, item.kv_head * group + member
            visits = self.inputs.work.visits(item.batch, head, item.row)
            return uses + visits.total, body(Step(item, head, visits, 0, uses), carry)

        return for_head(0, (uses, carry)) if group == 1 else lax.fori_loop(0, group, for_head, (uses, carry))

    def load(self, item: Item, uses: Array) -> Array:
        def for_head(first: Step, _: None) -> None:
            def for_step(n: Array, _: None) -> None:
                self.load_queries(first.later(n))
                self.load_cotangents(first.later(n))

            lax.fori_loop(0, first.visits.total, for_step, None)

        self.load_keys(item)
        return self.for_each_head(item, for_head, uses, None)[0]

    def load_keys(self, item: Item) -> None:
        corner = item.batch, item.row * self.plan.policy.keys, item.kv_head, 0
        ring = self.scratch.keys
        self.engine.copy_in(self.inputs.k, corner, ring.claim(item.number), ring.filled, 0)
        self.engine.copy_in(self.inputs.v, corner, Matrix.of(self.scratch.values), ring.filled, 0)

    def load_queries(self, step: Step) -> None:
        inputs, ring = self.inputs, self.scratch.queries
        slot = self.load_rows(step, inputs.q, ring)
        source = memory.address(inputs.statistics, (step.item.batch, step.head, step.column))
        self.engine.copy_slot_in(inputs.statistics, source, self.scratch.statistics, ring.filled, slot)

    def load_cotangents(self, step: Step) -> None:
        self.load_rows(step, self.inputs.d_out, self.scratch.cotangents)

    def load_rows(self, step: Step, array: Any, ring: Ring) -> Array:
        corner, matrix = (step.item.batch, step.column * self.plan.policy.queries, step.head, 0), ring.claim(step.use)
        self.engine.copy_in(array, corner, matrix, ring.filled, matrix.slot)
        return matrix.slot

    def without_loader(self, load: Callable[[Step], None], step: Step) -> None:
        """Where the computing threads copy for themselves, they load a step as soon as its slot is free."""
        if not self.engine.has_loader:
            pl.when(step.number < step.visits.total)(lambda: load(step))
