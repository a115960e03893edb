"""Lays a problem's arrays out for the kernels, launches them, and puts their results together."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tilemax.kernels.attention import backward_feed, backward_steps, forward, forward_feed, frames, schedule, work
from tilemax.kernels.attention.policy import BackwardPolicy, ForwardPolicy, forward_pass, padded
from tilemax.kernels.attention.problem import Cotangents, Problem, Rows, output_gain
from tilemax.kernels.attention.work import Work
from tilemax.kernels.runtime.backends import Choice
from tilemax.kernels.runtime.launch import launch
from tilemax.kernels.tile.online import LOG2_E, OnlineSoftmax, origin

Array = jax.Array


def _flat(array: Array) -> Array:
    """With one batch axis, and rows of a multiple of 16 bytes, as copies need."""
    width = array.shape[-1]
    array = jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, padded(max(width, 1), 8) - width)])
    return array.reshape(-1, *array.shape[-3:])


def _restored(array: Array, like: tuple[int, ...]) -> Array:
    return array[..., : like[-1]].reshape(like)


def _sizes(problem: Problem) -> tuple[int, ...]:
    return (*problem.batch_shape, problem.heads, *problem.lengths)


def _callbacks(problem: Problem) -> dict[str, Any]:
    return {name: frames.for_kernel(getattr(problem, name)) for name in ("score", "mask", "dropout")}


def heads_per_tile(problem: Problem, policy: ForwardPolicy) -> int:
    """The largest divisor of the group whose queries fit one tile together, when decoding."""
    room = max(policy.queries // problem.lengths[0], 1) if forward_pass(problem) == "decode" else 1
    return max(n for n in range(1, room + 1) if problem.group % n == 0)


def forward_kinds(problem: Problem, policy: ForwardPolicy) -> Any:
    """Of shape (batch, heads / pack, rows, columns), or 1 on the first two."""
    tile, pack = (policy.queries, policy.keys), heads_per_tile(problem, policy)
    kinds = work.flat_kinds(problem, tile)
    if kinds.shape[1] > 1:
        kinds = schedule.merged(kinds.reshape(len(kinds), -1, pack, *kinds.shape[2:]), [2])
    # Queries past the end are computed and never stored.
    return schedule.with_ragged_edges(kinds, (padded(problem.lengths[0], tile[0]), problem.lengths[1]), tile)


def _splits(items: int, columns: int, multiprocessors: int, uneven: bool) -> int:
    """The fewest runs of a row's keys that keep the chip nearly as busy as any number does.

    Rows of unknown length need several items on each multiprocessor to even out.
    """
    options = np.arange(1, max(min(columns // 2, multiprocessors), 1) + 1)
    waves = items * options / multiprocessors
    busy = waves / (np.maximum(waves, 1) + 0.5 if uneven else np.ceil(waves))
    return int(options[np.argmax(busy >= 0.9 * busy.max())])


def _page_table(problem: Problem, keys: int) -> Array:
    """Into the pages of all batch entries. Any entry names a page, and there are enough for whole tiles."""
    assert problem.page_table is not None
    (*pools, pages), page_size = problem.k.shape[:-3], problem.page_size
    first_page = jnp.arange(np.prod(pools, dtype=int), dtype=jnp.int32).reshape(*pools, 1) * pages
    table = work.flat_batch(problem, first_page + jnp.clip(problem.page_table, 0, pages - 1), 1)
    return jnp.pad(table, [(0, 0), (0, -(-padded(problem.lengths[1], keys) // page_size) - table.shape[1])])


def run_forward(problem: Problem, policy: ForwardPolicy, choice: Choice) -> tuple[Array, Array, Array]:
    """The output, and each row's maximum and total."""
    rules, (length, key_length), pack = problem.rules, problem.lengths, heads_per_tile(problem, policy)
    batch, heads, multiprocessors = problem.batch, problem.heads // pack, choice.gpu.multiprocessors
    q, k, v = map(_flat, (problem.q, problem.k, problem.v))
    q = jnp.swapaxes(q.reshape(batch, length, heads, pack, -1), 2, 3).reshape(batch, length * pack, heads, -1)
    kinds = forward_kinds(problem, policy)
    rows, columns = kinds.shape[2:]
    decodes = forward_pass(problem) == "decode"
    uneven = not isinstance(kinds, np.ndarray)
    splits = _splits(batch * heads * rows, columns, multiprocessors, uneven) if decodes else 1
    cached = work.heads_in_cache(2 * key_length * (k.shape[-1] + v.shape[-1])) * (problem.group // pack)
    # When decoding, neighbouring heads run together: their keys are neighbours in memory.
    section = heads if decodes else 1 if rules.mask is None else min(cached, batch * heads)
    items = batch * heads * rows * splits
    blocks = min(items, multiprocessors) if policy.engine.has_loader else items
    plan = forward_feed.Plan(rules, policy, _sizes(problem), pack, splits, items, blocks, problem.page_size)
    inputs = forward_feed.Inputs(
        q=q,
        k=k,
        v=v,
        page_table=_page_table(problem, policy.keys) if rules.paged else None,
        sinks=None if problem.sinks is None or splits > 1 else problem.sinks[..., None, None],
        keys_in_use=work.flat_in_use(problem, 1),
        work=Work.of(kinds, section),
        **_callbacks(problem),
    )
    out_type = jax.ShapeDtypeStruct(
        (splits * batch, *q.shape[1:3], v.shape[-1]), q.dtype if splits == 1 else jnp.float32
    )
    statistic = jax.ShapeDtypeStruct((splits * batch, heads, length * pack), jnp.float32)
    scratch = plan.scratch(inputs, out_type.dtype)
    (out, *statistics), _ = launch(
        lambda *refs: forward.Kernel(plan, *refs).run(),
        choice,
        name="attention_decode" if decodes else "attention_forward",
        inputs=inputs,
        outputs=forward_feed.Outputs(out_type, statistic, statistic),
        accumulators=scratch.tickets and jax.ShapeDtypeStruct((1,), jnp.int32),
        scratch=scratch,
        blocks=blocks,
        warpgroups=policy.warpgroups + policy.engine.has_loader,
    )
    out = jnp.swapaxes(out.reshape(-1, length, pack, heads, v.shape[-1]), 2, 3)[..., : problem.v.shape[-1]]
    out = out.reshape(splits, *problem.q.shape[:-1], problem.v.shape[-1])
    maximum, total = (
        jnp.swapaxes(x.reshape(-1, length, pack), 1, 2).reshape(splits, *_sizes(problem)[:-1]) for x in statistics
    )
    return (out[0], maximum[0], total[0]) if splits == 1 else _merged(problem, out, maximum, total)


def _merged(problem: Problem, weighted: Array, maxima: Array, totals: Array) -> tuple[Array, Array, Array]:
    maximum = maxima.max(0)
    shares = jnp.exp((maxima - origin(maximum)) * problem.rules.factor)
    online = OnlineSoftmax(maximum, (shares * totals).sum(0))
    shares *= output_gain(problem.rules, online, None if problem.sinks is None else problem.sinks[..., None])
    return (weighted * jnp.swapaxes(shares, -1, -2)[..., None]).sum(0).astype(problem.q.dtype), maximum, online.total


def _statistics(rows: Rows, queries: int) -> Array:
    """Tile by tile, so that one copy brings a step all that it needs."""
    *_, heads, length = rows.origin.shape
    overhang, tiled = [(0, 0), (0, 0), (0, -length % queries)], (-1, heads, -(-length // queries), queries)
    statistics = rows.origin, rows.log_total * LOG2_E, rows.delta
    return jnp.stack([jnp.pad(x.reshape(-1, heads, length), overhang).reshape(tiled) for x in statistics], 3)


def run_backward(
    problem: Problem,
    policy: BackwardPolicy,
    choice: Choice,
    rows: Rows,
    d_out: Array,
    wanted: Sequence[int],
    deterministic: bool,
) -> Cotangents:
    rules, tile, sizes = problem.rules, (policy.queries, policy.keys), _sizes(problem)
    q, k, v, d_out = map(_flat, (problem.q, problem.k, problem.v, d_out))
    kinds = schedule.with_ragged_edges(work.flat_kinds(problem, tile), problem.lengths, tile).swapaxes(2, 3)
    key_heads, key_tiles = problem.batch * problem.kv_heads, kinds.shape[2]
    # In deterministic mode a few blocks per key head each go through many tiles of keys, adding to their own sums.
    replicas = min(max(choice.gpu.multiprocessors // key_heads, 1), key_tiles) if deterministic else key_tiles
    cached = work.heads_in_cache(problem.group * problem.lengths[0] * (6 * q.shape[-1] + 2 * v.shape[-1]))
    section = key_heads if deterministic else 1 if rules.mask is None else min(cached, key_heads)
    # float16 has little range, so there the cotangents are kept at the size of the logits' own.
    scale = rules.slope if q.dtype == jnp.float16 else rules.factor
    plan = backward_feed.Plan(
        rules, policy, sizes, tuple(wanted), scale, key_heads * key_tiles, key_heads * replicas, deterministic
    )
    inputs = backward_feed.Inputs(
        q=q,
        k=k,
        v=v,
        d_out=d_out,
        statistics=_statistics(rows, policy.queries),
        excess=None if rows.excess is None else rows.excess[..., None],
        queries_in_use=work.flat_in_use(problem, 0),
        keys_in_use=work.flat_in_use(problem, 1),
        work=Work.of(kinds, section),
        **_callbacks(problem),
    )
    operands = [problem.score.operands[i] for i in wanted] if problem.score else []
    own_keys = not (policy.split_columns or policy.shares_d_products(q.shape[-1]))
    copies = replicas * (policy.warpgroups if own_keys else 1) if deterministic else 1

    # TMA clips for nothing, but a predicate on each atomic add costs a branch.
    length, width = (
        (q.shape[1], q.shape[3]) if policy.wgmma else (padded(q.shape[1], max(tile)), policy.width(q.shape[3]))
    )

    def sums_for(operand: Array) -> jax.ShapeDtypeStruct:
        if not deterministic:
            return jax.ShapeDtypeStruct((1, *operand.shape), jnp.float32)
        owned = operand.shape[-2:] if policy.split_columns else operand.shape[-1:]  # What tells threads apart.
        one_thread_per_element = operand.ndim == len(sizes) and min(owned) > 1
        warps = 1 if one_thread_per_element else replicas * policy.warpgroups * 4
        return jax.ShapeDtypeStruct((warps, *sizes[:-2], *operand.shape[len(sizes) - 2 :]), jnp.float32)

    kernel = backward_steps.OwnColumns if policy.split_columns else backward_steps.OwnKeys
    (dk, dv), sums = launch(
        lambda *refs: kernel(plan, *refs).run(),
        choice,
        name="attention_backward",
        inputs=inputs,
        outputs=tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (k, v)),
        accumulators=backward_feed.Sums(
            jax.ShapeDtypeStruct((copies * problem.batch, length, problem.heads, width), jnp.float32),
            [*map(sums_for, operands)],
            sums_for(rows.delta[..., None]) if rules.corrected and rows.excess is None else None,
        ),
        scratch=plan.scratch(inputs),
        blocks=plan.blocks,
        warpgroups=policy.warpgroups + policy.engine.has_loader,
    )
    dq = sums.dq[:, : q.shape[1], :, : q.shape[3]].reshape(copies, *q.shape).sum(0) * scale
    dq = dq if rules.corrected else dq.astype(q.dtype)
    d_operands = [
        summed_to(x.sum(0), operand.shape) * scale for x, operand in zip(sums.operands, operands, strict=True)
    ]
    dq, dk, dv = _restored(dq, problem.q.shape), _restored(dk, problem.k.shape), _restored(dv, problem.v.shape)
    return Cotangents(dq, dk, dv, d_operands, None if sums.rows is None else sums.rows.sum(0)[..., 0])


def summed_to(array: Array, shape: tuple[int, ...]) -> Array:
    return array.sum([axis for axis, size in enumerate(shape) if size == 1], keepdims=True)
