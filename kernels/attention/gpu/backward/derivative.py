"""The backward pass's arithmetic on one tile: from `k @ q.T` and dP to the weights and dS."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from tilemax.kernels.attention.gpu.backward.plan import BackwardInputs
from tilemax.kernels.attention.gpu.coordinates import TileCoordinates
from tilemax.kernels.attention.plan.rules import Rules
from tilemax.kernels.mosaic import layouts, memory, panels, registers
from tilemax.kernels.mosaic.indices import Index
from tilemax.kernels.mosaic.memory import Ref
from tilemax.kernels.mosaic.panels import Matrix
from tilemax.kernels.tile.online import LOG2_E

Array = jax.Array

# A tile's statistics have these three rows. They are per-query values from the forward pass, with
# the logarithm in base 2.
_ORIGIN, _LOG_TOTAL, _DELTA = range(3)


@dataclasses.dataclass(frozen=True)
class Derivative:
    """Computes one tile's weights and gradients. The tile has keys along its rows."""

    rules: Rules
    coordinates: TileCoordinates
    inputs: BackwardInputs
    masked: bool  # Whether the tile is partial.
    statistics: Ref  # In shared memory, (slots, 3, queries).
    slot: Array
    first: Index  # The tile's first query among those of the slot.
    bias: Matrix | None  # The tile's part of `inputs.bias`.

    def weights(self, products: Array) -> Array:
        score = self.inputs.score
        mask = self.inputs.mask
        scores = products if score is None else self._run_score(score.program, products)[0]
        scores = self.coordinates.hide(scores, mask, sides=(0, 1)) if self.masked else scores
        shifted = scores - self._statistic(_ORIGIN)
        return registers.exp2(shifted * (self.rules.factor * LOG2_E) - self._statistic(_LOG_TOTAL))

    def dropped(self, tile: Array) -> Array:
        return tile if self.inputs.dropout is None else jnp.where(self._survives, tile, 0)

    def d_scores(self, weights: Array, d_weights: Array) -> Array:
        """Returns the scores' cotangent, not yet multiplied by the rules' `factor`."""
        delta = self._statistic(_DELTA)
        if self.inputs.dropout is None:
            return weights * (d_weights - delta)
        gain = registers.expand(jnp.float32(self.rules.dropout_gain), delta)
        return weights * registers.fma(self.dropped(d_weights), gain, -delta)

    def pull(
        self,
        products: Array,
        weights: Array,
        d_scores: Array,
        wanted: Sequence[int],
        add: Callable[[int, Array, Array | None], None],
    ) -> Array:
        """Pulls `d_scores` back through the score function, and returns the products' cotangent.

        The cotangents of the score's `wanted` operands are passed to `add(number, tile, place)`.
        """
        assert self.inputs.score is not None
        program = self.inputs.score.program
        pullback = program.pullback((0, *(1 + i for i in wanted))).unrounded()
        results = iter(self._run_score(pullback, products, d_scores))

        def next_cotangent() -> Array:
            cotangent = next(results)  # Where a weight is 0, the score may have no derivative.
            is_smooth = self.rules.bounded_logits or self.rules.is_additive
            return cotangent if is_smooth else jnp.where(weights == 0, 0, cotangent)

        d_products = next_cotangent()
        for number, operand in enumerate(wanted):
            is_table = program.tables[operand]
            for _ in range(program.lookups_in(1 + operand) if is_table else 1):
                place = next(results) if is_table else None
                add(number, next_cotangent(), place)
        return d_products

    def _statistic(self, which: int) -> Array:
        queries = layouts.count_along(1, self.coordinates.shape[1], self.first)
        address = memory.address(self.statistics, (self.slot, which, queries))
        return self.coordinates.spread(memory.gather(self.statistics, address, vector=(0, 2)), 0)

    @functools.cached_property
    def _run_score(self) -> Callable[..., list[Array]]:
        assert self.inputs.score is not None
        bias = self.inputs.bias
        tile = self.bias
        loaded = {bias.number: panels.read(tile)} if bias and tile else {}
        return self.coordinates.bind(self.inputs.score, loaded)

    @functools.cached_property
    def _survives(self) -> Array:
        assert self.inputs.dropout is not None
        return self.coordinates.evaluate(self.inputs.dropout)
