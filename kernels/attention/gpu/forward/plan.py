"""What the forward kernel works on."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from tilemax.kernels.attention.gpu.bias import Bias
from tilemax.kernels.attention.gpu.forward.sources import KeySource
from tilemax.kernels.attention.gpu.forward.streams import Segment, Streams
from tilemax.kernels.attention.gpu.scheduler import TileScheduler, Visits
from tilemax.kernels.attention.gpu.tiling import Strip, Tiling
from tilemax.kernels.attention.plan.problem import Callback, Rules
from tilemax.kernels.attention.plan.tiles import ForwardPolicy
from tilemax.kernels.mosaic import memory, panels, registers, terms
from tilemax.kernels.mosaic.indices import Index
from tilemax.kernels.mosaic.memory import Ref
from tilemax.kernels.mosaic.pipelines import RingBuffer, Tickets
from tilemax.kernels.mosaic.sizes import PANEL_BYTES, padded


class ForwardInputs(NamedTuple):
    q: Ref  # (entries, T, H, D)
    k: Ref  # (batch, keys, kv heads, D), or with pages for a batch
    v: Ref | None  # None if the values are the keys' first features.
    source: KeySource
    pieces: Ref | None  # Of a ragged batch.
    k_scale: Ref | None  # (batch, kv heads)
    v_scale: Ref | None
    sinks: Ref | None  # (batch, heads)
    bias: Bias | None
    score: Callback | None
    mask: Callback | None
    dropout: Callback | None
    scheduler: TileScheduler
    keys_in_use: Ref | None
    poison: Ref | None


class Results(NamedTuple):
    out: Ref
    maximum: Ref
    total: Ref
    remainder: Ref | None = None  # See `Attended`.

    def rounded(self, out: jax.Array) -> list[tuple[Ref, jax.Array]]:
        """What to store of a float32 tile of the output, and in which array."""
        high = out.astype(self.out.dtype)
        if self.remainder is None:
            return [(self.out, high)]
        return [
            (self.out, high),
            (self.remainder, (out - registers.widen(high)).astype(high.dtype)),
        ]


class ForwardOutputs(NamedTuple):
    results: Results  # (entries, T, H, Dv) and twice (entries, H, T).
    # For rows that several blocks share: (blocks, 2, rows, Dv) in float32 and not normalized, and
    # twice (blocks, 2, rows). A block has a slot for a row that it takes over, and one for a row
    # that it starts and hands on.
    parts: Results | None
    handed_on: Ref | None  # (blocks, 2): that row, and how many blocks share it, or 0.


class TileRings(NamedTuple):
    """Of keys or of values. Those that are stored in 8 bits land in `narrow` first."""

    ring: RingBuffer
    narrow: RingBuffer | None


class ForwardScratch(NamedTuple):
    queries: RingBuffer
    keys: TileRings
    values: TileRings | None
    bias: RingBuffer | None
    staging: Ref | None
    tickets: Tickets | None
    segment: Ref | None  # A `Segment`. There are no registers to keep it in.


class ForwardItem(NamedTuple):
    """A row of tiles, or a run of its visits."""

    strip: Strip
    head: jax.Array
    kv_head: jax.Array
    visits: Visits
    part: Index  # The slot in `ForwardOutputs.parts`, or -1 for a whole row.
    # How many items, and how many tiles of keys, the block has had before this one.
    number: jax.Array
    tiles_before: jax.Array


@dataclasses.dataclass(frozen=True)
class ForwardPlan:
    rules: Rules
    policy: ForwardPolicy
    tiling: Tiling
    value_width: int
    items: int
    blocks: int
    streams: Streams | None

    @property
    def gathers(self) -> bool:
        """Whether a tile's queries lie apart, so that the threads load and store them."""
        return self.tiling.pack > 1 or self.tiling.is_ragged

    @property
    def overlaps(self) -> bool:
        """Whether one step's softmax runs beside the last one's product with the values."""
        policy = self.policy
        engine = self.policy.engine
        has_values = self.rules.value_size is None
        has_room = has_values and policy.stages > 1 and not policy.split_columns
        return has_room and engine.matmuls.are_asynchronous and engine.copies.has_producer

    @property
    def has_busy_loader(self) -> bool:
        return bool(self.policy.narrow_stages or (self.streams and self.rules.paged))

    def scratch(self, inputs: ForwardInputs) -> ForwardScratch:
        policy = self.policy
        copies = self.policy.engine.copies
        dtype = inputs.q.dtype
        per_tile = inputs.source.copies_per_tile(policy.keys)

        def tiles(array: Ref, width: int) -> TileRings:
            if array.dtype == dtype:
                buffer = panels.buffer_like(array, policy.stages, policy.keys, width)
                return TileRings(copies.ring(buffer, per_tile * len(terms.of(array))), None)
            buffer = panels.buffer(policy.stages, policy.keys, width, dtype)
            if array.dtype.itemsize != 1:  # The copy itself converts these.
                return TileRings(copies.ring(buffer, per_tile), None)
            shape = policy.narrow_stages, policy.keys, padded(width, PANEL_BYTES)
            narrow = copies.loader_ring(panels.buffer(*shape, array.dtype), per_tile)
            return TileRings(copies.ring(buffer), narrow)

        width = padded(inputs.q.shape[-1])
        value_width = policy.value_columns(self.value_width)
        queries = panels.buffer_like(inputs.q, policy.query_stages, policy.queries, width)
        is_staged = policy.staged and not self.gathers
        staging = copies.staging(policy.rows, policy.staged_columns(self.value_width), dtype)
        uneven = self.rules.mask is not None and self.blocks < self.items and not self.streams
        bias = inputs.bias
        return ForwardScratch(
            queries=copies.ring(queries, len(terms.of(queries))),
            keys=tiles(inputs.k, max(width, value_width) if inputs.v is None else width),
            values=None if inputs.v is None else tiles(inputs.v, value_width),
            bias=bias.ring(copies, policy.bias_stages, self.tiling.tile) if bias else None,
            staging=staging if is_staged else None,
            tickets=Tickets.of(copies.block_warpgroups) if uneven else None,
            segment=memory.shared((len(Segment._fields),), jnp.int32) if self.streams else None,
        )
