"""`ring_attention`: each device keeps its queries, and the blocks of keys and values go round."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from tilemax.kernels.attention import api, arguments, partials, positions
from tilemax.kernels.attention.arguments import Keywords
from tilemax.kernels.attention.masking.masks import MaskLike
from tilemax.kernels.attention.masking.scores import ScoreLike
from tilemax.kernels.attention.masking.variants import Variant
from tilemax.kernels.attention.operation import Attention
from tilemax.kernels.attention.partials import Partial
from tilemax.kernels.attention.plan import schedule
from tilemax.kernels.attention.plan.problem import Problem
from tilemax.kernels.attention.plan.results import Attended, Cotangents, QueryStatistics
from tilemax.kernels.attention.route import Numbered, Route
from tilemax.kernels.dispatch.backends import Backend
from tilemax.kernels.transforms import sharding
from tilemax.kernels.transforms.debugging import opaque
from tilemax.kernels.transforms.operation import Arrays

Array = jax.Array
# The backward pass carries two kinds of sum: dQ with any row sums, and the gradients of the route's
# arrays.
_Sums = tuple[tuple[Array, Array | None], Numbered]


@opaque
def ring_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    axis_name: str | tuple[str, ...],
    mask: MaskLike | None = None,
    bias: ArrayLike | None = None,
    score: ScoreLike | None = None,
    scale: ArrayLike | None = None,
    soft_cap: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    variant: Variant | None = None,
    q_positions: ArrayLike | None = None,
    kv_positions: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    dropout_broadcast: bool = False,
    precision: PrecisionLike = None,
    return_lse: bool = False,
    backend: Backend | None = None,
) -> Any:
    """This device's rows of `attention` over a sequence that `shard_map` has split.

    `ix.q` and `ix.kv` count along the whole sequence, so the arrays that callbacks index with them
    must be whole. Positions default to those indices. Pass both for any other split, such as a
    zigzag, and have callbacks read `ix.q_pos` and `ix.kv_pos`.

    Args:
        q, k, v: This device's part, with the shapes that `attention` takes.
        axis_name: The mesh axis that the sequence is split over, or several in the mesh's order.
        mask, bias: Segment ids and `masks.valid` are this device's part. A bias or a boolean mask
            has this device's queries and all the keys, `(*B, H, T, devices * S)`. One without a
            query axis may have only this device's keys.
        q_positions, kv_positions: This device's part, `(*B, T)` and `(*B, S)`.
        score, scale, soft_cap, sinks, variant, precision, return_lse, backend: As for `attention`.
        dropout_rate, dropout_key, dropout_broadcast: As for `attention`.

    Returns:
        `(*B, T, H, Dv)`. With `return_lse`, also float32 `(*B, T, H)`.

    Example:
        >>> mesh = jax.sharding.Mesh(jax.devices()[:2], ("tokens",))
        >>> @jax.jit
        ... @jax.shard_map(mesh=mesh, in_specs=jax.P("tokens"), out_specs=jax.P("tokens"))
        ... def attend(q, k, v):
        ...     return tilemax.ring_attention(q, k, v, axis_name="tokens", mask=masks.causal())
        >>> q = k = jnp.zeros((4, 1, 8))
        >>> attend(q, k, jnp.array([2.0, 4.0, 6.0, 8.0]).reshape(4, 1, 1)).ravel().tolist()
        [2.0, 3.0, 4.0, 5.0]
    """
    q, k, v = arguments.checked_arrays(q, k, v)
    axes = _checked_axes(axis_name)
    devices = lax.axis_size(axes)
    device = lax.axis_index(axes)
    if k.shape[-3] == 1 and devices > 1:
        raise ValueError(
            f"k must have at least 2 keys on each device, got shape {k.shape}: "
            "gather it, and use attention"
        )

    def indices(x: Array) -> Array:
        return device * x.shape[-3] + jnp.arange(x.shape[-3], dtype=jnp.int32)

    keywords = Keywords(
        mask=mask,
        bias=bias,
        score=score,
        scale=scale,
        soft_cap=soft_cap,
        sinks=sinks,
        variant=variant,
        q_positions=q_positions,
        kv_positions=kv_positions,
        dropout_rate=dropout_rate,
        dropout_key=dropout_key,
        dropout_broadcast=dropout_broadcast,
        q_indices=indices(q),
        kv_indices=indices(k),
        key_shards=devices,
    )
    faults = positions.faults(keywords, q, k)
    q, _ = sharding.vary_alike([q, device])
    step, inputs = api.prepare(
        "ring_attention", (q, k, v), keywords, precision, backend, returns_lse=return_lse
    )
    results = api.run(RingAttention(**vars(step), axes=axes) if devices > 1 else step, inputs)
    out, lse = positions.with_nan(results, faults)
    return (out.astype(q.dtype), lse) if return_lse else out.astype(q.dtype)


def _checked_axes(axis_name: str | tuple[str, ...]) -> tuple[str, ...]:
    axes = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    manual = jax.sharding.get_abstract_mesh().manual_axes
    found = f"{manual}, got {axis_name!r}"
    if not axes or not set(axes) <= set(manual):
        raise ValueError(f"axis_name must be among the axes of an enclosing shard_map, {found}")
    if axes != tuple(axis for axis in manual if axis in axes):
        raise ValueError(f"axis_name must list its axes once each in the mesh's order, {found}")
    return axes


def _unless_hidden[State](problem: Problem, work: Callable[[State], State], state: State) -> State:
    if problem.mask is None:
        return work(state)
    is_seen = schedule.in_use(problem.mask, problem.lengths, 0).any()
    return lax.cond(is_seen, work, lambda state: state, state)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RingAttention(Attention):
    axes: tuple[str, ...]

    @property
    def splittable(self) -> frozenset[str]:
        return frozenset({"head"})

    def attend(self, problem: Problem) -> Attended:
        def add(step: Problem, so_far: Partial) -> Partial:
            found = Attention.attend(self, step)
            out, maximum, total = Partial.of(found.unrounded(step.dtype), *found[1:3])
            own = Partial(out * total[..., None], maximum, total)
            return partials.merge([so_far, own], self.rules.factor)

        def step(step: Problem, first: Array, so_far: Partial) -> tuple[Partial, Numbered]:
            return _unless_hidden(step, functools.partial(add, step), so_far), {}

        zeros = jnp.zeros(problem.q.shape[:-1], problem.dtype)
        weighted = jnp.zeros((*zeros.shape, problem.v.shape[-1]), problem.dtype)
        nothing = Partial(weighted, zeros - jnp.inf, zeros)
        merged, _ = Route.of(problem, self.axes).fold(step, nothing, {})
        # Each step's output already includes dropout's gain, so it must not be applied again.
        rules = dataclasses.replace(problem.rules, dropout=None)
        return merged.finish(dataclasses.replace(problem, rules=rules, dropout=None))

    def pull(
        self, problem: Problem, rows: QueryStatistics, d_out: Array, operands: Sequence[int]
    ) -> Cotangents:
        rows = rows._replace(expected_sum=None)  # No step sees all the keys.
        route = Route.of(problem, self.axes)
        numbers = [0, 1, *(2 + i for i in operands)]
        travelling = {i: _zeros(route.arrays[i]) for i in numbers if i in route.travelling}
        staying = {i: _zeros(route.arrays[i]) for i in numbers if i not in route.travelling}

        def add(step: Problem, first: Array, state: _Sums) -> _Sums:
            per_query, sums = state
            own = Attention.pull(self, step, rows, d_out, operands)
            found = zip(numbers, (own.k, own.v, *own.operands), strict=True)
            parts = {i: x.astype(sums[i].dtype) for i, x in found}
            for i, part in parts.items():
                if (axis := route.spanning.get(i)) is not None:
                    parts[i] = lax.dynamic_update_slice_in_dim(sums[i], part, first, axis)
                elif i not in route.travelling:
                    parts[i] = sums[i] + part
            return jax.tree.map(jnp.add, per_query, (own.q, own.row_sums)), parts

        def step(step: Problem, first: Array, state: _Sums) -> tuple[_Sums, Numbered]:
            state = state[0], state[1] | travelling
            per_query, sums = _unless_hidden(step, functools.partial(add, step, first), state)
            return (per_query, {i: sums[i] for i in staying}), {i: sums[i] for i in travelling}

        zeros = _zeros(problem.q), _zeros(rows.delta) if self.rules.precision.corrected else None
        ((dq, row_sums), sums), travelled = route.fold(step, (zeros, staying), travelling)
        sums |= route.pass_on({i: x.astype(route.arrays[i].dtype) for i, x in travelled.items()})
        return Cotangents(dq, sums[0], sums[1], [sums[i] for i in numbers[2:]], row_sums)

    def plain(self, inputs: Arrays) -> Arrays:
        """Gathers the keys from all devices, for forward mode and higher derivatives."""
        problem = Problem.of(self.rules, inputs)
        route = Route.of(problem, self.axes)
        gathered = {
            i: lax.all_gather(route.arrays[i], self.axes, axis=axis, tiled=True)
            for i, axis in route.travelling.items()
        }
        whole = dataclasses.replace(
            route.with_arrays(gathered), rules=problem.rules, sinks=problem.sinks
        )
        return super().plain(tuple(whole.inputs))


def _zeros(like: Array) -> Array:
    return jnp.zeros(like.shape, jnp.promote_types(like.dtype, jnp.float32))
