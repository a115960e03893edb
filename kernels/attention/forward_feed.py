"""What the forward kernel works on, how its items are dealt out, and how their tiles reach shared memory."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.experimental import pallas as pl

from tilemax.kernels.attention import frames
from tilemax.kernels.attention.policy import ForwardPolicy, padded
from tilemax.kernels.attention.problem import Callback, Rules
from tilemax.kernels.attention.work import Visits, Work
from tilemax.kernels.runtime import panels, pipelines
from tilemax.kernels.runtime.engines import Engine
from tilemax.kernels.runtime.indices import divide
from tilemax.kernels.runtime.pipelines import Ring, Tickets


class Inputs(NamedTuple):
    q: Any  # (batch, queries * pack, heads / pack, D)
    k: Any  # (batch, keys, kv heads, D), or with pages for a batch
    v: Any
    page_table: Any
    sinks: Any
    keys_in_use: Any
    score: Callback | None
    mask: Callback | None
    dropout: Callback | None
    work: Work


class Outputs(NamedTuple):
    """With several splits, each has its own batch entries, and `out` is float32 and not yet divided by the total."""

    out: Any
    maximum: Any
    total: Any


class Scratch(NamedTuple):
    queries: Ring
    keys: Ring
    values: Ring
    staging: Any
    tickets: Tickets | None


@dataclasses.dataclass(frozen=True)
class Plan:
    rules: Rules
    policy: ForwardPolicy
    sizes: tuple[int, ...]  # (*B, H, T, S)
    pack: int
    splits: int
    items: int
    blocks: int
    page_size: int  # 0 without pages.

    @property
    def keys_per_copy(self) -> int:
        return math.gcd(self.policy.keys, self.page_size)

    def scratch(self, inputs: Inputs, out_dtype: Any) -> Scratch:
        policy, engine = self.policy, self.policy.engine

        def ring(slots: int, rows: int, array: Any, copies: int) -> Ring:
            return engine.ring(panels.buffer(slots, rows, padded(array.shape[-1]), array.dtype), copies)

        staged_columns = policy.staged_columns(inputs.v.shape[-1], out_dtype)
        uneven = self.rules.mask is not None and self.blocks < self.items
        return Scratch(
            queries=ring(policy.query_stages, policy.queries, inputs.q, 1),
            keys=ring(policy.stages, policy.keys, inputs.k, policy.keys // self.keys_per_copy),
            values=ring(policy.stages, policy.keys, inputs.v, policy.keys // self.keys_per_copy),
            staging=engine.staging(policy.rows, staged_columns, out_dtype),
            tickets=Tickets.of(policy.warpgroups + 1) if uneven else None,
        )


class Item(NamedTuple):
    batch: Any
    head: Any
    kv_head: Any
    first_row: Any
    split: Any
    visits: Visits
    # How many items, and how many tiles of keys, the block has had before this one.
    number: Any
    tiles_before: Any


@dataclasses.dataclass(frozen=True)
class Feed:
    plan: Plan
    inputs: Inputs
    outputs: Outputs
    counter: Any
    scratch: Scratch

    @property
    def engine(self) -> Engine:
        return self.plan.policy.engine

    def for_each_item(self, handle: Any, *, draws: bool) -> None:
        plan, work, tickets = self.plan, self.inputs.work, self.scratch.tickets
        batches, _, heads, _ = self.inputs.q.shape

        def body(item: jax.Array, number: jax.Array, tiles: jax.Array) -> jax.Array:
            batch, head, rank = work.place(item, batches, heads, work.rows * plan.splits)
            rank, split = divide(rank, plan.splits)
            row = work.row(batch, rank)
            visits = work.visits(batch, head, row)
            visits = visits.share(split, plan.splits) if plan.splits > 1 else visits
            kv_head = divide(head, heads // self.inputs.k.shape[2])[0]
            handle(Item(batch, head, kv_head, row * plan.policy.queries, split, visits, number, tiles))
            return tiles + visits.total

        def ticket(number: jax.Array) -> jax.Array:
            assert tickets is not None
            if draws:
                tickets.draw(number, self.counter)
            return tickets.read(number)

        pipelines.for_each_item(plan.items, plan.blocks, body, ticket if tickets else None)

    def load(self, item: Item) -> None:
        """In the order in which `overlap` needs them and frees their slots."""

        def for_step(step: jax.Array, _: None) -> None:
            self.load_tile(item, step + 1, self.inputs.k, self.scratch.keys)
            self.load_tile(item, step, self.inputs.v, self.scratch.values)

        self.load_tile(item, 0, self.inputs.k, self.scratch.keys)
        self.load_queries(item)
        lax.fori_loop(0, item.visits.total, for_step, None)

    def load_queries(self, item: Item) -> None:
        ring, corner = self.scratch.queries, (item.batch, item.first_row, item.head, 0)
        self.engine.copy_in(self.inputs.q, corner, ring.claim(item.number), ring.filled, ring.slot(item.number))

    def load_tile(self, item: Item, step: Any, array: Any, ring: Ring) -> None:
        """The keys or values of a step, if there is such a step."""

        @pl.when(step < item.visits.total)
        def _() -> None:
            first_key, table = item.visits.column(step) * self.plan.policy.keys, self.inputs.page_table
            tile, rows = ring.claim(item.tiles_before + step), self.plan.keys_per_copy
            for offset in range(0, tile.shape[0], rows):
                source, row = item.batch, first_key + offset
                if self.plan.page_size:
                    page, row = divide(row, self.plan.page_size)
                    source = frames.element(table, item.batch, page)
                corner = source, row, item.kv_head, 0
                self.engine.copy_in(array, corner, tile.rows(offset, rows), ring.filled, tile.slot)
