"""The backward kernel's inputs, accumulators and scratch, and the static plan that shapes them."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tilemax.kernels.attention.gpu.bias import Bias
from tilemax.kernels.attention.gpu.scheduler import TileScheduler, Visits
from tilemax.kernels.attention.plan.problem import Callback
from tilemax.kernels.attention.plan.rules import Rules
from tilemax.kernels.attention.plan.tiles import BackwardPolicy
from tilemax.kernels.mosaic import memory, panels, terms
from tilemax.kernels.mosaic.indices import Index
from tilemax.kernels.mosaic.memory import Ref
from tilemax.kernels.mosaic.pipelines import RingBuffer

Array = jax.Array


class BackwardInputs(NamedTuple):
    q: Ref
    k: Ref
    v: Ref
    d_out: Ref
    statistics: Ref  # (batch, heads, query tiles, 3, queries)
    excess: Ref | None  # (*B, H, T, 1), in a pass that corrects another.
    key_centre: Ref | None  # (batch, kv heads, D)
    queries_in_use: Ref | None
    keys_in_use: Ref | None
    bias: Bias | None
    score: Callback | None
    mask: Callback | None
    dropout: Callback | None
    scheduler: TileScheduler


class GradientSums(NamedTuple):
    """The float32 arrays that the kernel adds to atomically, before the plan's scales are applied.

    In deterministic mode, whatever adds concurrently has its own copy, and XLA sums the copies.
    """

    dq: Ref  # (copies * batch, T, H, D)
    operands: list[Ref]  # (copies, *an operand's axes), or for the dense bias as `Bias.matrices`.
    # (copies, *B, H, T, 1): each row's sum of dS, not scaled, for a pass that will correct this
    # one.
    rows: Ref | None


class BackwardScratch(NamedTuple):
    keys: RingBuffer
    # The values use the keys' barriers. This is None if tensor memory holds them.
    values: Ref | None
    queries: RingBuffer
    cotangents: RingBuffer
    statistics: Ref  # The statistics use the queries' barriers.
    centred_keys: Ref | None
    exchange: Ref | None
    staging: Ref | None
    bias: RingBuffer | None


class BackwardItem(NamedTuple):
    """One piece of a block's work: a tile of keys, against one of `splits` shares of its visits.

    For wide heads, an item covers only one pass over the columns.
    """

    batch: Array
    kv_head: Array
    row: Array
    number: Array  # How many items the block has had before this one.
    split: Index = 0
    splits: int = 1
    column_pass: Index = 0


class QueryStep(NamedTuple):
    """One step of the inner loop: a tile of one head's queries against an item's keys."""

    item: BackwardItem
    head: Array
    visits: Visits
    number: Index  # Its index among the visits.
    use: Array  # How many tiles have passed through the ring buffers of q and dO before it.

    @property
    def column(self) -> Index:
        return self.visits.column(self.number)

    def later(self, steps: Index) -> "QueryStep":
        return self._replace(number=self.number + steps, use=self.use + steps)


@dataclasses.dataclass(frozen=True)
class BackwardPlan:
    """Everything about a launch of the backward kernel that is known when it is traced."""

    rules: Rules
    policy: BackwardPolicy
    sizes: tuple[int, ...]  # (*B, H, T, S)
    wanted: tuple[int, ...]  # The indices of the score's operands that need gradients.
    # This factor is left out of dS when it is rounded to 16 bits, and applied to dQ and dK later.
    scale: float
    splits: int
    items: int
    blocks: int
    deterministic: bool

    @property
    def operand_scale(self) -> float:
        """The factor that has yet to be applied to the gradients of the score's operands."""
        return self.rules.factor if self.rules.is_additive else self.scale

    def scratch(self, inputs: BackwardInputs) -> BackwardScratch:
        policy = self.policy
        copies = self.policy.engine.copies
        per_tile = len(terms.of(inputs.q))

        def buffer(slots: int, rows: int, array: Ref) -> Ref:
            return panels.buffer_like(array, slots, rows, policy.width(array.shape[-1]))

        exchange = panels.buffer_like(inputs.q, *policy.exchange_shape)
        bias = inputs.bias
        tile = policy.queries, policy.keys
        cotangents = buffer(policy.cotangent_stages, policy.queries, inputs.d_out)
        return BackwardScratch(
            keys=copies.ring(buffer(1, policy.keys, inputs.k), 2 * per_tile),
            values=buffer(1, policy.keys, inputs.v),
            queries=copies.ring(buffer(policy.stages, policy.queries, inputs.q), per_tile + 1),
            cotangents=copies.ring(cotangents, per_tile),
            statistics=memory.shared((policy.stages, 3, policy.queries), jnp.float32),
            centred_keys=None if inputs.key_centre is None else buffer(1, policy.keys, inputs.k),
            exchange=None if policy.exchanges_in_values else exchange,
            staging=copies.staging(min(policy.queries, 64), 64, jnp.float32),
            bias=bias.ring(copies, policy.bias_stages, tile) if bias else None,
        )


def for_each_head[Carry](
    inputs: BackwardInputs,
    item: BackwardItem,
    body: Callable[[QueryStep, Carry], Carry],
    uses: Array,
    carry: Carry,
) -> tuple[Array, Carry]:
    """Calls `body(first step, carry)` for each query head of the item's group.

    `uses` counts the tiles that have passed through the ring buffers. Returns it and the carry.
    """
    group = inputs.q.shape[2] // inputs.k.shape[2]

    def for_head(member: Index, state: tuple[Array, Carry]) -> tuple[Array, Carry]:
        uses, carry = state
        head = item.kv_head * group + member
        visits = inputs.scheduler.visits(item.batch, head, item.row)
        visits = visits.share(item.split, item.splits) if item.splits > 1 else visits
        return uses + visits.total, body(QueryStep(item, head, visits, 0, uses), carry)

    start = uses, carry
    return for_head(0, start) if group == 1 else lax.fori_loop(0, group, for_head, start)
