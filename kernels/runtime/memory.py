"""Loads, stores and atomic adds at computed addresses, with predicates. Pallas has only whole slices.

An address is a sum of terms `index * stride`, in elements from the start of the flattened ref, added up in 64 bits.
Each index is an int32 scalar or a tile. All tiles of one access share a shape and a layout.

`vector=(axis, length)` describes the elements that the layout keeps in one register. It promises that their addresses
are consecutive and aligned to their total size, so that one instruction moves them. The interpreter checks this.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.lib.mlir import ir
from jax._src.lib.mlir.dialects import arith, llvm
from jax._src.lib.mlir.dialects import vector as vector_dialect
from jax.experimental.mosaic import gpu as mgpu

from tilemax.kernels.runtime import barriers, intrinsics
from tilemax.kernels.runtime.intrinsics import constant, element, integer, ptx

Address = Sequence[tuple[Any, int]]
Vector = tuple[int, int] | None


def address(ref: Any, index: Sequence[Any]) -> Address:
    """Of `ref[index]`, for a ref that may be broadcast on any axis."""
    return [(i, math.prod(ref.shape[axis + 1 :])) for axis, i in enumerate(index) if ref.shape[axis] > 1]


def gather(
    ref: Any, address: Address, *, where: Any = True, vector: Vector = None, block: jax.Array | None = None
) -> jax.Array:
    """The elements at `address`, and 0 where `where` is False. With `vector`, `where` is the same along a register.

    Global memory must not change while the kernel runs. An aligned vector may hang over the end of the array.
    For shared memory, `block` picks the block of the cluster to read from.
    """
    indices, strides = terms(address)
    peer = jnp.int32(0) if block is None else block
    params = dict(strides=strides, vector=vector, remote=block is not None, always=where is True)
    return gather_p.bind(ref, jnp.asarray(where), peer, *indices, **params)[0]


def scatter(
    ref: Any, address: Address, values: jax.Array, *, where: Any = True, vector: Vector = None, ragged: bool = False
) -> None:
    """Stores `values` where `where` holds. Along a `vector` it is all or nothing, unless the access is `ragged`."""
    indices, strides = terms(address)
    params = dict(strides=strides, vector=vector, ragged=ragged)
    scatter_p.bind(ref, jnp.asarray(where), values, *indices, **params)


def scatter_add(
    ref: Any, address: Address, values: jax.Array, *, where: Any = True, uniform: tuple[int, ...] = ()
) -> None:
    """Adds float32 `values` to global memory atomically. Where a layout replicates an element, one thread adds it.

    Within a warp, neither the address nor `where` may vary along the `uniform` axes: the warp sums those first.
    """
    indices, strides = terms(address)
    scatter_add_p.bind(ref, jnp.asarray(where), values, *indices, strides=strides, uniform=uniform)


def copy_slot_in(array: Any, address: Address, buffer: Any, filled: Any, slot: jax.Array) -> None:
    """Starts a bulk copy to `buffer[slot]` from `address` on. It counts as one arrival on `filled[slot]`."""
    indices, strides = terms(address)
    copy_slot_in_p.bind(array, buffer, filled, slot, *indices, strides=strides)


def take_ticket(counter: Any, slots: Any, slot: jax.Array) -> None:
    """Adds 1 to the int32 in global `counter`, once per warpgroup, and puts its old value in shared `slots[slot]`."""
    take_ticket_p.bind(counter, slots, slot)


def terms(address: Address) -> tuple[list[jax.Array], tuple[int, ...]]:
    return [jnp.asarray(index, jnp.int32) for index, _ in address], tuple(int(stride) for _, stride in address)


class _Access:
    """Emits the addresses and predicates of one gather or scatter."""

    def __init__(self, ctx: Any, ref: Any, where: Any, indices: Sequence[Any], strides: Sequence[int]) -> None:
        self.where = where
        self.itemsize = ctx.avals_in[0].dtype.itemsize
        self.shared = mgpu.utils.is_smem_ref(ref)
        # Scalars first: what the threads share is added once.
        self.terms = sorted(zip(indices, strides, strict=True), key=lambda term: bool(term[0].shape))
        pointer = mgpu.utils.memref_ptr(ref)
        if not self.shared:
            pointer = llvm.addrspacecast(llvm.PointerType.get(1), pointer)
        self.base = pointer

    def pointer(self, at: tuple[int, ...], lane: int) -> Any:
        pointer = self.base
        for index, stride in self.terms:
            offset = arith.muli(
                arith.extsi(integer(64), element(index, at, lane)), constant(stride * self.itemsize, 64)
            )
            pointer = mgpu.utils.getelementptr(pointer, [offset], integer(8))
        return pointer

    def address(self, at: tuple[int, ...], lane: int) -> Any:
        return llvm.ptrtoint(integer(32 if self.shared else 64), self.pointer(at, lane))

    def predicate(self, at: tuple[int, ...], lane: int) -> Any:
        return element(self.where, at, lane)

    @property
    def address_constraint(self) -> str:
        return "r" if self.shared else "l"


def _words(size: int) -> tuple[str, int, int]:
    """The PTX suffix that moves `size` bytes, with the number and width of its registers."""
    if size <= 2:
        return f"b{8 * size}", 1, 16
    return ("b32" if size == 4 else f"v{size // 4}.b32"), size // 4, 32


def _register_list(first: int, count: int) -> str:
    names = ", ".join(f"${first + i}" for i in range(count))
    return f"{{{names}}}" if count > 1 else names


def _load(access: _Access, at: tuple[int, ...], lane: int, length: int, block: Any, always: bool) -> Any:
    """`length` consecutive elements, as a vector of integers."""
    size = length * access.itemsize
    bits = ir.VectorType.get((length,), integer(8 * access.itemsize))
    if always and not access.shared:  # LLVM can merge and move these, which it cannot do with inline PTX.
        return llvm.load(bits, access.pointer(at, lane), alignment=size, invariant=True)
    suffix, count, width = _words(size)
    address, space = access.address(at, lane), "shared::cta" if access.shared else "global.nc"
    if block is not None:
        operands = [address, element(block, at, lane)]
        (address,) = ptx("mapa.shared::cluster.u32 $0, $1, $2;", "=r,r,r", operands, [integer(32)], pure=True)
        space = "shared::cluster"
    kind = "r" if width == 32 else "h"
    constraints = [f"={kind}"] * count + [access.address_constraint, "b", *map(str, range(count))]
    words = ptx(
        f"@${count + 1} ld.{space}.{suffix} {_register_list(0, count)}, [${count}];",
        ",".join(constraints),
        [address, access.predicate(at, lane), *[constant(0, width)] * count],
        [integer(width)] * count,
        pure=not access.shared,
    )
    if size == 1:
        words = [arith.trunci(integer(8), words[0])]
    return vector_dialect.bitcast(bits, intrinsics.pack(words))


def _store(access: _Access, at: tuple[int, ...], lane: int, scalars: Sequence[Any], predicate: Any) -> None:
    suffix, count, width = _words(len(scalars) * access.itemsize)
    words = vector_dialect.bitcast(ir.VectorType.get((count,), integer(width)), intrinsics.pack(scalars))
    ptx(
        f"@$1 st.{'shared::cta' if access.shared else 'global'}.{suffix} [$0], {_register_list(2, count)};",
        ",".join([access.address_constraint, "b", *["r" if width == 32 else "h"] * count]),
        [access.address(at, lane), predicate, *(intrinsics.extract(words, i) for i in range(count))],
    )


def _run_length(access: _Access, lanes: int, vector: Vector) -> int:
    """How many elements one instruction moves: a register's worth, up to 16 bytes."""
    if vector is not None and vector[1] != lanes:
        raise ValueError(f"the layout has {lanes} elements to a register, not {vector[1]}")
    return 1 if vector is None else min(lanes, 16 // access.itemsize)


def _lower_gather(
    ctx: Any, ref: Any, where: Any, block: Any, *indices: Any, strides: Any, vector: Vector, remote: bool, always: bool
) -> Any:
    access = _Access(ctx, ref, where, indices, strides)
    dtype = ctx.avals_out[0].dtype

    def load(at: tuple[int, ...], lane: int, length: int) -> list[Any]:
        bits = _load(access, at, lane, length, block if remote else None, always)
        scalars = [intrinsics.extract(bits, i) for i in range(length)]
        if dtype == jnp.bool_:  # XLA keeps a boolean in a byte.
            return [arith.cmpi(arith.CmpIPredicate.ne, x, constant(0, 8)) for x in scalars]
        return [arith.bitcast(mgpu.utils.dtype_to_ir_type(dtype), x) for x in scalars]

    tiles = [x for x in (*indices, where, block) if not isinstance(x.layout, mgpu.WGSplatFragLayout)]
    if not tiles:
        signed = mgpu.utils.is_signed(dtype)
        return [mgpu.FragmentedArray.splat(load((), 0, 1)[0], ctx.avals_out[0].shape, is_signed=signed)]
    lanes = intrinsics.vector_length(tiles[0])
    run = _run_length(access, lanes, vector)

    def register_at(at: tuple[int, ...]) -> Any:
        return intrinsics.pack([x for lane in range(0, lanes, run) for x in load(at, lane, run)])

    return [intrinsics.build(tiles[0], dtype, register_at)]


def _first_replica(layout: Any) -> Any:
    """Whether this thread is the first of those that hold the same elements."""
    thread = arith.remui(mgpu.utils.thread_idx(), constant(128))
    replicated_bits, step = 0, 1
    for dim in reversed((*layout.warp_dims, *layout.lane_dims)):
        size = layout.tiled_tiling_shape[dim] if isinstance(dim, int) else dim.times
        replicated_bits |= 0 if isinstance(dim, int) else (size - 1) * step
        step *= size
    return arith.cmpi(arith.CmpIPredicate.eq, arith.andi(thread, constant(replicated_bits)), constant(0))


def _lower_scatter(
    ctx: Any, ref: Any, where: Any, values: Any, *indices: Any, strides: Any, vector: Vector, ragged: bool
) -> Any:
    access = _Access(ctx, ref, where, indices, strides)
    like = next(x for x in (values, *indices, where) if isinstance(x.layout, mgpu.TiledLayout))
    lanes = intrinsics.vector_length(like)
    run = _run_length(access, lanes, vector)
    first = _first_replica(like.layout)
    for at in np.ndindex(like.registers.shape):
        for start in range(0, lanes, run):
            span = range(start, start + run)
            scalars = [element(values, at, lane) for lane in span]
            wanted = [arith.andi(first, access.predicate(at, lane)) for lane in span]
            if not ragged or run == 1:
                _store(access, at, start, scalars, wanted[0])
            else:
                whole, some = functools.reduce(arith.andi, wanted), functools.reduce(arith.ori, wanted)
                _store(access, at, start, scalars, whole)
                with mgpu.when(arith.xori(whole, some)):
                    for lane, scalar, predicate in zip(span, scalars, wanted, strict=True):
                        _store(access, at, lane, [scalar], predicate)
    return []


def _lower_scatter_add(
    ctx: Any, ref: Any, where: Any, values: Any, *indices: Any, strides: Any, uniform: tuple[int, ...]
) -> Any:
    access = _Access(ctx, ref, where, indices, strides)
    like = next(x for x in (values, *indices, where) if isinstance(x.layout, mgpu.TiledLayout))
    layout, kept = like.layout, [axis for axis in range(len(like.shape)) if axis not in uniform]
    distances, bit = [], 1
    for dim in reversed(layout.lane_dims):
        size = layout.tiled_tiling_shape[dim] if isinstance(dim, int) else dim.times
        if isinstance(dim, int) and not any(intrinsics.steps_along(like, axis)[dim] for axis in kept):
            distances += [bit << i for i in range(size.bit_length() - 1)]
        bit *= size
    summed_bits = arith.andi(mgpu.utils.thread_idx(), constant(sum(distances)))
    first = arith.andi(_first_replica(layout), arith.cmpi(arith.CmpIPredicate.eq, summed_bits, constant(0)))
    for members in intrinsics.grouped_by_position(like, kept):
        total = functools.reduce(arith.addf, [element(values, *member) for member in members])
        for distance in distances:
            total = arith.addf(total, mgpu.utils.shfl_bfly(total, distance))
        wanted = arith.andi(first, access.predicate(*members[0]))
        ptx("@$1 red.global.add.f32 [$0], $2;", "l,b,f", [access.address(*members[0]), wanted, total])
    return []


def _lower_copy_slot_in(ctx: Any, array: Any, buffer: Any, filled: Any, slot: Any, *indices: Any, strides: Any) -> Any:
    length = math.prod(ctx.avals_in[1].shape[1:])
    size = length * ctx.avals_in[1].dtype.itemsize
    source = _Access(ctx, array, None, indices, strides).address((), 0)
    target = _Access(ctx, buffer, None, [slot], [length]).address((), 0)
    filled[slot.registers.item()].arrive_expect_tx(size // 128)  # See `panels.copy_in`.
    ptx(
        f"@$3 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], {size}, [$2];",
        "r,l,r,b",
        [target, source, barriers.address(filled, slot), ctx.module_ctx.single_lane_predicate],
    )
    return []


def _lower_take_ticket(ctx: Any, counter: Any, slots: Any, slot: Any) -> Any:
    source = _Access(ctx, counter, None, [], []).address((), 0)
    target = _Access(ctx, slots, None, [slot], [1]).address((), 0)
    code = "{ .reg .b32 old; @$2 atom.relaxed.gpu.global.add.u32 old, [$0], 1; @$2 st.shared::cta.b32 [$1], old; }"
    ptx(code, "l,r,b", [source, target, ctx.module_ctx.single_lane_predicate])
    return []


def _gathered(ref: Any, *operands: Any, **params: Any) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(jnp.broadcast_shapes(*(x.shape for x in operands)), ref.dtype)]


def _scattered(ref: Any, where: Any, values: Any, *indices: Any, **params: Any) -> list[Any]:
    if values.dtype != ref.dtype:
        raise TypeError(f"cannot store {values.dtype} in a ref of {ref.dtype}")
    return []


gather_p = intrinsics.effectful("gather", _gathered, _lower_gather, reads=[0])
scatter_p = intrinsics.effectful("scatter", _scattered, _lower_scatter, writes=[0])
scatter_add_p = intrinsics.effectful("scatter_add", _scattered, _lower_scatter_add, writes=[0])
copy_slot_in_p = intrinsics.effectful("bulk_load", intrinsics.no_results, _lower_copy_slot_in, reads=[0], writes=[1])
take_ticket_p = intrinsics.effectful("take_ticket", intrinsics.no_results, _lower_take_ticket, writes=[0, 1])
