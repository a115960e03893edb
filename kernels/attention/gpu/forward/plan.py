"""What the forward kernel works on."""

import dataclasses
import math
from typing import NamedTuple

import jax
from jax.typing import DTypeLike

from tilemax.kernels.attention.gpu.scheduler import TileScheduler, Visits
from tilemax.kernels.attention.plan.policy import ForwardPolicy
from tilemax.kernels.attention.plan.problem import Callback, Rules
from tilemax.kernels.mosaic import panels
from tilemax.kernels.mosaic.memory import Ref
from tilemax.kernels.mosaic.pipelines import Ring, Tickets
from tilemax.kernels.mosaic.sizes import padded


class Inputs(NamedTuple):
    q: Ref  # (batch, queries * pack, heads / pack, D)
    k: Ref  # (batch, keys, kv heads, D), or with pages for a batch
    v: Ref
    page_table: Ref | None
    sinks: Ref | None
    keys_in_use: Ref | None
    score: Callback | None
    mask: Callback | None
    dropout: Callback | None
    scheduler: TileScheduler


class Outputs(NamedTuple):
    """Each split has its own batch entries. With several, `out` is float32 and not normalized."""

    out: Ref
    maximum: Ref
    total: Ref


class Scratch(NamedTuple):
    queries: Ring
    keys: Ring
    values: Ring
    staging: Ref | None
    tickets: Tickets | None


class Item(NamedTuple):
    """A row of tiles, or one split of it."""

    batch: jax.Array
    head: jax.Array
    kv_head: jax.Array
    first_row: jax.Array
    split: jax.Array
    visits: Visits
    # How many items, and how many tiles of keys, the block has had before this one.
    number: jax.Array
    tiles_before: jax.Array


@dataclasses.dataclass(frozen=True)
class Plan:
    rules: Rules
    policy: ForwardPolicy
    sizes: tuple[int, ...]  # (*B, H, T, S)
    pack: int  # Query heads to a tile.
    splits: int  # Items to a row of tiles.
    items: int
    blocks: int
    page_size: int  # 0 without pages.

    @property
    def keys_per_copy(self) -> int:
        return math.gcd(self.policy.keys, self.page_size)

    def scratch(self, inputs: Inputs, out_dtype: DTypeLike) -> Scratch:
        policy, engine = self.policy, self.policy.engine

        def ring(slots: int, rows: int, array: Ref, copies: int) -> Ring:
            buffer = panels.buffer(slots, rows, padded(array.shape[-1]), array.dtype)
            return engine.ring(buffer, copies)

        staged_columns = policy.staged_columns(inputs.v.shape[-1], out_dtype)
        uneven = self.rules.mask is not None and self.blocks < self.items
        return Scratch(
            queries=ring(policy.query_stages, policy.queries, inputs.q, 1),
            keys=ring(policy.stages, policy.keys, inputs.k, policy.keys // self.keys_per_copy),
            values=ring(policy.stages, policy.keys, inputs.v, policy.keys // self.keys_per_copy),
            staging=engine.staging(policy.rows, staged_columns, out_dtype),
            tickets=Tickets.of(engine.block_warpgroups) if uneven else None,
        )
