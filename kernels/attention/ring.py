"""`ring_attention`: each device keeps its queries, and the blocks of keys and values go round."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tilemax.kernels.attention import arguments, functions, schedule
from tilemax.kernels.attention.arguments import Keywords
from tilemax.kernels.attention.operation import Attention
from tilemax.kernels.attention.problem import Cotangents, Problem, Rows, output_gain
from tilemax.kernels.attention.route import Route
from tilemax.kernels.attention.variants import Variant
from tilemax.kernels.runtime import sharding
from tilemax.kernels.runtime.debugging import opaque
from tilemax.kernels.runtime.operation import Arrays
from tilemax.kernels.tile.online import OnlineSoftmax, origin

Array = jax.Array


@opaque
def ring_attention(
    q: jax.typing.ArrayLike,
    k: jax.typing.ArrayLike,
    v: jax.typing.ArrayLike,
    *,
    axis_name: str | tuple[str, ...],
    mask: Any = None,
    bias: Any = None,
    score: Any = None,
    scale: Any = None,
    soft_cap: Any = None,
    sinks: Any = None,
    variant: Variant | None = None,
    q_positions: Any = None,
    kv_positions: Any = None,
    dropout_rate: float = 0.0,
    dropout_key: Any = None,
    dropout_broadcast: bool = False,
    precision: Any = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """This device's rows of `attention` over a sequence that `shard_map` has split along `axis_name`.

    `q`, `k`, `v`, positions, segment ids and `masks.valid` are this device's part. A bias or a boolean mask has this
    device's queries and all the keys, (*B, H, T, devices * S); one without a query axis may have only its keys.

    `ix.q` and `ix.kv` count along the whole sequence, so the arrays that callbacks index with them must be whole.
    Positions default to those indices. Pass positions for any other split, such as a zigzag.
    """
    q, k, v = arguments.checked_arrays(q, k, v)
    axes = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    manual = jax.sharding.get_abstract_mesh().manual_axes
    if not axes or not set(axes) <= set(manual):
        raise ValueError(f"axis_name must be among the axes of an enclosing shard_map, {manual}, got {axis_name!r}")
    if axes != tuple(axis for axis in manual if axis in axes):
        raise ValueError(f"axis_name must list its axes once each in the mesh's order, {manual}, got {axis_name!r}")
    devices, device = lax.axis_size(axes), lax.axis_index(axes)
    if k.shape[-3] == 1 and devices > 1:
        raise ValueError(
            f"k must have at least 2 keys on each device, got shape {k.shape}: gather it, and use attention"
        )
    q_indices, kv_indices = (device * x.shape[-3] + jnp.arange(x.shape[-3], dtype=jnp.int32) for x in (q, k))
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
        q_indices=q_indices,
        kv_indices=kv_indices,
        key_shards=devices,
    )
    q, _ = sharding.vary_alike([q, device])
    step, inputs = functions.prepare("ring_attention", (q, k, v), keywords, precision, backend)
    results = functions.run(Ring(**vars(step), axes=axes) if devices > 1 else step, inputs)
    out, lse = arguments.unless_positions_overflow(results, q_positions=q_positions, kv_positions=kv_positions)
    return (out.astype(q.dtype), lse) if return_lse else out.astype(q.dtype)


def _unless_hidden(problem: Problem, work: Callable[[Any], Any], state: Any) -> Any:
    if problem.mask is None:
        return work(state)
    return lax.cond(schedule.in_use(problem.mask, problem.lengths, 0).any(), work, lambda state: state, state)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ring(Attention):
    axes: tuple[str, ...]

    def attend(self, problem: Problem) -> tuple[Array, Array, Array]:
        def add(step: Problem, state: Any) -> Any:
            (weighted, maximum, total), (out, own_maximum, own_total) = state, Attention.attend(self, step)
            highest = jnp.maximum(maximum, own_maximum)
            old, new = (jnp.exp((x - origin(highest)) * self.rules.factor) for x in (maximum, own_maximum))
            new *= own_total
            return weighted * _per_query(old) + out * _per_query(new), highest, total * old + new

        def step(step: Problem, first: Array, state: Any) -> Any:
            return _unless_hidden(step, lambda state: add(step, state), state), {}

        zeros = jnp.zeros((*problem.batch_shape, problem.heads, problem.lengths[0]), problem.dtype)
        start = jnp.zeros((*problem.q.shape[:-1], problem.v.shape[-1]), problem.dtype), zeros - jnp.inf, zeros
        (weighted, maximum, total), _ = Route.of(problem, self.axes).fold(step, start, {})
        sinks = None if problem.sinks is None else problem.sinks[..., None]
        # Each step's output has dropout's gain in it already.
        gain = output_gain(dataclasses.replace(self.rules, dropout_gain=1.0), OnlineSoftmax(maximum, total), sinks)
        return (weighted * _per_query(gain)).astype(problem.q.dtype), maximum, total

    def pull(self, problem: Problem, rows: Rows, d_out: Array, operands: Sequence[int]) -> Cotangents:
        rows = rows._replace(expected_sum=None)  # No step sees all the keys.
        route, numbers = Route.of(problem, self.axes), [0, 1, *(2 + i for i in operands)]
        travelling = {i: _zeros(route.arrays[i]) for i in numbers if i in route.travelling}
        staying = {i: _zeros(route.arrays[i]) for i in numbers if i not in route.travelling}

        def add(step: Problem, first: Array, state: Any) -> Any:
            (per_query, sums), own = state, Attention.pull(self, step, rows, d_out, operands)
            parts = {i: x.astype(sums[i].dtype) for i, x in zip(numbers, (own.k, own.v, *own.operands), strict=True)}
            for i, part in parts.items():
                if i in route.spanning:
                    parts[i] = lax.dynamic_update_slice_in_dim(sums[i], part, first, route.spanning[i])
                elif i not in route.travelling:
                    parts[i] = sums[i] + part
            return jax.tree.map(jnp.add, per_query, (own.q, own.row_sums)), parts

        def step(step: Problem, first: Array, state: Any) -> Any:
            per_query, sums = _unless_hidden(
                step, functools.partial(add, step, first), (state[0], state[1] | travelling)
            )
            return (per_query, {i: sums[i] for i in staying}), {i: sums[i] for i in travelling}

        zeros = _zeros(problem.q), _zeros(rows.delta) if self.rules.corrected else None
        ((dq, row_sums), sums), travelled = route.fold(step, (zeros, staying), travelling)
        sums |= route.pass_on({i: x.astype(route.arrays[i].dtype) for i, x in travelled.items()})
        return Cotangents(dq, sums[0], sums[1], [sums[i] for i in numbers[2:]], row_sums)

    def plain(self, inputs: Arrays) -> Arrays:
        """Forward mode and higher derivatives gather the keys."""
        route, first = Route.of(Problem.of(self.rules, inputs), self.axes), self.rules.first_operand
        k, v, *operands = (
            lax.all_gather(x, self.axes, axis=route.travelling[i], tiled=True) if i in route.travelling else x
            for i, x in enumerate(route.arrays)
        )
        return super().plain((inputs[0], k, v, *inputs[3:first], *operands))


def _zeros(like: Array) -> Array:
    return jnp.zeros(like.shape, jnp.promote_types(like.dtype, jnp.float32))


def _per_query(statistic: Array) -> Array:
    """From (*B, H, T) to what multiplies an output."""
    return jnp.swapaxes(statistic, -1, -2)[..., None]
