"""Adds primitives to Pallas's Mosaic GPU lowering.

Our kernels are lowered with Lane semantics, where each value in a lowering rule is a `FragmentedArray`: one thread's
registers, with a layout that says which elements they hold.
"""

import collections
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src.lib.mlir import ir
from jax._src.lib.mlir.dialects import arith, llvm, vector
from jax._src.pallas.mosaic_gpu import core as gpu_core
from jax._src.pallas.mosaic_gpu import lowering
from jax._src.state import types as state_types
from jax.experimental.mosaic import gpu as mgpu
from jax.extend import core
from jax.interpreters import mlir

Rule = Callable[..., Any]
Context = lowering.LoweringRuleContext
Fragments = mgpu.FragmentedArray


def pure(name: str, meaning: Rule, lower: Rule, *, portable: bool = True) -> core.Primitive:
    """A primitive that is `meaning`, in `jnp`, outside a compiled kernel, and `lower` inside one of ours.

    A `portable` one is also `meaning` in kernels that leave layouts to Mosaic, as users' kernels do by default.
    """
    primitive = core.Primitive(f"tilemax_{name}")

    def abstract(*avals: Any, **params: Any) -> Any:
        return jax.make_jaxpr(lambda *args: meaning(*args, **params))(*avals).out_avals[0]

    primitive.def_impl(meaning)
    primitive.def_abstract_eval(abstract)
    mlir.register_lowering(primitive, mlir.lower_fun(meaning, multiple_results=False))
    _register(primitive, lower)
    if portable:
        lowering.register_lowering_rule(primitive, mgpu.LoweringSemantics.Warpgroup)(lowering._lower_fun(meaning))
    return primitive


def effectful(
    name: str, results: Rule, lower: Rule, *, reads: Sequence[int] = (), writes: Sequence[int] = ()
) -> core.Primitive:
    """A primitive that touches memory. `interpreter.py` gives it its meaning on a CPU."""
    primitive = core.Primitive(f"tilemax_{name}")
    primitive.multiple_results = True

    def abstract(*avals: Any, **params: Any) -> Any:
        refs = {i for i, aval in enumerate(avals) if isinstance(aval, state_types.AbstractRef)}
        effects = {
            gpu_core._memory_effect,
            *(state_types.ReadEffect(i) for i in refs.intersection(reads)),
            *(state_types.WriteEffect(i) for i in refs.intersection(writes)),
        }
        return [jax.core.ShapedArray(x.shape, x.dtype) for x in results(*avals, **params)], effects

    primitive.def_effectful_abstract_eval(abstract)
    _register(primitive, lower)
    return primitive


def no_results(*avals: Any, **params: Any) -> list[Any]:
    return []


def _register(primitive: core.Primitive, lower: Rule) -> None:
    def rule(ctx: Any, *args: Any, **params: Any) -> Any:
        def wrapped(arg: Any, aval: Any) -> Any:
            if isinstance(aval, state_types.AbstractRef) or isinstance(arg, mgpu.WGMMAAccumulator):
                return arg
            return lowering._ensure_fa(arg, aval.dtype)

        return lower(ctx, *map(wrapped, args, ctx.avals_in), **params)

    lowering.register_lowering_rule(primitive, mgpu.LoweringSemantics.Lane)(rule)


def integer(bits: int) -> Any:
    return ir.IntegerType.get_signless(bits)


def constant(value: int, bits: int = 32) -> Any:
    return arith.constant(integer(bits), value)


def pinned(value: Any) -> Any:
    """An int32 that LLVM cannot see through.

    It lifts every invariant out of a loop, such as each of a tile's addresses, however many registers that takes. What
    is computed from a pinned value stays where it is.
    """
    return llvm.inline_asm(value.type, [value], "mov.b32 $0, $1;", "=r,r", has_side_effects=True)


def with_pinned_threads(lower: Rule) -> Rule:
    """Has a lowering rule, and what it calls of Mosaic's, compute each thread's offsets where they are used.

    They start from a shuffle that moves nothing, which neither LLVM nor ptxas lifts out of a loop.
    """

    def rule(*args: Any, **params: Any) -> Any:
        index = arith.index_castui(ir.IndexType.get(), mgpu.utils.shfl_bfly(mgpu.utils.thread_idx(), 0))
        results = lower(*args, **params)
        for op in itertools.dropwhile(lambda op: op != index.owner, index.owner.operation.block.operations):
            if op.name == "gpu.thread_id" and str(op.dimension).endswith("x>"):
                op.result.replace_all_uses_with(index)
        return results

    return rule


def element(array: Any, register: tuple[int, ...], lane: int) -> Any:
    """One scalar of a fragmented array. A splat has the same one everywhere."""
    if isinstance(array.layout, mgpu.WGSplatFragLayout):
        return array.registers.item()
    return extract(array.registers[register], lane)


def extract(register: Any, lane: int) -> Any:
    return vector.extract(register, dynamic_position=[], static_position=ir.DenseI64ArrayAttr.get([lane]))


def pack(scalars: Sequence[Any]) -> Any:
    return vector.from_elements(ir.VectorType.get((len(scalars),), scalars[0].type), list(scalars))


def vector_length(array: Any) -> int:
    return ir.VectorType(array.registers.flat[0].type).shape[0]


def grouped_by_position(array: Any, axes: Sequence[int]) -> list[list[tuple[tuple[int, ...], int]]]:
    """A thread's (register, lane) pairs, grouped and ordered by their position along `axes`."""
    layout, groups = array.layout, collections.defaultdict(list)
    steps = [steps_along(array, axis) for axis in axes]
    for at, lane in itertools.product(np.ndindex(array.registers.shape), range(layout.vector_length)):
        groups[tuple(np.dot(at, step) + lane * step[layout.vector_dim] for step in steps)].append((at, lane))
    return [groups[position] for position in sorted(groups)]


def steps_along(array: Any, axis: int) -> tuple[int, ...]:
    """How far a step along each dimension of a tiled layout moves along an axis of the array."""
    return array.layout.tiling.tile_strides(tuple(int(d == axis) for d in range(len(array.shape))))


def build(like: Any, dtype: Any, register_at: Callable[[tuple[int, ...]], Any]) -> Any:
    """A fragmented array with the shape and layout of `like`."""
    registers = np.empty(like.registers.shape, object)
    for index in np.ndindex(registers.shape):
        registers[index] = register_at(index)
    return mgpu.FragmentedArray(_registers=registers, _layout=like.layout, _is_signed=mgpu.utils.is_signed(dtype))


def scalarwise(function: Rule, arrays: Sequence[Any], dtype: Any) -> Any:
    """Applies a function of scalar IR values to each element of arrays that are splats or share a layout."""
    tiled = [array for array in arrays if not isinstance(array.layout, mgpu.WGSplatFragLayout)]
    if not tiled:
        shape = max((array.shape for array in arrays), key=len)
        result = function(*(array.registers.item() for array in arrays))
        return mgpu.FragmentedArray.splat(result, shape, is_signed=mgpu.utils.is_signed(dtype))
    lanes = range(vector_length(tiled[0]))
    return build(tiled[0], dtype, lambda at: pack([function(*(element(x, at, i) for x in arrays)) for i in lanes]))


def ptx(
    code: str, constraints: str, operands: Sequence[Any], results: Sequence[Any] = (), *, pure: bool = False
) -> Any:
    """Inline PTX, returning a list of values. Unless `pure`, it keeps its place among memory accesses and branches."""
    if not pure:
        constraints = ",".join(filter(None, (constraints, "~{memory}")))
    if len(results) == 1:
        return [llvm.inline_asm(results[0], operands, code, constraints, has_side_effects=not pure)]
    result_type = llvm.StructType.get_literal(results) if results else ir.Type.parse("!llvm.void")
    value = llvm.inline_asm(result_type, operands, code, constraints, has_side_effects=not pure, convergent=not pure)
    return [llvm.extractvalue(kind, value, [i]) for i, kind in enumerate(results)]
