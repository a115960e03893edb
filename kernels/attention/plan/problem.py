"""A call of attention as the backends see it: static `Rules`, and a `Problem` that adds one shard's arrays."""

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
    # How steeply a logit grows with q . k, roughly.
    slope: float = 1.0
    # The score is at most a cap, so it is never huge, infinite or without a derivative.
    bounded_logits: bool = True
    # Whether queries, and keys, that are in no visible pair may hold NaN.
    pads: tuple[bool, bool] = (False, False)
    has_sinks: bool = False
    paged: bool = False
    precision: lax.PrecisionLike = None
    # A second backward pass takes out the first one's rounding errors: see `Rows.excess`.
    corrected: bool = False

    @property
    def programs(self) -> tuple[Program | None, ...]:
        return self.score, self.mask, self.dropout

    @property
    def first_operand(self) -> int:
        """Where the programs' operands start among the inputs, after q, k, v, any page table and any sinks."""
        return 3 + self.paged + self.has_sinks


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Callback:
    """A program over (*B, H, T, S), whose own indices are those of the last two axes, with its operands."""

    program: Program = dataclasses.field(metadata=dict(static=True))
    operands: tuple[jax.Array, ...]

    def index(self, queries: jax.Array, keys: jax.Array) -> dict[int, jax.Array]:
        return {self.program.rank - 2: queries, self.program.rank - 1: keys}


@dataclasses.dataclass(frozen=True)
class Problem:
    """With a `page_table` (*B, pages), `k` and `v` are (*B or ones, pages, page_size, Hkv, D).

    `sinks` is (*B, H).
    """

    rules: Rules
    q: jax.Array
    k: jax.Array
    v: jax.Array
    page_table: jax.Array | None
    sinks: jax.Array | None
    score: Callback | None
    mask: Callback | None
    dropout: Callback | None

    @classmethod
    def of(cls, rules: Rules, inputs: Sequence[jax.Array]) -> "Problem":
        rest = iter(inputs[3:])
        page_table = next(rest) if rules.paged else None
        sinks = next(rest) if rules.has_sinks else None
        score, mask, dropout = (
            Callback(program, tuple(next(rest) for _ in program.tables)) if program else None
            for program in rules.programs
        )
        return cls(rules, inputs[0], inputs[1], inputs[2], page_table, sinks, score, mask, dropout)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.q.shape[:-3]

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
    """Copies move 8 keys at the least, so other pages are spread out, with places between them that the mask hides."""
    return page_size if page_size % 8 == 0 else padded(page_size, 16)


def key_length(k: jax.Array, page_table: jax.Array | None = None) -> int:
    keys = k.shape[-3]
    return keys if page_table is None else places_per_page(keys) * page_table.shape[-1]


class Attended(NamedTuple):
    """What a forward pass gives: the output, and each row's statistics as (*B, H, T)."""

    out: jax.Array
    maximum: jax.Array
    total: jax.Array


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
