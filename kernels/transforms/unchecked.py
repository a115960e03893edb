"""Runs plain JAX inside a checked `shard_map`, although its values' types do not say which mesh axes they vary over.

A callback's program is traced once, for no mesh, and loops start from constants. So such code runs
as one primitive, with the checks off inside. That is sound, as all its arguments and results vary
over the same axes.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from tilemax.kernels.transforms import sharding

Function = Callable[..., Sequence[jax.Array]]


def call(fn: Function, arrays: Sequence[Any]) -> Sequence[jax.Array]:
    """`fn(*arrays)`, whose results are floating.

    It can be differentiated and mapped any number of times.
    """
    if jax.typeof(arrays[0]).manual_axis_type.empty:
        return fn(*arrays)
    avals = [*map(jax.typeof, arrays)]
    with sharding.unchecked(avals), sharding.outside_vmap(avals):
        jaxpr = jax.make_jaxpr(fn)(*map(sharding.without_variation, avals))
    return _unchecked_p.bind(*arrays, jaxpr=jaxpr)


def _of_some(jaxpr: Any, fixed: Sequence[Any], numbers: Sequence[int]) -> Function:
    """The jaxpr as a function of the arguments with these numbers.

    `fixed` has the others, in order.
    """

    def fn(*values: jax.Array) -> Sequence[jax.Array]:
        given, rest = dict(zip(numbers, values, strict=True)), iter(fixed)
        return core.jaxpr_as_fun(jaxpr)(
            *(given[i] if i in given else next(rest) for i in range(len(jaxpr.in_avals)))
        )

    return fn


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: Any) -> Any:
    moving = [i for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)]

    def push(*arrays: jax.Array) -> Sequence[jax.Array]:
        fixed = [x for i, x in enumerate(arrays[: len(primals)]) if i not in moving]
        return jax.jvp(
            _of_some(jaxpr, fixed, moving), tuple(arrays[i] for i in moving), arrays[len(primals) :]
        )[1]

    return _unchecked_p.bind(*primals, jaxpr=jaxpr), call(
        push, [*primals, *(tangents[i] for i in moving)]
    )


def _transpose(cotangents: Sequence[Any], *args: Any, jaxpr: Any) -> list[Any]:
    linear = [i for i, x in enumerate(args) if ad.is_undefined_primal(x)]
    fixed = [x for i, x in enumerate(args) if i not in linear]
    given = {i: x for i, x in enumerate(cotangents) if not isinstance(x, ad.Zero)}

    def pull(*arrays: jax.Array) -> Sequence[jax.Array]:
        fn = _of_some(jaxpr, arrays[: len(fixed)], linear)
        zeros = (jnp.zeros_like(sharding.without_variation(args[i].aval)) for i in linear)
        return jax.vjp(
            lambda *values: tuple(x for i, x in enumerate(fn(*values)) if i in given), *zeros
        )[1](arrays[len(fixed) :])

    pulled = dict(zip(linear, call(pull, [*fixed, *given.values()]), strict=True)) if given else {}
    return [pulled.get(i) for i in range(len(args))]


def _batch(args: Sequence[Any], dims: Sequence[int | None], *, jaxpr: Any) -> Any:
    results = call(jax.vmap(core.jaxpr_as_fun(jaxpr), tuple(dims)), args)
    return results, [0] * len(results)


def lower(ctx: Any, *args: Any, jaxpr: Any) -> Any:
    with sharding.unchecked(ctx.avals_in):
        inner = ctx.replace(avals_in=jaxpr.in_avals, avals_out=jaxpr.out_avals)
        return mlir.lower_fun(core.jaxpr_as_fun(jaxpr))(inner, *args)


_unchecked_p = core.Primitive("tilemax_unchecked")
_unchecked_p.multiple_results = True
_unchecked_p.def_abstract_eval(
    lambda *avals, jaxpr: [sharding.varying_as(x, avals[0]) for x in jaxpr.out_avals]
)
_unchecked_p.def_impl(
    lambda *arrays, jaxpr: jax.jit(functools.partial(_unchecked_p.bind, jaxpr=jaxpr))(*arrays)
)
mlir.register_lowering(_unchecked_p, lower)
ad.primitive_jvps[_unchecked_p] = _jvp
ad.primitive_transposes[_unchecked_p] = _transpose
batching.primitive_batchers[_unchecked_p] = _batch
