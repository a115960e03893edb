"""The kernel that merges the partial results of rows that stream-K split among several blocks.

Each thread has a few of a row's output features to itself, so there are no barriers.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from tilemax.kernels.attention.gpu.forward.plan import (
    ForwardInputs,
    ForwardOutputs,
    ForwardPlan,
    Results,
)
from tilemax.kernels.attention.plan.results import output_gain
from tilemax.kernels.dispatch.backends import Choice
from tilemax.kernels.mosaic import layouts, memory, registers
from tilemax.kernels.mosaic.indices import divide
from tilemax.kernels.mosaic.launch import block_index, launch
from tilemax.kernels.mosaic.memory import Ref
from tilemax.kernels.mosaic.sizes import cdiv
from tilemax.kernels.tile.online import OnlineSoftmax
from tilemax.kernels.tile.reducers import Reducer
from tilemax.kernels.tile.summaries import Exponentials

Array = jax.Array
_Part = tuple[Array, Array, Array]  # The maximum, the total and the weighted sum.
_FEATURES = 8  # A block merges 64 groups of this many features.
_PARTS_AT_ONCE = 8  # The loads of this many parts are in flight together.


class _MergeInputs(NamedTuple):
    parts: Results
    handed_on: Ref
    pieces: Ref | None
    sinks: Ref | None


def merge(
    plan: ForwardPlan, inputs: ForwardInputs, outputs: ForwardOutputs, choice: Choice
) -> Results:
    """Returns the forward kernel's results, with the rows that blocks shared filled in."""
    assert outputs.parts is not None and outputs.handed_on is not None
    blocks, _, rows, width = outputs.parts.out.shape
    chunks = cdiv(rows * width, 64 * _FEATURES)
    return launch(
        lambda inputs, _, results, __: _kernel(plan, chunks, inputs, results),
        choice,
        name="attention_merge",
        inputs=_MergeInputs(outputs.parts, outputs.handed_on, inputs.pieces, inputs.sinks),
        outputs=None,
        accumulators=outputs.results,
        scratch=None,
        blocks=blocks * chunks,
    )[1]


def _kernel(plan: ForwardPlan, chunks: int, inputs: _MergeInputs, results: Results) -> None:
    block, chunk = divide(block_index(), chunks)
    row, sharers = (memory.element(inputs.handed_on, block, i) for i in (0, 1))

    @pl.when(sharers > 0)
    def _() -> None:
        assert plan.streams is not None
        entry, head, tile_row = plan.streams.place(row, block)
        lanes = plan.streams.lanes
        strip = plan.tiling.strip(inputs.pieces, entry, tile_row)
        like = layouts.zeros((64, 8))
        height, width = inputs.parts.out.shape[2:]
        rows, run = divide(layouts.count_along(0, 64, chunk * 64), width // _FEATURES)
        columns = registers.expand(run * _FEATURES, like, 0) + registers.iota(like, 1)
        tokens = plan.tiling.tokens(strip, head, rows)
        tokens = tokens._replace(exists=tokens.exists & (rows < height))

        def load(n: Array) -> _Part:
            slot = block + n * lanes, jnp.where(n == 0, 1, 0)
            exists = tokens.exists & (n < sharers)
            out, *statistics, _ = inputs.parts
            maximum, total = (
                memory.gather(x, memory.address(x, (*slot, rows)), where=exists) for x in statistics
            )
            address = memory.address(out, (*slot, registers.expand(rows, like, 0), columns))
            inside = registers.expand(exists, like, 0)
            weighted = memory.gather(out, address, where=inside, vector=(1, 2))
            return jnp.where(exists, maximum, -jnp.inf), total, weighted

        def add(turn: Array, so_far: _Part) -> _Part:
            parts = [so_far, *(load(turn * _PARTS_AT_ONCE + n) for n in range(_PARTS_AT_ONCE))]
            summary = Exponentials(scale=plan.rules.factor)
            maximum, total, factors = summary.rescale([x[:2] for x in parts], Reducer())
            pairs = zip(parts, factors, strict=True)
            rescaled = (part[2] * registers.expand(factor, like, 0) for part, factor in pairs)
            return maximum, total, functools.reduce(jnp.add, rescaled)

        turns = divide(sharers - 1, _PARTS_AT_ONCE)[0] + 1
        zeros = layouts.zeros_along(0, 64)
        maximum, total, weighted = lax.fori_loop(0, turns, add, (zeros - jnp.inf, zeros, like))
        sinks = tokens.of_heads(inputs.sinks, strip.batch)
        gain = output_gain(plan.rules, OnlineSoftmax(maximum, total), sinks)
        for ref, values in results.rounded(weighted * registers.expand(gain, like, 0)):
            tokens.write(ref, columns, values)
        firsts = tokens._replace(exists=tokens.exists & (run == 0))
        firsts.write_statistic(results.maximum, maximum)
        firsts.write_statistic(results.total, total)
