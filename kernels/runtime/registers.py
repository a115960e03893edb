"""Operations on tiles in registers that Pallas lacks. Each also works on ordinary arrays."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src.lib.mlir import ir
from jax._src.lib.mlir.dialects import arith, llvm
from jax._src.lib.mlir.dialects import math as math_dialect
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend import core
from jax.interpreters import ad, batching

from tilemax.kernels.runtime import intrinsics
from tilemax.kernels.runtime.intrinsics import constant


def iota(like: jax.Array, axis: int) -> jax.Array:
    """Each element's int32 index along `axis`, in the shape and register layout of `like`."""
    return _iota_p.bind(like, axis=axis % like.ndim)


def zeros(shape: tuple[int, int]) -> jax.Array:
    """A tile laid out as a matrix product is."""
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), plgpu.Layout.WGMMA)


def zeros_along(axis: int, length: int) -> jax.Array:
    """A vector with one element for each row (axis 0) or column (1) of a product."""
    return plgpu.layout_cast(jnp.zeros((length,), jnp.float32), plgpu.Layout.WGMMA.reduce(1 - axis))


def count_along(axis: int, length: int, start: jax.typing.ArrayLike = 0) -> jax.Array:
    """Such a vector that counts up from `start`, a multiple of 16. It takes one register, and constants."""
    return _count_from_p.bind(jnp.asarray(start, jnp.int32), zeros_along(axis, length))


def expand(values: jax.typing.ArrayLike, like: jax.Array, axis: int | None = None) -> jax.Array:
    """Spreads a scalar, or a vector that runs along `axis`, over the shape and register layout of `like`."""
    values = jnp.asarray(values)
    dims = () if axis is None or values.ndim == 0 else (axis,)
    return _expand_p.bind(values, like, dims=dims)


def fma(a: jax.Array, b: jax.Array, c: jax.Array) -> jax.Array:
    """`a * b + c` with one rounding in a kernel, for where the code relies on that."""
    return _fma_p.bind(a, b, c)


def rounded(x: jax.Array) -> jax.Array:
    """The same float32 values, whose last product is not fused into a sum that follows. After a product it is free."""
    return _rounded_p.bind(x)


def truncate(x: jax.Array, dtype: jax.typing.DTypeLike) -> jax.Array:
    """Floats as integers, as JAX casts them: they saturate, and NaN is 0. Mosaic's cast leaves both undefined."""
    return _truncate_p.bind(x, dtype=np.dtype(dtype))


def narrow(tile: jax.Array, dtype: Any) -> jax.Array:
    """Rounds a float32 product to 16 bits, two elements at once. LLVM would split a cast to move a select past it."""
    return _narrow_p.bind(tile, dtype=np.dtype(dtype))


def bitcast(x: jax.Array, new_dtype: jax.typing.DTypeLike) -> jax.Array:
    """To a type of the same width. Between integers, Mosaic's own bitcast would leave the old signedness in place."""
    between_integers = x.dtype.kind in "iu" and np.dtype(new_dtype).kind in "iu"
    return x.astype(new_dtype) if between_integers else lax.bitcast_convert_type(x, new_dtype)


def settle(*values: jax.Array) -> None:
    """Has these floats computed before anything that follows. ptxas orders a run of code as it likes, so this ends one.

    It branches, to a pause, on all bits being set: a NaN that no arithmetic yields. To end a run and wait for nothing,
    give it a counter.
    """
    _settle_p.bind(*values)


def multiply_high(a: jax.Array, b: jax.Array) -> jax.Array:
    """The upper half of the 64-bit product of two uint32 values. Either may be a scalar."""
    return _multiply_high_p.bind(a, b)


def add_rows_in_thread(sums: jax.Array, factors: jax.Array, tile: jax.Array) -> jax.Array:
    """`sums * factors + tile.sum(1)` for a product, with each of a row's four threads keeping a sum of its own.

    Such sums start at 0, and may only be scaled until `join_threads` makes them ordinary.
    """
    return _add_rows_p.bind(sums, factors, tile)


def join_threads(sums: jax.Array) -> jax.Array:
    return _join_threads_p.bind(sums)


def _lower_narrow(ctx: Any, tile: Any, *, dtype: np.dtype) -> Any:
    code = f"cvt.rn.{'f16' if dtype == np.float16 else 'bf16'}x2.f32 $0, $2, $1;"

    def register_at(at: tuple[int, ...]) -> Any:
        pair = [intrinsics.element(tile, at, lane) for lane in (0, 1)]
        (word,) = intrinsics.ptx(code, "=r,f,f", pair, [intrinsics.integer(32)], pure=True)
        return mgpu.utils.bitcast(word, ir.VectorType.get((2,), mgpu.utils.dtype_to_ir_type(dtype)))

    return intrinsics.build(tile, dtype, register_at)


def _lower_rounded(ctx: intrinsics.Context, x: intrinsics.Fragments) -> intrinsics.Fragments:
    """ptxas fuses the product into this sum with -0, which LLVM would drop."""

    def emit(scalar: ir.Value) -> ir.Value:
        return intrinsics.ptx("add.f32 $0, $1, 0f80000000;", "=f,f", [scalar], [scalar.type], pure=True)[0]

    return intrinsics.scalarwise(emit, [x], jnp.float32)


def _lower_truncate(ctx: intrinsics.Context, x: intrinsics.Fragments, *, dtype: np.dtype) -> intrinsics.Fragments:
    name, result = f"llvm.fpto{'s' if dtype.kind == 'i' else 'u'}i.sat", intrinsics.integer(8 * dtype.itemsize)
    return intrinsics.scalarwise(lambda scalar: llvm.call_intrinsic(result, name, [scalar], [], []), [x], dtype)


def _lower_settle(ctx: Any, *values: Any) -> Any:
    words = [mgpu.utils.bitcast(register, intrinsics.integer(32)) for x in values for register in x.registers.flat]
    code = "{ .reg .pred never; setp.eq.b32 never, $0, -1; @never nanosleep.u32 0; }"
    return intrinsics.ptx(code, "r", [functools.reduce(arith.andi, words)])


def _lower_add_rows(ctx: Any, sums: Any, factors: Any, tile: Any) -> Any:
    totals = {}
    for (place,), row in zip(*(intrinsics.grouped_by_position(x, [0]) for x in (sums, tile)), strict=True):
        first, *rest = (intrinsics.element(tile, *x) for x in row)
        start = math_dialect.fma(intrinsics.element(sums, *place), intrinsics.element(factors, *place), first)
        totals[place] = functools.reduce(arith.addf, rest, start)
    return intrinsics.build(sums, jnp.float32, lambda at: intrinsics.pack([totals[at, 0]]))


def _lower_join_threads(ctx: Any, sums: Any) -> Any:
    def join(x: Any) -> Any:
        return functools.reduce(lambda x, distance: arith.addf(x, mgpu.utils.shfl_bfly(x, distance)), (1, 2), x)

    return intrinsics.scalarwise(join, [sums], jnp.float32)


def _lower_iota(ctx: Any, like: Any, *, axis: int, start: Any = None) -> Any:
    layout = like.layout
    if not isinstance(layout, mgpu.TiledLayout):
        kind = intrinsics.integer(32)
        return mgpu.FragmentedArray.broadcasted_iota(kind, like.shape, axis, layout, is_signed=True)
    # The index is the thread's offset plus a constant, with no overflow, so that addresses fold into the loads.
    strides = intrinsics.steps_along(like, axis)
    inner = [constant(stride) for stride in strides[-layout.tiled_tiling_rank :]]
    offset = arith.addi(*(mgpu.utils.dyn_dot(ids, inner) for ids in (layout.warp_indices(), layout.lane_indices())))
    if start is not None:
        offset = intrinsics.pinned(arith.addi(offset, start.registers.item()))
    exact = arith.IntegerOverflowFlags.nsw | arith.IntegerOverflowFlags.nuw
    # Bits below 16 that differ between a thread's elements are ORed in, which lets callbacks mask them out for free.
    own_bits = 0 if start is None else (layout.vector_length - 1) | 8
    offset = arith.andi(offset, constant(~own_bits))

    def index(step: int) -> Any:
        return arith.ori(
            arith.addi(offset, constant(step & ~own_bits), overflow_flags=exact), constant(step & own_bits)
        )

    def register_at(at: tuple[int, ...]) -> Any:
        steps = [int(np.dot(at, strides)) + lane * strides[layout.vector_dim] for lane in range(layout.vector_length)]
        return intrinsics.pack([*map(index, steps)])

    return intrinsics.build(like, jnp.int32, register_at)


def _lower_expand(ctx: Any, values: Any, like: Any, *, dims: tuple[int, ...]) -> Any:
    return values.broadcast_in_dim(like.shape, dims, like.layout)


def _expand_jvp(primals: Any, tangents: Any, *, dims: tuple[int, ...]) -> Any:
    values, like = primals
    out = _expand_p.bind(values, like, dims=dims)
    if isinstance(tangents[0], ad.Zero):
        return out, ad.Zero(jax.typeof(out).to_tangent_aval())
    return out, lax.broadcast_in_dim(tangents[0], like.shape, dims)


def _transformable(primitive: core.Primitive, meaning: Callable[..., jax.Array]) -> core.Primitive:
    """Under `vmap` a primitive becomes its meaning. One with an integer result has no derivative."""

    def batch(args: Any, dims: Any, **params: Any) -> Any:
        return jax.vmap(lambda *args: meaning(*args, **params), tuple(dims))(*args), 0

    def jvp(primals: Any, tangents: Any, **params: Any) -> Any:
        out = primitive.bind(*primals, **params)
        return out, ad.Zero(jax.typeof(out).to_tangent_aval())

    batching.primitive_batchers[primitive] = batch
    ad.primitive_jvps[primitive] = jvp
    return primitive


def _iota(like: jax.Array, *, axis: int) -> jax.Array:
    return lax.broadcasted_iota(jnp.int32, like.shape, axis)


def _expand(values: jax.Array, like: jax.Array, *, dims: tuple[int, ...]) -> jax.Array:
    return lax.broadcast_in_dim(values, like.shape, dims)


def _multiply_high(a: jax.Array, b: jax.Array) -> jax.Array:
    half, low = np.uint32(16), np.uint32(0xFFFF)
    carried = (a >> half) * (b & low) + (((a & low) * (b & low)) >> half)
    middle = (a & low) * (b >> half) + (carried & low)
    return (a >> half) * (b >> half) + (carried >> half) + (middle >> half)


def _lower_multiply_high(ctx: Any, *args: Any) -> Any:
    return intrinsics.scalarwise(lambda a, b: arith.mului_extended(a, b)[1], args, jnp.uint32)


def _instruction(
    name: str, opcode: str, meaning: Callable[..., jax.Array], factor: float | None = None
) -> Callable[..., jax.Array]:
    """A float32 function that is one of the GPU's approximate instructions in a kernel, and exact elsewhere.

    The instruction's operands are first multiplied by `factor`.
    """

    def emit(*scalars: Any) -> Any:
        if factor is not None:
            scalars = tuple(arith.mulf(x, arith.constant(x.type, factor)) for x in scalars)
        operands = ", ".join(f"${i}" for i in range(len(scalars) + 1))
        return intrinsics.ptx(
            f"{opcode} {operands};", "=f" + ",f" * len(scalars), scalars, [scalars[0].type], pure=True
        )[0]

    primitive = intrinsics.pure(name, meaning, lambda ctx, *args: intrinsics.scalarwise(emit, args, jnp.float32))
    _transformable(primitive, meaning)
    ad.primitive_jvps[primitive] = lambda primals, tangents: jax.jvp(
        meaning, tuple(primals), tuple(map(ad.instantiate_zeros, tangents))
    )
    return primitive.bind


_iota_p = _transformable(intrinsics.pure("iota", _iota, _lower_iota), _iota)
_expand_p = _transformable(intrinsics.pure("expand", _expand, _lower_expand), _expand)
ad.primitive_jvps[_expand_p] = _expand_jvp
_multiply_high_p = _transformable(
    intrinsics.pure("multiply_high", _multiply_high, _lower_multiply_high), _multiply_high
)
_count_from_p = intrinsics.pure(
    "count_from",
    lambda start, like: start + _iota(like, axis=0),
    lambda ctx, start, like: _lower_iota(ctx, like, axis=0, start=start),
    portable=False,
)
_narrow_p = intrinsics.pure("narrow", lambda tile, dtype: tile.astype(dtype), _lower_narrow)
_settle_p = intrinsics.effectful("settle", intrinsics.no_results, _lower_settle)
_add_rows_p = intrinsics.pure(
    "add_rows", lambda sums, factors, tile: sums * factors + tile.sum(1), _lower_add_rows, portable=False
)
_join_threads_p = intrinsics.pure("join_threads", lambda sums: sums, _lower_join_threads, portable=False)
_fma_p = intrinsics.pure(
    "fma",
    lambda a, b, c: a * b + c,
    lambda ctx, *args: intrinsics.scalarwise(math_dialect.fma, args, ctx.avals_out[0].dtype),
)
_rounded_p = intrinsics.pure("rounded", lambda x: x, _lower_rounded, portable=False)
_truncate_p = intrinsics.pure("truncate", lambda x, dtype: x.astype(dtype), _lower_truncate, portable=False)

# exp2, log2, divide and sqrt are good to 2 units in the last place (log2 near 1: to 2**-22), tanh to 2**-11.
# Naming the instruction rules out the correctly rounded forms, whose subroutine would serialize any wgmma in flight.
exp2 = _instruction("exp2", "ex2.approx.ftz.f32", jnp.exp2)
exp = _instruction("exp", "ex2.approx.ftz.f32", jnp.exp, factor=float(np.log2(np.e)))
log2 = _instruction("log2", "lg2.approx.f32", jnp.log2)
tanh = _instruction("tanh", "tanh.approx.f32", jnp.tanh)
sqrt = _instruction("sqrt", "sqrt.approx.f32", jnp.sqrt)
divide = _instruction("divide", "div.full.f32", lax.div)
