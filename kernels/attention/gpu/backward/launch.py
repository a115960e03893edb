"""Lays a problem out for the backward kernel, launches it, and adds up its sums."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from tilemax.kernels.attention.gpu import operands, scheduler
from tilemax.kernels.attention.gpu.backward import steps
from tilemax.kernels.attention.gpu.backward.plan import Inputs, Plan, Sums
from tilemax.kernels.attention.gpu.blackwell import backward as blackwell
from tilemax.kernels.attention.plan import schedule
from tilemax.kernels.attention.plan.policy import BackwardPolicy
from tilemax.kernels.attention.plan.problem import Cotangents, Problem, Rows, summed_to
from tilemax.kernels.dispatch.backends import Choice
from tilemax.kernels.mosaic.launch import launch
from tilemax.kernels.mosaic.sizes import ELEMENT_BYTES, cdiv
from tilemax.kernels.tile.online import LOG2_E

Array = jax.Array


def backward(
    problem: Problem,
    policy: BackwardPolicy,
    choice: Choice,
    rows: Rows,
    d_out: Array,
    wanted: Sequence[int],
    deterministic: bool,
) -> Cotangents:
    rules, tile = problem.rules, (policy.queries, policy.keys)
    q, k, v, d_out = map(operands.flat, (problem.q, problem.k, problem.v, d_out))
    kinds = schedule.with_ragged_edges(operands.kinds(problem, tile), problem.lengths, tile)
    key_heads, key_tiles = problem.batch * problem.kv_heads, kinds.shape[3]

    # In deterministic mode a few blocks take all of a key head's tiles, and add to their own sums.
    few = max(choice.gpu.multiprocessors // key_heads, 1)
    replicas = min(few, key_tiles) if deterministic else key_tiles
    section = key_heads if deterministic else _section(problem, q.shape[-1], v.shape[-1])
    # float16 has little range, so there the cotangents are kept at the size of the logits' own.
    scale = rules.slope if q.dtype == jnp.float16 else rules.factor
    items, blocks = key_heads * key_tiles, key_heads * replicas
    plan = Plan(rules, policy, problem.sizes, tuple(wanted), scale, items, blocks, deterministic)

    inputs = Inputs(
        q,
        k,
        v,
        d_out,
        _statistics(rows, policy.queries),
        None if rows.excess is None else rows.excess[..., None],
        operands.in_use(problem, 0),
        operands.in_use(problem, 1),
        *operands.callbacks(problem),
        scheduler.TileScheduler.of(kinds.swapaxes(2, 3), section),
    )
    trained = [problem.score.operands[i] for i in wanted] if problem.score else []
    sums_rows = rules.corrected and rows.excess is None
    kernel = steps.OwnColumns if policy.split_columns else steps.OwnKeys
    body: Callable[..., None] = lambda *refs: kernel(plan, *refs).run()  # noqa: E731
    scratch: object = plan.scratch(inputs)
    warpgroups = policy.engine.block_warpgroups
    if policy.uses_tensor_memory:
        body, inputs, scratch, warpgroups = blackwell.program(plan, inputs)
    (dk, dv), sums = launch(
        body,
        choice,
        name="attention_backward",
        inputs=inputs,
        outputs=(k, v),
        accumulators=Sums(
            _sums_for_dq(plan, q, replicas),
            [_sums_for(plan, x.shape, replicas) for x in trained],
            _sums_for(plan, (*rows.delta.shape, 1), replicas) if sums_rows else None,
        ),
        scratch=scratch,
        blocks=blocks,
        warpgroups=warpgroups,
    )
    dq = sums.dq[:, : q.shape[1], :, : q.shape[3]].reshape(-1, *q.shape).sum(0) * scale
    pairs = zip(sums.operands, trained, strict=True)
    return Cotangents(
        q=operands.restored(dq if rules.corrected else dq.astype(q.dtype), problem.q),
        k=operands.restored(dk, problem.k),
        v=operands.restored(dv, problem.v),
        operands=[summed_to(x.sum(0), operand.shape) * scale for x, operand in pairs],
        row_sums=None if sums.rows is None else sums.rows.sum(0)[..., 0],
    )


def _section(problem: Problem, width: int, value_width: int) -> int:
    """How many key heads run together. Their items share q, a float32 dQ, and dO."""
    if problem.mask is None:
        return 1
    per_query = (ELEMENT_BYTES + 4) * width + ELEMENT_BYTES * value_width
    cached = scheduler.heads_in_cache(problem.group * problem.lengths[0] * per_query)
    return min(cached, problem.batch * problem.kv_heads)


def _statistics(rows: Rows, queries: int) -> Array:
    """Tile by tile, so that one copy brings a step all that it needs."""
    *_, heads, length = rows.origin.shape

    def tiled(x: Array) -> Array:
        x = jnp.pad(x.reshape(-1, heads, length), [(0, 0), (0, 0), (0, -length % queries)])
        return x.reshape(-1, heads, cdiv(length, queries), queries)

    return jnp.stack([*map(tiled, (rows.origin, rows.log_total * LOG2_E, rows.delta))], 3)


def _sums_for_dq(plan: Plan, q: Array, replicas: int) -> jax.ShapeDtypeStruct:
    policy, (batch, length, heads, width) = plan.policy, q.shape
    each_adds = not (policy.split_columns or policy.shares_d_products(width))
    copies = replicas * (policy.warpgroups if each_adds else 1) if plan.deterministic else 1
    tile = max(policy.queries, policy.keys), policy.width(1)
    length, width = policy.engine.size_to_add_to((length, width), tile)
    return jax.ShapeDtypeStruct((copies * batch, length, heads, width), jnp.float32)


def _sums_for(plan: Plan, shape: tuple[int, ...], replicas: int) -> jax.ShapeDtypeStruct:
    """For the cotangent of an operand of this shape."""
    if not plan.deterministic:
        return jax.ShapeDtypeStruct((1, *shape), jnp.float32)
    rank = len(plan.sizes)
    owned = shape[-2:] if plan.policy.split_columns else shape[-1:]  # What tells threads apart.
    one_thread_per_element = len(shape) == rank and min(owned) > 1
    warps = 1 if one_thread_per_element else replicas * plan.policy.warpgroups * 4
    return jax.ShapeDtypeStruct((warps, *plan.sizes[:-2], *shape[rank - 2 :]), jnp.float32)
