"""Replays traced code without the mesh under which it was traced.

A callback is traced in its caller's context, but later runs on shards and inside kernels, under
another mesh or none.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend import core, linear_util
from jax.typing import ArrayLike

from tilemax.kernels.transforms import sharding

_CASTS = frozenset({"pvary", "reshard", "sharding_constraint"})
# These parameters are functions that trace a custom derivative's jaxpr when it is needed.
_THUNKS = frozenset({"jvp_jaxpr_fun", "fwd_jaxpr_thunk"})


def type_of(aval: ShapedArray) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def value(x: ArrayLike) -> ArrayLike:
    """Returns a constant without the mesh that its type carries, and a tracer unchanged."""
    aval = jax.typeof(x)
    if isinstance(x, jax.core.Tracer) or aval.sharding.mesh.empty:
        return x
    return np.asarray(x, aval.dtype)


def types(*atoms: core.Var | core.Literal) -> list[ShapedArray]:
    """Returns the types of those `atoms` that are arrays."""
    return sharding.shaped(atom.aval for atom in atoms)


def bind(eqn: core.JaxprEqn, args: Sequence[ArrayLike]) -> Sequence[ArrayLike]:
    """Evaluates an equation on arguments that have no mesh, and strips any from its parameters."""
    params = eqn.params
    args = [*map(value, args)]
    if eqn.primitive.name in _CASTS:
        return args
    if avals := [x for x in types(*eqn.invars, *eqn.outvars) if not x.sharding.mesh.empty]:
        if eqn.primitive.name == "jit":
            return _evaluate(params["jaxpr"], params["jaxpr"].consts, *args)
        params = {
            name: _thunk(x, avals) if name in _THUNKS else _parameter(x)
            for name, x in params.items()
        }
        if "bwd" in params:
            params["bwd"] = _without_type_checks(params["bwd"])
    results = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(params))
    return results if eqn.primitive.multiple_results else [results]


def _evaluate(jaxpr: core.Jaxpr, consts: Sequence[ArrayLike], *args: ArrayLike) -> list[ArrayLike]:
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(atoms: Sequence[core.Var | core.Literal]) -> list[ArrayLike]:
        return [value(x.val) if isinstance(x, core.Literal) else known[x] for x in atoms]

    for eqn in jaxpr.eqns:
        known.update(zip(eqn.outvars, bind(eqn, read(eqn.invars)), strict=True))
    return read(jaxpr.outvars)


def _retraced(jaxpr: core.Jaxpr, consts: Sequence[ArrayLike]) -> core.Jaxpr:
    replay = functools.partial(_evaluate, jaxpr, consts)
    return jax.make_jaxpr(replay)(*map(type_of, types(*jaxpr.invars)))


def _parameter(x: object) -> object:
    if isinstance(x, core.Jaxpr):
        return _retraced(x, x.consts)
    if type(x) is tuple:
        return tuple(map(_parameter, x))
    return None if isinstance(x, jax.NamedSharding) else x


def _thunk(thunk: linear_util.WrappedFun, avals: Sequence[ShapedArray]) -> linear_util.WrappedFun:
    from tilemax.kernels.jax_internals import meshes

    mesh = avals[0].sharding.mesh
    varies = not all(aval.manual_axis_type.empty for aval in avals)
    manual = [(axis, mesh.shape[axis]) for axis in mesh.manual_axes]

    def meshless(*flags: bool) -> tuple[object, ...]:
        with sharding.on_one_device():
            # The rule is traced only now, but must see the types that its function saw.
            with (
                jax.sharding.use_abstract_mesh(mesh),
                meshes.check_variation(varies),
                meshes.extend_axis_env_nd(manual),
            ):
                jaxpr, consts, *rest = thunk.call_wrapped(*flags)
            jaxpr = _retraced(jaxpr, consts)
        return jaxpr, jaxpr.consts, *rest

    return linear_util.wrap_init(meshless, debug_info=thunk.debug_info)


@linear_util.transformation2
def _without_type_checks[Result](bwd: Callable[..., Result], *args: object) -> Result:
    """Runs a custom VJP without JAX's check of its results, which expects the original mesh."""
    from tilemax.kernels.jax_internals import meshes

    with meshes.disable_bwd_checks(True):
        return bwd(*args)
