"""Replays traced code with no trace left of the mesh that it was traced under.

A callback is traced in its caller's context, and then runs on shards and inside kernels, under
other meshes or none.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core, linear_util

from tilemax.kernels.transforms import sharding

_CASTS = frozenset({"pvary", "reshard", "sharding_constraint"})
# What gives the jaxpr of a custom derivative, with its constants, when that is asked for.
_THUNKS = frozenset({"jvp_jaxpr_fun", "fwd_jaxpr_thunk"})


def type_of(aval: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def value(x: Any) -> Any:
    """Even a literal remembers its mesh."""
    aval = jax.typeof(x)
    return (
        x
        if isinstance(x, jax.core.Tracer) or aval.sharding.mesh.empty
        else np.asarray(x, aval.dtype)
    )


def bind(eqn: Any, args: Sequence[Any]) -> Sequence[Any]:
    """An equation's results, for arguments that have no mesh."""
    params, args = eqn.params, [*map(value, args)]
    if eqn.primitive.name in _CASTS:
        return args
    if avals := [
        atom.aval for atom in (*eqn.invars, *eqn.outvars) if not atom.aval.sharding.mesh.empty
    ]:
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


def _evaluate(jaxpr: Any, consts: Sequence[Any], *args: Any) -> list[Any]:
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [
            value(atom.val) if isinstance(atom, core.Literal) else known[atom] for atom in atoms
        ]

    for eqn in jaxpr.eqns:
        known.update(zip(eqn.outvars, bind(eqn, read(eqn.invars)), strict=True))
    return read(jaxpr.outvars)


def _retraced(jaxpr: Any, consts: Sequence[Any]) -> Any:
    return jax.make_jaxpr(functools.partial(_evaluate, jaxpr, consts))(
        *(type_of(x.aval) for x in jaxpr.invars)
    )


def _parameter(x: Any) -> Any:
    if isinstance(x, core.Jaxpr):
        return _retraced(x, x.consts)
    if type(x) is tuple:
        return tuple(map(_parameter, x))
    return None if isinstance(x, jax.NamedSharding) else x


def _thunk(thunk: Any, avals: Sequence[Any]) -> Any:
    from tilemax.kernels.jax_internals import meshes

    mesh, varies = avals[0].sharding.mesh, not all(aval.manual_axis_type.empty for aval in avals)
    manual = [(axis, mesh.shape[axis]) for axis in mesh.manual_axes]

    def meshless(*flags: Any) -> Any:
        with sharding.on_one_device():
            # The rule is traced only now, but on the types that the function was.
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
def _without_type_checks(bwd: Any, *args: Any) -> Any:
    """A custom VJP compares its results with the types that it first saw."""
    from tilemax.kernels.jax_internals import meshes

    with meshes.disable_bwd_checks(True):
        return bwd(*args)
