"""The functions of NVIDIA's maths library, inside a kernel. They are longer than `registers`' approximate ones."""

import functools
from collections.abc import Callable

import jax
from jax import lax
from jax._src.lib.mlir import ir
from jax._src.lib.mlir.dialects import llvm
from jax._src.lib.mlir.dialects import math as math_dialect

from tilemax.kernels.runtime import intrinsics

_OTHER_NAMES = {"clz": "ctlz", "population_count": "ctpop", "pow": "powf"}


def function(name: str) -> Callable[..., jax.Array]:
    """`lax`'s function of that name, for arguments of one dtype, which has 32 or 64 bits."""
    return functools.partial(_library_p.bind, name=name)


def _remainder(a: ir.Value, b: ir.Value) -> ir.Value:
    """MLIR has no operation that Mosaic lowers to this function."""
    name, module = (
        "__nv_fmodf" if isinstance(a.type, ir.F32Type) else "__nv_fmod",
        ir.InsertionPoint.current.block.owner,
    )
    while module.operation.name != "builtin.module":
        module = module.operation.parent
    if name not in ir.SymbolTable(module):
        with ir.InsertionPoint.at_block_begin(module.regions[0].blocks[0]):
            llvm.LLVMFuncOp(name, ir.TypeAttr.get(ir.Type.parse(f"!llvm.func<{a.type} ({a.type}, {a.type})>")))
    return llvm.call(a.type, [a, b], [], [], callee=name)


def _lower(ctx: intrinsics.Context, *args: intrinsics.Fragments, name: str) -> intrinsics.Fragments:
    emit = _remainder if name == "rem" else getattr(math_dialect, _OTHER_NAMES.get(name, name))
    return intrinsics.scalarwise(emit, args, ctx.avals_out[0].dtype)


_library_p = intrinsics.pure("library", lambda *args, name: getattr(lax, name)(*args), _lower, portable=False)
