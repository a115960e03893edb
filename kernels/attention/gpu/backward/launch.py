"""Lays a problem out for the backward kernel, launches it, and adds up its partial gradients."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from tilemax.kernels.attention.gpu import operands, scheduler
from tilemax.kernels.attention.gpu.backward import steps
from tilemax.kernels.attention.gpu.backward.plan import BackwardInputs, BackwardPlan, GradientSums
from tilemax.kernels.attention.gpu.bias import Bias
from tilemax.kernels.attention.gpu.blackwell import backward as blackwell
from tilemax.kernels.attention.gpu.planner import launch as planner
from tilemax.kernels.attention.gpu.tiling import Tiling
from tilemax.kernels.attention.plan.problem import Problem
from tilemax.kernels.attention.plan.results import Cotangents, QueryStatistics, summed_to
from tilemax.kernels.attention.plan.tiles import BackwardPolicy
from tilemax.kernels.dispatch.backends import Choice
from tilemax.kernels.dispatch.gpus import Gpu
from tilemax.kernels.mosaic.engines.blackwell import Tcgen05
from tilemax.kernels.mosaic.launch import launch
from tilemax.kernels.mosaic.sizes import cdiv
from tilemax.kernels.tile.online import LOG2_E

Array = jax.Array


def backward(
    problem: Problem,
    policy: BackwardPolicy,
    choice: Choice,
    rows: QueryStatistics,
    d_out: Array,
    wanted: Sequence[int],
    deterministic: bool,
) -> Cotangents:
    rules = problem.rules
    tile = policy.queries, policy.keys
    gpu = choice.gpu
    assert rows.key_centre is None or policy.can_centre(problem, gpu)
    q, k, v, d_out = map(operands.flat, (problem.q, problem.k, problem.v, d_out))
    tiling = Tiling(problem.sizes, tile, transposed=True)
    key_heads = len(k) * problem.kv_heads
    splits = 1 if deterministic else _splits(problem, policy, gpu, tiling)
    ranks = tiling.rows * splits * policy.passes

    # In deterministic mode a few blocks take all of a key head's tiles, and add to their own sums.
    replicas = min(max(gpu.multiprocessors // key_heads, 1), ranks) if deterministic else ranks
    section = key_heads if deterministic else _section(problem, q.shape[-1], v.shape[-1])
    # float16 has little range, so there the cotangents are kept at the scale of the logits' own.
    # The same holds under an additive score, whose pullback then needs no multiplication.
    scale = rules.slope if q.dtype == jnp.float16 or rules.is_additive else rules.factor
    items = key_heads * ranks
    blocks = key_heads * replicas
    plan = BackwardPlan(
        rules, policy, problem.sizes, tuple(wanted), scale, splits, items, blocks, deterministic
    )

    tiles, keys_in_use, _ = planner.schedule_for(problem, tiling, choice, section)
    keys, values, queries, cotangents = operands.factors(k, v, q, d_out, in_terms=policy.in_terms)
    inputs = BackwardInputs(
        queries,
        keys,
        values,
        cotangents,
        _statistics(rows, policy.queries),
        None if rows.excess is None else rows.excess[..., None],
        jax.tree.map(lambda x: operands.flat_batch(problem, x, 2), rows.key_centre),
        operands.in_use(problem, 0),
        keys_in_use,
        Bias.of(problem) if policy.bias_stages else None,
        *operands.callbacks(problem),
        tiles,
    )
    trained = [problem.score.operands[i] for i in wanted] if problem.score else []
    types = [_sums_for(plan, x.shape, replicas) for x in trained]
    copied = inputs.bias and inputs.bias.number
    sums_rows = rules.precision.corrected and rows.excess is None
    copies, matmuls = policy.engine
    if isinstance(matmuls, Tcgen05):
        body, inputs, scratch, warpgroups = blackwell.program(plan, inputs)
    else:
        body = steps.program(plan, matmuls)
        scratch = plan.scratch(inputs)
        warpgroups = copies.block_warpgroups
    (dk, dv), sums = launch(
        body,
        choice,
        name="attention_backward",
        inputs=inputs,
        outputs=(_parts_of(k, splits), _parts_of(v, splits)),
        accumulators=GradientSums(
            _sums_for_dq(plan, q, replicas),
            [_as_matrices(x) if i == copied else x for i, x in zip(wanted, types, strict=True)],
            _sums_for(plan, (*rows.delta.shape, 1), replicas) if sums_rows else None,
        ),
        scratch=scratch,
        blocks=plan.blocks,
        warpgroups=warpgroups,
    )
    dq = sums.dq[:, : q.shape[1], :, : q.shape[3]].reshape(-1, *q.shape).sum(0) * scale
    dk, dv = (x.reshape(splits, -1, *x.shape[1:]).sum(0).astype(k.dtype) for x in (dk, dv))
    totals = (x.reshape(y.shape).sum(0) for x, y in zip(sums.operands, types, strict=True))
    pairs = zip(totals, trained, strict=True)
    return Cotangents(
        q=operands.restored(dq if rules.precision.corrected else dq.astype(q.dtype), problem.q),
        k=operands.restored(dk, problem.k),
        v=operands.restored(dv, problem.v),
        operands=[summed_to(x, operand.shape) * plan.operand_scale for x, operand in pairs],
        row_sums=None if sums.rows is None else sums.rows.sum(0)[..., 0],
    )


def _splits(problem: Problem, policy: BackwardPolicy, gpu: Gpu, tiling: Tiling) -> int:
    """Returns how many items share each tile of keys, when there are too few to fill the chip.

    It aims at two waves of items, which even out, as long as each item keeps 16 steps.
    """
    items = problem.batch * problem.kv_heads * tiling.rows * policy.passes
    wanted = cdiv(2 * gpu.multiprocessors, items) if items < 0.9 * gpu.multiprocessors else 1
    most = min(problem.group * tiling.columns // 16, tiling.columns)
    return max(min(wanted, most), 1)


def _parts_of(array: Array, splits: int) -> jax.ShapeDtypeStruct:
    """Returns the type of dK or dV, in which each split has its own copy of the batch."""
    dtype = array.dtype if splits == 1 else jnp.float32
    return jax.ShapeDtypeStruct((splits * len(array), *array.shape[1:]), dtype)


def _as_matrices(sums: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    *leading, queries, keys = sums.shape
    return jax.ShapeDtypeStruct((math.prod(leading), queries, 1, keys), sums.dtype)


def _section(problem: Problem, width: int, value_width: int) -> int:
    """Returns how many key heads run together, so that their q, dO and float32 dQ stay in L2."""
    if problem.mask is None:
        return 1
    per_query = 4 * width + problem.q.dtype.itemsize * (width + value_width)
    cached = scheduler.heads_in_cache(problem.group * problem.lengths[0] * per_query)
    return min(cached, problem.batch * problem.kv_heads)


def _statistics(rows: QueryStatistics, queries: int) -> Array:
    """Groups the rows' statistics by tile of queries, so that one copy fetches a step's."""
    *_, heads, length = rows.origin.shape

    def tiled(x: Array) -> Array:
        x = jnp.pad(x.reshape(-1, heads, length), [(0, 0), (0, 0), (0, -length % queries)])
        return x.reshape(-1, heads, cdiv(length, queries), queries)

    return jnp.stack([*map(tiled, (rows.origin, rows.log_total * LOG2_E, rows.delta))], 3)


def _sums_for_dq(plan: BackwardPlan, q: Array, replicas: int) -> jax.ShapeDtypeStruct:
    policy = plan.policy
    batch, length, heads, width = q.shape
    each_adds = not (policy.split_columns or policy.shares_d_products(width))
    count = replicas * (policy.warpgroups if each_adds else 1) if plan.deterministic else 1
    tile = max(policy.queries, policy.keys), policy.width(1)
    length, width = policy.engine.copies.size_to_add_to((length, width), tile)
    return jax.ShapeDtypeStruct((count * batch, length, heads, width), jnp.float32)


def _sums_for(plan: BackwardPlan, shape: tuple[int, ...], replicas: int) -> jax.ShapeDtypeStruct:
    """Returns the type of the accumulator for the gradient of an operand of this shape."""
    if not plan.deterministic:
        return jax.ShapeDtypeStruct((1, *shape), jnp.float32)
    rank = len(plan.sizes)
    # Threads differ along these axes.
    owned = shape[-2:] if plan.policy.split_columns else shape[-1:]
    one_thread_per_element = len(shape) == rank and min(owned) > 1
    warps = 1 if one_thread_per_element else replicas * plan.policy.warpgroups * 4
    return jax.ShapeDtypeStruct((warps, *plan.sizes[:-2], *shape[rank - 2 :]), jnp.float32)
