"""Lays a problem out for the forward kernel, launches it, and puts its results together."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from tilemax.kernels.attention import partials
from tilemax.kernels.attention.gpu import operands, scheduler
from tilemax.kernels.attention.gpu.blackwell import forward as blackwell
from tilemax.kernels.attention.gpu.forward import steps
from tilemax.kernels.attention.gpu.forward.plan import Inputs, Outputs, Plan
from tilemax.kernels.attention.plan import schedule
from tilemax.kernels.attention.plan.policy import ForwardPolicy, forward_pass
from tilemax.kernels.attention.plan.problem import Attended, Problem
from tilemax.kernels.dispatch.backends import Choice
from tilemax.kernels.mosaic.launch import launch
from tilemax.kernels.mosaic.sizes import ELEMENT_BYTES, cdiv, padded

Array = jax.Array


def forward(problem: Problem, policy: ForwardPolicy, choice: Choice) -> Attended:
    length, pack, engine = problem.lengths[0], _heads_per_tile(problem, policy), policy.engine
    batch, heads = problem.batch, problem.heads // pack
    q, k, v = map(operands.flat, (problem.q, problem.k, problem.v))
    q = jnp.swapaxes(q.reshape(batch, length, heads, pack, -1), 2, 3)
    q = q.reshape(batch, length * pack, heads, -1)

    tiles, decodes = kinds(problem, policy), forward_pass(problem) == "decode"
    rows, multiprocessors = batch * heads * tiles.shape[2], choice.gpu.multiprocessors
    splits = _splits(rows, tiles, multiprocessors) if decodes else 1
    items, blocks = rows * splits, engine.blocks(rows * splits, multiprocessors)
    plan = Plan(
        problem.rules, policy, problem.sizes, pack, splits, items, blocks, problem.page_size
    )

    inputs = Inputs(
        q,
        k,
        v,
        _page_table(problem, policy.keys),
        None if problem.sinks is None or splits > 1 else problem.sinks[..., None, None],
        operands.in_use(problem, 1),
        *operands.callbacks(problem),
        scheduler.TileScheduler.of(tiles, _section(problem, pack, k.shape[-1] + v.shape[-1])),
    )
    dtype = q.dtype if splits == 1 else jnp.float32
    out = jax.ShapeDtypeStruct((splits * batch, *q.shape[1:3], v.shape[-1]), dtype)
    statistic = jax.ShapeDtypeStruct((splits * batch, heads, length * pack), jnp.float32)
    scratch = plan.scratch(inputs, dtype)
    kernel = steps.Overlapped if engine.asynchronous else steps.InOrder
    program: tuple[Callable[..., None], object] = lambda *refs: kernel(plan, *refs).run(), scratch
    body, buffers = blackwell.program(plan, scratch) if policy.uses_tensor_memory else program
    outputs, _ = launch(
        body,
        choice,
        name="attention_decode" if decodes else "attention_forward",
        inputs=inputs,
        outputs=Outputs(out, statistic, statistic),
        accumulators=jax.ShapeDtypeStruct((1,), jnp.int32) if scratch.tickets else None,
        scratch=buffers,
        blocks=blocks,
        warpgroups=engine.block_warpgroups,
    )
    return _results(problem, plan, *outputs)


def kinds(problem: Problem, policy: ForwardPolicy) -> schedule.Table:
    """Of shape (batch, heads / pack, rows, columns), or 1 on the first two."""
    tile, pack = (policy.queries, policy.keys), _heads_per_tile(problem, policy)
    found = operands.kinds(problem, tile)
    if found.shape[1] > 1:
        found = schedule.merged(found.reshape(len(found), -1, pack, *found.shape[2:]), [2])
    # Queries past the end are computed and never stored.
    lengths = padded(problem.lengths[0], tile[0]), problem.lengths[1]
    return schedule.with_ragged_edges(found, lengths, tile)


def _heads_per_tile(problem: Problem, policy: ForwardPolicy) -> int:
    """The largest divisor of the group whose queries fit one tile together, when decoding."""
    room = max(policy.queries // problem.lengths[0], 1) if forward_pass(problem) == "decode" else 1
    return max(n for n in range(1, room + 1) if problem.group % n == 0)


def _splits(rows: int, tiles: schedule.Table, multiprocessors: int) -> int:
    """The fewest runs of a row's keys that keep the chip nearly as busy as any number does.

    Rows of unknown length need several items on each multiprocessor to even out.
    """
    options = np.arange(1, max(min(tiles.shape[3] // 2, multiprocessors), 1) + 1)
    waves = rows * options / multiprocessors
    busy = waves / (np.ceil(waves) if isinstance(tiles, np.ndarray) else np.maximum(waves, 1) + 0.5)
    return int(options[np.argmax(busy >= 0.9 * busy.max())])


def _section(problem: Problem, pack: int, widths: int) -> int:
    """How many heads run together."""
    heads = problem.heads // pack
    # The keys of neighbouring heads are neighbours in memory.
    if forward_pass(problem) == "decode":
        return heads
    cached = scheduler.heads_in_cache(ELEMENT_BYTES * problem.lengths[1] * widths)
    return 1 if problem.mask is None else min(cached * problem.group // pack, problem.batch * heads)


def _page_table(problem: Problem, keys: int) -> Array | None:
    """Into all batch entries' pages.

    Any entry names a page, and there are enough for whole tiles.
    """
    if problem.page_table is None:
        return None
    *pools, pages = problem.k.shape[:-3]
    first_page = jnp.arange(np.prod(pools, dtype=int), dtype=jnp.int32).reshape(*pools, 1) * pages
    table = operands.flat_batch(problem, first_page + jnp.clip(problem.page_table, 0, pages - 1), 1)
    entries = cdiv(padded(problem.lengths[1], keys), problem.page_size)
    return jnp.pad(table, [(0, 0), (0, entries - table.shape[1])])


def _results(problem: Problem, plan: Plan, out: Array, *statistics: Array) -> Attended:
    """Takes the heads of a tile apart again, and merges the splits."""
    length, width = problem.lengths[0], problem.v.shape[-1]
    out = jnp.swapaxes(out.reshape(-1, length, plan.pack, *out.shape[2:]), 2, 3)[..., :width]
    out = out.reshape(plan.splits, *problem.q.shape[:-1], width)
    maximum, total = (
        x.reshape(-1, length, plan.pack).mT.reshape(plan.splits, *problem.sizes[:-1])
        for x in statistics
    )
    if plan.splits == 1:
        return Attended(out[0], maximum[0], total[0])
    splits = partials.Partial.of(out, maximum, total)
    return partials.merge([splits], problem.rules.factor, stacked=True).finish(problem)
