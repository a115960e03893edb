"""Attention as the backends see it: static `Rules`, and a `Problem` with one shard's arrays."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from tilemax.kernels.callbacks import Program
from tilemax.kernels.mosaic import registers
from tilemax.kernels.mosaic.sizes import padded
from tilemax.kernels.tile.online import LOG2_E, OnlineSoftmax, origin

# Up to this many queries, a group's heads share a tile and the keys are split over the chip.
DECODE_QUERIES = 64


@dataclasses.dataclass(frozen=True)
class Rules:
    """A logit is `factor * score(q . k)`.

    The softmax multiplies by the positive `factor`, where that is free.
    """

    factor: float
    score: Program | None = None
    mask: Program | None = None
    dropout: Program | None = None  # Whether a weight survives.
    dropout_gain: float = 1.0
    # The callbacks take the kernel's own indices, so it sees which weights share random words.
    has_own_indices: bool = True
    # How steeply a logit grows with q . k, roughly.
    slope: float = 1.0
    # The score is a cap or ALiBi, so it is never huge, infinite or without a derivative.
    bounded_logits: bool = True
    # The score is a known scale and a bias, or ALiBi, so its derivative does not need q . k.
    is_additive: bool = False
    # Whether queries, and keys, that are in no visible pair may hold NaN.
    pads: tuple[bool, bool] = (False, False)
    has_sinks: bool = False
    paged: bool = False
    ragged: bool = False
    scaled: tuple[bool, bool] = (False, False)  # Whether the keys, and the values, have a scale.
    value_size: int | None = None  # If it is given, the values are that many of v's first features.
    precision: lax.PrecisionLike = None
    allows_tf32: bool = False
    # For float32, the lesser of T and S before any sharding. Each pass may be sharded in its own
    # way, and both must multiply alike, or the second would not find the first one's logits.
    shorter_side: int = 0
    returns_lse: bool = False
    returns_max: bool = False
    is_16_bit: bool = False
    # A backward pass follows. Where one key has most of a row's weight, or the values have much in
    # common, it needs a more exact output than the caller does: see `Attended.remainder`.
    is_differentiated: bool = False
    # A second backward pass takes out the first one's rounding errors: see `Rows.excess`.
    corrected: bool = False

    @property
    def programs(self) -> tuple[Program | None, ...]:
        return self.score, self.mask, self.dropout

    @property
    def keeps_remainder(self) -> bool:
        return self.is_differentiated and self.is_16_bit

    @property
    def may_centre_keys(self) -> bool:
        """Whether dQ gains from `Rows.key_centre`, and the sum that undoes it is known."""
        return self.is_16_bit and (self.score is None or self.is_additive) and not self.corrected

    @property
    def first_operand(self) -> int:
        """Where the programs' operands start among the inputs."""
        return 3 + sum(self.optional_inputs)

    @property
    def optional_inputs(self) -> tuple[bool, ...]:
        """Which follow q, k and v, of the page table, lengths, offsets, two scales and sinks."""
        return self.paged, self.paged, self.ragged, *self.scaled, self.has_sinks


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Callback:
    """A program over (*B, H, T, S) and its operands. It takes the indices of the last two axes."""

    program: Program = dataclasses.field(metadata=dict(static=True))
    operands: tuple[jax.Array, ...]

    def index[Place](self, queries: Place, keys: Place) -> dict[int, Place]:
        return {self.program.rank - 2: queries, self.program.rank - 1: keys}


@dataclasses.dataclass(frozen=True)
class Problem:
    """With a `page_table` (*B, pages), `k` and `v` are (*B or ones, pages, page_size, Hkv, D).

    In a ragged batch, `q` and the results have size 1 on the last batch axis, whose sequences lie
    end to end along T. The callbacks count each sequence's queries from 0.
    """

    rules: Rules
    q: jax.Array
    k: jax.Array
    v: jax.Array
    page_table: jax.Array | None
    kv_lengths: jax.Array | None  # (*B,)
    q_offsets: jax.Array | None  # (..., 1, sequences + 1), which do not decrease.
    k_scale: jax.Array | None  # (*B, Hkv)
    v_scale: jax.Array | None
    sinks: jax.Array | None  # (*B, H)
    score: Callback | None
    mask: Callback | None
    dropout: Callback | None

    @classmethod
    def of(cls, rules: Rules, inputs: Sequence[jax.Array]) -> "Problem":
        (q, k, v), rest = inputs[:3], iter(inputs[3:])
        table, lengths, offsets, k_scale, v_scale, sinks = (
            next(rest) if present else None for present in rules.optional_inputs
        )
        score, mask, dropout = (
            Callback(program, tuple(next(rest) for _ in program.tables)) if program else None
            for program in rules.programs
        )
        serving = table, lengths, offsets, k_scale, v_scale
        return cls(rules, q, k, v, *serving, sinks, score, mask, dropout)

    @property
    def inputs(self) -> list[jax.Array]:
        """Undoes `of`."""
        return jax.tree.leaves([getattr(self, x.name) for x in dataclasses.fields(self)[1:]])

    def with_queries_from(self, first: jax.Array) -> "Problem":
        """For queries that are part of a longer sequence. `first` is an operand."""

        def shift(callback: Callback | None) -> Callback | None:
            if callback is None or (axis := callback.program.rank - 2) not in callback.program.axes:
                return callback
            return Callback(callback.program.shifted(axis), (*callback.operands, first))

        score, mask, dropout = callbacks = [*map(shift, (self.score, self.mask, self.dropout))]
        a, b, c = (x.program if x else None for x in callbacks)
        rules = dataclasses.replace(self.rules, score=a, mask=b, dropout=c, has_own_indices=False)
        return dataclasses.replace(self, rules=rules, score=score, mask=mask, dropout=dropout)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        if self.q_offsets is None:
            return self.q.shape[:-3]
        return *self.q.shape[:-4], self.q_offsets.shape[-1] - 1

    @property
    def value_size(self) -> int:
        return self.v.shape[-1] if self.rules.value_size is None else self.rules.value_size

    @property
    def dense_bias(self) -> int | None:
        """Which of the score's operands has a float for each logit, in rows that copies take."""
        if self.score is None or self.rules.paged or jax.export.is_symbolic_dim(self.lengths[0]):
            return None
        if self.lengths[0] <= DECODE_QUERIES:
            return None
        pairs = zip(self.score.operands, self.score.program.tables, strict=True)
        for number, (x, is_table) in enumerate(pairs):
            is_dense = not is_table and x.shape[-2:] == self.lengths
            is_float = x.dtype in (jnp.bfloat16, jnp.float16, jnp.float32)
            if is_dense and is_float and x.shape[-1] * x.dtype.itemsize % 16 == 0:
                return number
        return None

    @property
    def batch(self) -> int:
        return math.prod(self.batch_shape)

    @property
    def heads(self) -> int:
        return self.q.shape[-2]

    @property
    def kv_heads(self) -> int:
        return self.k.shape[-2]

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def page_size(self) -> int:
        """How many places on the key axis a page takes, or 0 without pages."""
        return 0 if self.page_table is None else places_per_page(self.k.shape[-3])

    @property
    def missing_pages(self) -> jax.Array:
        """Which entries of the page table name no page."""
        assert self.page_table is not None
        return (self.page_table < 0) | (self.page_table >= self.k.shape[-4])

    @property
    def lengths(self) -> tuple[int, int]:
        return self.q.shape[-3], key_length(self.k, self.page_table)

    @property
    def sizes(self) -> tuple[int, ...]:
        """Of the logits: (*B, H, T, S)."""
        return *self.batch_shape, self.heads, *self.lengths

    @property
    def dtype(self) -> np.dtype:
        """Of the arithmetic."""
        return arithmetic_dtype(self.q.dtype)


def arithmetic_dtype(dtype: DTypeLike) -> np.dtype:
    """`jnp.promote_types` would refuse under a caller's strict promotion."""
    return jnp.dtype(jnp.float64 if dtype == jnp.float64 else jnp.float32)


def places_per_page(page_size: int) -> int:
    """Copies move 8 keys at the least, so other pages are spread out, with hidden gaps."""
    return page_size if page_size % 8 == 0 else padded(page_size, 16)


def key_length(k: jax.Array, page_table: jax.Array | None = None) -> int:
    keys = k.shape[-3]
    return keys if page_table is None else places_per_page(keys) * page_table.shape[-1]


class Attended(NamedTuple):
    """What a forward pass gives: the output, and each row's statistics as (*B, H, T)."""

    out: jax.Array
    maximum: jax.Array
    total: jax.Array
    # What rounding took from a 16-bit output, if `Rules.keeps_remainder`. A logit's cotangent is
    # its weight times `dO . v - dO . out`, and where those nearly cancel, it would be all that is
    # left.
    remainder: jax.Array | None = None

    @classmethod
    def rounded(
        cls, problem: Problem, out: jax.Array, maximum: jax.Array, total: jax.Array
    ) -> "Attended":
        """From an output in the arithmetic's dtype."""
        dtype = problem.q.dtype
        if not problem.rules.keeps_remainder:
            return cls(out.astype(dtype), maximum, total)
        high = rounded_to(out, dtype)
        return cls(high.astype(dtype), maximum, total, (out - high).astype(dtype))

    def unrounded(self, dtype: DTypeLike) -> jax.Array:
        out = self.out.astype(dtype)
        return out if self.remainder is None else out + self.remainder.astype(dtype)


def rounded_to(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """With the digits of `dtype`, and its own range. XLA may drop a cast there and back."""
    return lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, jnp.finfo(dtype).nmant)


class Rows(NamedTuple):
    """What the backward pass needs of each query, as (*B, H, T).

    A weight is `exp(factor * (score - origin) - log_total)`. One log-sum-exp would not do: beside
    logits of -1e9, float32 has no room for the logarithm of the total.
    """

    origin: jax.Array
    log_total: jax.Array  # +inf for an empty row, whose weights are then 0.
    # The weighted mean of the weights' cotangents, less the cotangent of the log-sum-exp.
    delta: jax.Array
    # What the logits' cotangents should sum to, if this pass sees all the keys.
    expected_sum: jax.Array | None = None
    # By how much they missed it, as `delta` came from a rounded output. dQ multiplies that, and
    # their own rounding, by whatever the keys have in common. A pass that is given this computes
    # what to add to make up for both.
    excess: jax.Array | None = None
    # (*B, Hkv, D). If it is given, dQ is computed from the keys less this: see `rounding.py`.
    key_centre: jax.Array | None = None


def centred(keys: jax.Array, centre: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Returns float32 keys less their centre, within the range of `dtype`."""
    most = float(jnp.finfo(dtype).max)
    return jnp.minimum(jnp.maximum(keys - centre, -most), most)


class Cotangents(NamedTuple):
    q: jax.Array
    k: jax.Array
    v: jax.Array
    operands: list[jax.Array]  # Of those of the score's that were asked for.
    row_sums: jax.Array | None  # (*B, H, T), of the logits' cotangents, if `Rules.corrected`.

    def corrected_by(self, other: "Cotangents") -> "Cotangents":
        """`other` is from the pass that was given the excess. dV does not depend on that."""
        operands = [*map(jnp.add, self.operands, other.operands)]
        return Cotangents(self.q + other.q, self.k + other.k, self.v, operands, None)


def output_gain(rules: Rules, online: OnlineSoftmax, sink: jax.Array | None) -> jax.Array:
    """What turns a row's weighted sum of values into its output."""
    total = online.total
    if sink is not None:
        total += registers.exp2((sink - origin(online.maximum) * rules.factor) * LOG2_E)
    gain = registers.expand(jnp.asarray(rules.dropout_gain, total.dtype), total)
    gain = registers.divide(gain, total)
    return jnp.where(online.total == 0, 0, gain)


def log_total(
    rules: Rules, maximum: jax.Array, total: jax.Array, sinks: jax.Array | None
) -> jax.Array:
    """The logarithm of each row's total, sink included, relative to `origin(maximum)`.

    It is safe to differentiate.
    """
    of_keys = jnp.log(jnp.where(total == 0, 1, total))
    if sinks is None:
        return jnp.where(total == 0, -jnp.inf, of_keys)
    of_sink = sinks[..., None] - origin(maximum) * rules.factor
    return jnp.where(total == 0, of_sink, jnp.logaddexp(of_keys, of_sink))


def log_sum_exp(rules: Rules, maximum: jax.Array, log_total: jax.Array) -> jax.Array:
    """As users get it: (*B, T, H)."""
    return jnp.swapaxes(origin(maximum) * rules.factor + log_total, -1, -2)


def summed_to(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return array.sum([axis for axis, size in enumerate(shape) if size == 1], keepdims=True)
