"""What the backward kernel works on."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tilemax.kernels.attention.gpu.bias import Bias
from tilemax.kernels.attention.gpu.scheduler import TileScheduler, Visits
from tilemax.kernels.attention.plan.problem import Callback, Rules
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
    # (copies, *B, H, T, 1): the logits' cotangents, not scaled, in a pass that is to be corrected.
    rows: Ref | None


class BackwardScratch(NamedTuple):
    keys: RingBuffer
    values: Ref | None  # These travel with the keys, unless tensor memory holds them.
    queries: RingBuffer
    cotangents: RingBuffer
    statistics: Ref  # These travel with the queries.
    centred_keys: Ref | None
    exchange: Ref | None
    staging: Ref | None
    bias: RingBuffer | None


class BackwardItem(NamedTuple):
    """A tile of keys, against one of `splits` runs of its visits, for one pass over the columns."""

    batch: Array
    kv_head: Array
    row: Array
    number: Array  # How many the block has had before this one.
    split: Index = 0
    splits: int = 1
    column_pass: Index = 0


class QueryStep(NamedTuple):
    """A tile of one head's queries against an item."""

    item: BackwardItem
    head: Array
    visits: Visits
    number: Index  # Among the visits.
    use: Array  # Of the rings of queries and cotangents.

    @property
    def column(self) -> Index:
        return self.visits.column(self.number)

    def later(self, steps: Index) -> "QueryStep":
        return self._replace(number=self.number + steps, use=self.use + steps)


@dataclasses.dataclass(frozen=True)
class BackwardPlan:
    rules: Rules
    policy: BackwardPolicy
    sizes: tuple[int, ...]  # (*B, H, T, S)
    wanted: tuple[int, ...]  # Of the score's operands.
    # What the products' cotangents are short of when they are rounded to 16 bits.
    scale: float
    splits: int
    items: int
    blocks: int
    deterministic: bool

    @property
    def operand_scale(self) -> float:
        """What the cotangents of the score's operands are short of."""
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
    """Folds `body` over the first step of each head in the group, counting uses of the rings."""
    group = inputs.q.shape[2] // inputs.k.shape[2]

    def for_head(member: Index, state: tuple[Array, Carry]) -> tuple[Array, Carry]:
        uses, carry = state
        head = item.kv_head * group + member
        visits = inputs.scheduler.visits(item.batch, head, item.row)
        visits = visits.share(item.split, item.splits) if item.splits > 1 else visits
        return uses + visits.total, body(QueryStep(item, head, visits, 0, uses), carry)

    start = uses, carry
    return for_head(0, start) if group == 1 else lax.fori_loop(0, group, for_head, start)
