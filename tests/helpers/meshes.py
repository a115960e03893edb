"""Runs a call on four devices, in each of JAX's ways of sharding it, and reads the program."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

import tilemax
from tests.helpers.attention import assert_close, quick_jit
from tests.helpers.sharded_rows import collectives
from tilemax import reference

_TYPES = {
    "explicit": (AxisType.Explicit, AxisType.Explicit),
    "auto": (AxisType.Auto, AxisType.Auto),
    "mixed": (AxisType.Explicit, AxisType.Auto),
}


def mesh(kind, shape=(2, 2), names=("data", "model")):
    """Kind "plain" has automatic axes and no context; "unseen" shows only in `in_shardings`."""
    devices = np.reshape(jax.devices()[: np.prod(shape)], shape)
    return Mesh(devices, names, axis_types=_TYPES.get(kind, _TYPES["auto"]))


def entered(kind, mesh):
    return jax.set_mesh(mesh) if kind in _TYPES else contextlib.nullcontext()


def run(fn, arrays, specs, kind, shape=(2, 2), names=("data", "model")):
    """`fn(*arrays)`, and the kind and size of each collective in its program."""
    devices = mesh(kind, shape, names)
    shardings = tuple(NamedSharding(devices, spec) for spec in specs)
    with entered(kind, devices):
        placed = arrays if kind == "unseen" else jax.device_put(tuple(arrays), shardings)
        program = quick_jit(fn, in_shardings=shardings).lower(*placed).compile()
        return program(*placed), collectives(program)


def _cotangent(x):
    phases = np.array(np.arange(x.shape[-1]) % 7, x.dtype, ndmin=x.ndim)
    return jnp.cos(jnp.nan_to_num(x, neginf=0) + phases)


def with_gradients(fn):
    """For the floating arrays, and cotangents that are sharded as the results are."""

    def both(*arrays):
        floating = {i: x for i, x in enumerate(arrays) if jnp.issubdtype(x.dtype, np.floating)}
        fixed = dict(enumerate(arrays))
        results, vjp = jax.vjp(lambda moving: fn(*(fixed | moving).values()), floating)
        return results, vjp(jax.tree.map(_cotangent, results))

    return both


def agree(call, backend, arrays, specs, kind, *, gradients=True, wrap=lambda f: f, **layout):
    """`call(library, *arrays)` is the reference's on one device. Returns the collectives."""
    complete = with_gradients if gradients else lambda f: f
    expected = quick_jit(complete(functools.partial(call, reference)))(*arrays)
    with tilemax.use_backend(backend):
        on_tilemax = complete(wrap(functools.partial(call, tilemax)))
        ours, moved = run(on_tilemax, arrays, specs, kind, **layout)
    assert_close(ours, expected, 2e-5 if arrays[0].dtype == np.float32 else 4e-3)
    return moved


def kinds(moved):
    return {kind for kind, _ in moved}
