"""Evaluates a kernel's jaxpr: control flow, scratch memory and the order in which warpgroups run."""

import inspect
from collections.abc import Generator, Sequence
from typing import Any

import numpy as np
from jax._src import source_info_util
from jax.extend import core

from tilemax.kernels.runtime.interpreter import accesses, arithmetic, matrices, synchronisation
from tilemax.kernels.runtime.interpreter.machine import Buffer, Cluster, KernelFault, Warpgroup

# Yields whenever its warpgroup is blocked, and returns the jaxpr's results.
Coroutine = Generator[None, None, Sequence[Any]]
_EFFECTS = accesses.RULES | matrices.RULES | synchronisation.RULES


def run(jaxpr: Any, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    """Evaluates the jaxpr around a kernel launch."""
    with np.errstate(all="ignore"):
        try:
            next(_evaluate(None, jaxpr, [*map(np.asarray, jaxpr.consts), *arrays]))
        except StopIteration as finished:
            return finished.value
    raise AssertionError("only code inside a kernel can block")


def _evaluate(warpgroup: Any, jaxpr: Any, args: Sequence[Any]) -> Coroutine:
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], args, strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [_literal(x) if isinstance(x, core.Literal) else values[x] for x in atoms]

    for eqn in jaxpr.eqns:
        # JAX 0.11 leaves the suffix in the name of set_max_registers_p.
        name, operands = eqn.primitive.name.removesuffix("_p"), read(eqn.invars)
        if name in arithmetic.RULES:
            results = [arithmetic.evaluate(eqn, operands)]
        elif name in _EFFECTS:
            warpgroup.source = eqn.source_info
            results = _EFFECTS[name](warpgroup, *operands, **eqn.params) or []
        elif name in _STRUCTURES:
            results = _STRUCTURES[name](warpgroup, *operands, **eqn.params)
        else:
            raise NotImplementedError(f"the interpreter has no rule for {name}")
        if inspect.isgenerator(results):
            results = (yield from results) or []
        values.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _literal(atom: Any) -> np.ndarray:
    return np.asarray(atom.val, atom.aval.dtype)


def _launch(_: None, *args: Any, meshes: Any, jaxprs: Any, out_avals: Any, **params: Any) -> list[np.ndarray]:
    (mesh,), (jaxpr,) = meshes, jaxprs
    outputs = [Buffer.uninitialized(aval) for aval in out_avals]
    refs = [x if isinstance(x, Buffer) else Buffer(x) for x in args] + outputs
    for position in np.ndindex(mesh.grid):
        cluster = Cluster(int(np.prod(mesh.cluster)), mesh.num_threads)
        warpgroups = []
        for block, index in np.ndindex(cluster.blocks, cluster.warpgroups):
            axes: Any = dict(zip(mesh.grid_names, position, strict=True)) | dict.fromkeys(mesh.cluster_names, block)
            warpgroups.append(Warpgroup(cluster, block, index, axes | {mesh.thread_name: index}))
        _take_turns(cluster, {warpgroup: _evaluate(warpgroup, jaxpr, refs) for warpgroup in warpgroups})
    return [output.array for output in outputs]


def _take_turns(cluster: Cluster, running: dict[Warpgroup, Coroutine]) -> None:
    """Runs each warpgroup until it blocks, which takes every one as far ahead of the others as it can get."""
    while running:
        before = cluster.arrivals, len(running)
        for warpgroup, coroutine in list(running.items()):
            try:
                next(coroutine)
            except StopIteration:
                del running[warpgroup]
        if (cluster.arrivals, len(running)) == before:
            places = (f"{x} at {source_info_util.summarize(x.source, num_frames=2)}" for x in running)
            raise KernelFault("DEADLOCK: every warpgroup waits:\n  " + "\n  ".join(places))


def _run_scoped(warpgroup: Warpgroup, *args: Any, jaxpr: Any, **params: Any) -> Coroutine:
    variables = [*jaxpr.constvars, *jaxpr.invars][len(args) :]
    return _evaluate(warpgroup, jaxpr, [*args, *(warpgroup.cluster.scratch(x, warpgroup.block) for x in variables)])


def _cond(warpgroup: Warpgroup, index: Any, *args: Any, branches: Any) -> Coroutine:
    return _evaluate(warpgroup, branches[int(index)], args)


def _while(
    warpgroup: Warpgroup, *args: Any, cond_jaxpr: Any, body_jaxpr: Any, cond_nconsts: int, body_nconsts: int
) -> Coroutine:
    cond_consts, body_consts = args[:cond_nconsts], args[cond_nconsts : cond_nconsts + body_nconsts]
    carry: Sequence[Any] = args[cond_nconsts + body_nconsts :]
    while (yield from _evaluate(warpgroup, cond_jaxpr, [*cond_consts, *carry]))[0]:
        carry = yield from _evaluate(warpgroup, body_jaxpr, [*body_consts, *carry])
    return carry


def _scan(warpgroup: Warpgroup, *args: Any, jaxpr: Any, length: int, **params: Any) -> Coroutine:
    """Kernels scan only as `fori_loop` does: over constants and a carry."""
    constants = len(args) - len(jaxpr.out_avals)
    carry: Sequence[Any] = args[constants:]
    for _ in range(length):
        carry = yield from _evaluate(warpgroup, jaxpr, [*args[:constants], *carry])
    return carry


_STRUCTURES: dict[str, Any] = {
    "mpmd_map": _launch,
    "run_scoped": _run_scoped,
    "cond": _cond,
    "while": _while,
    "scan": _scan,
    "jit": lambda warpgroup, *args, jaxpr, **params: _evaluate(warpgroup, jaxpr, args),
    "custom_jvp_call": lambda warpgroup, *args, call_jaxpr, **params: _evaluate(warpgroup, call_jaxpr, args),
    "custom_vmap_call": lambda warpgroup, *args, call, **params: _evaluate(warpgroup, call, args),
    "new_ref": lambda warpgroup, initial, **params: [Buffer(np.array(initial, order="C"))],
    "freeze": lambda warpgroup, buffer: [buffer.array],
    "axis_index": lambda warpgroup, axis_name: [np.int32(warpgroup.axes[axis_name])],
    "optimization_barrier": lambda warpgroup, *args: args,
}
