"""The arithmetic on one tile in the backward kernel: from the two products to the weights and the cotangents."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tilemax.kernels.attention.frames import Frame
from tilemax.kernels.attention.problem import Callback, Rules
from tilemax.kernels.runtime import memory, registers
from tilemax.kernels.tile.online import LOG2_E

Array = jax.Array
# The rows of a tile's statistics, which are `problem.Rows` with the logarithm in base 2.
_ORIGIN, _LOG_TOTAL, _DELTA = range(3)


@dataclasses.dataclass(frozen=True)
class Derivative:
    rules: Rules
    frame: Frame
    score: Callback | None
    mask: Callback | None
    dropout: Callback | None
    masked: bool  # Whether the tile is partial.
    statistics: Any  # In shared memory, (slots, 3, queries).
    slot: Array
    first: Any  # The tile's first query among those of the slot.

    def _statistic(self, which: int) -> Array:
        index = self.slot, which, registers.count_along(1, self.frame.shape[1], self.first)
        return self.frame.spread(
            memory.gather(self.statistics, memory.address(self.statistics, index), vector=(0, 2)), 0
        )

    @functools.cached_property
    def _run_score(self) -> Any:
        assert self.score is not None
        return self.frame.bind(self.score)

    @functools.cached_property
    def _survives(self) -> Array:
        assert self.dropout is not None
        # With indices of its own, which no other code shares, LLVM sees that four elements take one Philox call.
        return dataclasses.replace(self.frame).test(self.dropout)

    def weights(self, products: Array) -> Array:
        scores = products if self.score is None else self._run_score(self.score.program, products)[0]
        scores = self.frame.hide(scores, self.mask, sides=(0, 1)) if self.masked else scores
        shifted = scores - self._statistic(_ORIGIN)
        return registers.exp2(shifted * (self.rules.factor * LOG2_E) - self._statistic(_LOG_TOTAL))

    def dropped(self, tile: Array) -> Array:
        return tile if self.dropout is None else jnp.where(self._survives, tile, 0)

    def d_scores(self, weights: Array, d_weights: Array) -> Array:
        """Short of the rules' `factor`."""
        d_weights = d_weights if self.dropout is None else self.dropped(d_weights) * self.rules.dropout_gain
        return weights * (d_weights - self._statistic(_DELTA))

    def pull(
        self, products: Array, weights: Array, d_scores: Array, wanted: Sequence[int], add: Callable[..., None]
    ) -> Array:
        """The products' cotangent. Those of the `wanted` operands go to `add(number, tile, index into a table)`."""
        assert self.score is not None
        program = self.score.program
        results = iter(self._run_score(program.pullback((0, *(1 + i for i in wanted))), products, d_scores))

        def next_cotangent() -> Array:
            # Where a weight is 0, the score may have no derivative.
            return next(results) if self.rules.tame else jnp.where(weights == 0, 0, next(results))

        d_products = next_cotangent()
        for number, operand in enumerate(wanted):
            is_table = program.tables[operand]
            for _ in range(program.lookups_in(1 + operand) if is_table else 1):
                place = next(results) if is_table else None
                add(number, next_cotangent(), place)
        return d_products
