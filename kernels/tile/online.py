"""The online softmax: a row's maximum and sum of exponentials, updated as its tiles go by."""

import dataclasses
import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from tilemax.kernels.mosaic import registers
from tilemax.kernels.tile.reducers import Reducer
from tilemax.kernels.tile.summaries import Exponentials

LOG2_E = math.log2(math.e)
# From here on, rounding `maximum * scale` may move it by more than 8, and weights could leave
# float16's range.
_INEXACT_SHIFT = 2.0**28
# Twice this is finite, and floats this large differ by far more than `_GREAT_RISE`.
_HUGE = 2.0**100
_GREAT_RISE = 2.0**20
# In base 2, how far a row's maximum may rise above a shift that lags. float16 has room for it.
_HEADROOM = 8.0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OnlineSoftmax:
    """For each row, `maximum` of the values seen and `total` of `exp(scale * (value - maximum))`.

    Start with `init`, `update` with each tile, and `finish`. A row that has seen only -inf has
    maximum -inf and total 0.

    Args:
        maximum: `(rows,)`, in at least float32.
        total: The same.
        scale: A positive number that is known when tracing.

    Example:
        >>> import jax.numpy as jnp
        >>> from tilemax import tile
        >>> state = tile.OnlineSoftmax.init(jnp.zeros((1, 2)))
        >>> for part in jnp.zeros((3, 1, 2)):
        ...     state, weights, correction = state.update(part)
        >>> state.total.tolist()
        [6.0]
    """

    maximum: jax.Array
    total: jax.Array
    scale: float = dataclasses.field(default=1.0, metadata=dict(static=True))

    @classmethod
    def init(cls, like: jax.Array, *, scale: float = 1.0) -> Self:
        """The state before any tile.

        Args:
            like: A tile `(rows, columns)`, or a vector `(rows,)`, whose layout the state takes.
            scale: A positive factor on the values, known when tracing.

        Returns:
            A state with maximum -inf and total 0.
        """
        if not scale > 0:
            raise ValueError(f"scale must be positive, got {scale}")
        rows = like if like.ndim == 1 else like.max(axis=1)
        dtype = jnp.promote_types(like.dtype, jnp.float32)
        maximum, total = (
            registers.expand(jnp.asarray(start, dtype), rows) for start in (-jnp.inf, 0)
        )
        return cls(maximum, total, scale)

    def update(self, tile: jax.Array) -> tuple[Self, jax.Array, jax.Array]:
        """Takes in more of each row.

        Args:
            tile: `(rows, columns)`.

        Returns:
            The new state; the tile's weights `(rows, columns)`, relative to the new maximum; and
            the factor `(rows,)` that brings sums weighted by earlier tiles up to date.
        """
        tile = tile.astype(self.total.dtype)
        maximum = jnp.maximum(self.maximum, tile.max(axis=1))
        weights, correction = self._weights(tile, maximum), self._weights(self.maximum, maximum)
        total = self.total * correction + weights.sum(axis=1)
        return dataclasses.replace(self, maximum=maximum, total=total), weights, correction

    def merge(self, other: "OnlineSoftmax") -> "OnlineSoftmax":
        """Joins two parts of the same rows.

        Args:
            other: A state with the same rows and scale.

        Returns:
            The state after both sets of tiles.
        """
        if other.scale != self.scale:
            raise ValueError(f"other must have scale {self.scale}, got {other.scale}")
        parts = [(x.maximum, x.total) for x in (self, other)]
        maximum, total = Exponentials(scale=self.scale).merge(parts, Reducer())
        return OnlineSoftmax(maximum, total, self.scale)

    def finish(self) -> jax.Array:
        """Ends the rows.

        Returns:
            `(rows,)`: the log-sum-exp of `scale` times the values seen.
        """
        return self.maximum * self.scale + jnp.log(self.total)

    def _weights(self, values: jax.Array, maximum: jax.Array) -> jax.Array:
        # Subtracting comes first because the least float32, which people mask with, times log2(e)
        # is -inf.
        shifted = values - _along_rows(origin(maximum), values)
        return registers.exp(shifted if self.scale == 1 else shifted * self.scale)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FusedOnlineSoftmax(OnlineSoftmax):
    """Scales and shifts in one FMA, for products that stay finite when scaled.

    Each of a row's threads keeps its own total, so call `exact` at the end.

    The shift is `maximum * scale` rounded, so a row's weights and total share a factor, which
    cancels. It would overflow for large logits; they are scaled by the next power of two instead,
    which is exact. Logits that large are equal or far apart, so no weight changes by over 2**-16.
    """

    # The rounded `maximum * scale`, in base 2.
    shift: jax.Array = dataclasses.field(kw_only=True)
    # Whether the shift lags behind the maximum, so that most corrections are exactly 1. That only
    # makes the factor that a row's weights share larger.
    lags: bool = dataclasses.field(default=False, kw_only=True, metadata=dict(static=True))
    # If it is given, the total is of the weights as a product with values of this dtype takes them.
    rounding: np.dtype | None = dataclasses.field(
        default=None, kw_only=True, metadata=dict(static=True)
    )
    # Beside such a total, that of the weights themselves, if it is wanted.
    unrounded: jax.Array | None = dataclasses.field(default=None, kw_only=True)

    @classmethod
    def init(cls, like: jax.Array, *, scale: float = 1.0) -> Self:
        """The maximum starts at the least that is finite when scaled, so no step tests for -inf."""
        slope, zeros = _power_of_two(scale), OnlineSoftmax.init(like, scale=scale).total
        least = float(jnp.finfo(jnp.float32).min) / max(slope, 1)
        return cls(zeros + least, zeros, scale, shift=zeros + least * slope)

    def summing_rounded(self, dtype: np.dtype, *, keeps_unrounded: bool) -> Self:
        """For a new state. Whatever the values have in common then passes through their mean whole.

        It costs an instruction for each weight, and another if it `keeps_unrounded`.
        """
        unrounded = self.total if keeps_unrounded else None
        return dataclasses.replace(self, rounding=dtype, unrounded=unrounded)

    def update(self, tile: jax.Array) -> tuple[Self, jax.Array, jax.Array]:
        maximum = jnp.maximum(self.maximum, tile.max(axis=1))
        slope = self._slope(maximum)
        shift = _product(maximum, slope)
        fall = self.shift - shift
        if self.lags:
            stays = fall >= -_HEADROOM
            shift, fall = jnp.where(stays, self.shift, shift), jnp.where(stays, 0, fall)
        slopes, shifts = _along_rows(slope, tile), _along_rows(-shift, tile)
        weights = self._exp2(registers.fma(tile, slopes, shifts))
        correction = self._correction(maximum, fall)
        state = dataclasses.replace(self, maximum=maximum, shift=shift)
        if self.unrounded is not None:
            unrounded = registers.add_rows_in_thread(self.unrounded, correction, weights)
            state = dataclasses.replace(state, unrounded=unrounded)
        if self.rounding is not None:
            weights = registers.as_factor(weights, self.rounding)
        total = registers.add_rows_in_thread(self.total, correction, weights)
        return dataclasses.replace(state, total=total), weights, correction

    def exact(self, dtype: jax.typing.DTypeLike) -> tuple[OnlineSoftmax, jax.Array]:
        """The state without the shared factor, and the gain that removes it from weighted sums.

        Those sums were of weights rounded to `dtype`. The greatest weight is the shared factor and
        not 1, so it was rounded too. That is undone here, or a row with one key of any weight would
        not give that key's value.
        """
        slope = self._slope(self.maximum)
        greatest = registers.exp2(registers.fma(self.maximum, slope, -self.shift))
        total = as_rounded = registers.join_threads(self.total)
        is_rounding = self.rounding is not None
        rounded = registers.as_factor(greatest, dtype) if is_rounding else greatest.astype(dtype)
        error = rounded.astype(total.dtype) - greatest
        if self.rounding is None:
            as_rounded = total + error
        elif self.unrounded is None:
            total = as_rounded - error
        else:
            total = registers.join_threads(self.unrounded)
        total = registers.divide(total, greatest)
        gain = jnp.where(total == 0, 0, registers.divide(total, as_rounded))
        return OnlineSoftmax(jnp.where(total == 0, -jnp.inf, self.maximum), total, self.scale), gain

    def _correction(self, maximum: jax.Array, fall: jax.Array) -> jax.Array:
        """Returns the factor on earlier weights, given the old shift less the new one."""
        return registers.exp2(fall)

    def _exp2(self, tile: jax.Array) -> jax.Array:
        return registers.exp2(tile)

    def _slope(self, maximum: jax.Array) -> jax.Array:
        slope = self.scale * LOG2_E
        exact = jnp.abs(maximum) < _INEXACT_SHIFT / slope
        return jnp.where(exact, jnp.float32(slope), jnp.float32(_power_of_two(self.scale)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class UnboundedOnlineSoftmax(FusedOnlineSoftmax):
    """For logits of any size, such as the least float32, which people mask with.

    A row with a huge maximum is not scaled at all.
    """

    @classmethod
    def init(cls, like: jax.Array, *, scale: float = 1.0) -> Self:
        assert scale == 1
        zeros = OnlineSoftmax.init(like).total
        least = zeros + float(jnp.finfo(jnp.float32).min)
        return cls(least, zeros, shift=least)

    def _correction(self, maximum: jax.Array, fall: jax.Array) -> jax.Array:
        """The shift may fall where a maximum starts or stops being huge."""
        return jnp.where(
            maximum - self.maximum > _GREAT_RISE, 0, super()._correction(maximum, fall)
        )

    def _slope(self, maximum: jax.Array) -> jax.Array:
        return jnp.where(jnp.abs(maximum) < _HUGE, super()._slope(maximum), 1)


def _power_of_two(scale: float) -> float:
    return 2.0 ** math.ceil(math.log2(scale * LOG2_E))


def origin(maximum: jax.Array) -> jax.Array:
    """What to subtract from a row: its maximum, or 0 if that is -inf, which would make NaNs."""
    return jnp.where(maximum == -jnp.inf, jnp.zeros((), maximum.dtype), maximum)


def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a * b`, rounded: a plain product could be fused into the subtraction that follows it."""
    return registers.fma(a, b, registers.expand(jnp.float32(0), a))


def _along_rows(values: jax.Array, like: jax.Array) -> jax.Array:
    return values if like.ndim == 1 else registers.expand(values, like, 0)
