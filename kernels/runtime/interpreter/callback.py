"""The primitive that carries a kernel to the host."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import callback
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend import core
from jax.interpreters import mlir

from tilemax.kernels.runtime.interpreter import evaluator


def call(kernel: Callable[..., Sequence[jax.Array]], arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """`kernel(*arrays, interpret=...)`, run on the host."""
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        jaxpr = jax.make_jaxpr(functools.partial(kernel, interpret=plgpu.InterpretGPUParams()))(*shapes)
    return _interpret_p.bind(*arrays, kernel=jaxpr)


def _on_host(*arrays: Any, kernel: Any) -> Sequence[np.ndarray]:
    return evaluator.run(kernel, [np.ascontiguousarray(x).reshape(x.shape) for x in arrays])


def _lower(ctx: Any, *args: Any, kernel: Any) -> Any:
    sharding = callback._callback_op_sharding(ctx.module_context.axis_context, None, ctx.avals_out)
    function = functools.partial(_on_host, kernel=kernel)
    return callback.emit_python_callback(
        ctx, function, None, args, ctx.avals_in, ctx.avals_out, has_side_effect=False, sharding=sharding
    )[0]


def _results(*avals: Any, kernel: Any) -> list[Any]:
    return [jax.core.ShapedArray(x.shape, x.dtype) for x in kernel.out_avals]


_interpret_p = core.Primitive("tilemax_interpret")
_interpret_p.multiple_results = True
_interpret_p.def_impl(lambda *arrays, kernel: [jnp.asarray(x) for x in _on_host(*arrays, kernel=kernel)])
_interpret_p.def_abstract_eval(_results)
mlir.register_lowering(_interpret_p, _lower, cacheable=False)
