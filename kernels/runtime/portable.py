"""Products and copies of `panels` for GPUs without wgmma or TMA: `mma.sync`, `ldmatrix` and `cp.async`.

A product has the same register layout as a wgmma's, so everything between the products is shared with Hopper.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax._src.lib.mlir import ir
from jax._src.lib.mlir.dialects import arith, llvm
from jax.experimental.mosaic import gpu as mgpu

from tilemax.kernels.runtime import barriers, intrinsics, memory, panels
from tilemax.kernels.runtime.intrinsics import constant, integer
from tilemax.kernels.runtime.panels import PANEL_BYTES, Matrix

_CHUNK_BYTES = 16
_CHUNKS = PANEL_BYTES // _CHUNK_BYTES
_WIDTH = PANEL_BYTES // 2  # A panel's, in the 16-bit elements that are multiplied.


def matmul(a: Matrix | jax.Array, b: Matrix, onto: jax.Array | None = None) -> jax.Array:
    """`onto + a @ b` in float32. `a` may have any multiple of 64 rows."""
    return panels.bind_product(_matmul_p, a, b, onto)


def write(matrix: Matrix, values: jax.Array) -> None:
    """As `panels.write`, with no register kept for its offsets."""
    _write_p.bind(*matrix.operands, values, shape=matrix.shape, transposed=matrix.transposed)


def copy_in(array: Any, corner: Sequence[Any], matrix: Matrix, filled: Any, index: Any, *, warpgroups: int) -> None:
    """As `panels.copy_in`, but every warpgroup of the block calls it, copies a share and arrives."""
    scalars = panels.scalars((index, *corner))
    _copy_in_p.bind(*matrix.operands, array, filled, *scalars, shape=matrix.shape, warpgroups=warpgroups)


def copy_slot_in(array: Any, address: memory.Address, buffer: Any, filled: Any, slot: Any, *, warpgroups: int) -> None:
    indices, strides = memory.terms(address)
    _copy_slot_in_p.bind(array, buffer, filled, slot, *indices, strides=strides, warpgroups=warpgroups)


def _pieces(window: Sequence[Any], form: Any, rows: int, layout: Any) -> Iterator[tuple[int, int, Any]]:
    """Loads an operand a panel and `rows` stored rows at a time. Gives each piece's corner in the operand too."""
    shape, transposed = form
    tiles = panels.tiled(window, shape)
    for column in range(0, shape[1], _WIDTH):
        for row in range(0, shape[0], rows):
            piece = mgpu.memref_slice(tiles, (mgpu.ds(row // 8, rows // 8), mgpu.ds(column // _WIDTH, 1)))
            piece = mgpu.memref_transpose(piece, (1, 0, 3, 2)) if transposed else piece
            values = mgpu.FragmentedArray.load_tiled(piece, swizzle=PANEL_BYTES, layout=layout)
            yield (column, row, values) if transposed else (row, column, values)


@intrinsics.with_pinned_threads
def _lower_matmul(ctx: Any, *args: Any, a: Any, b: Any, accumulate: bool) -> Any:
    layouts, shape = mgpu.MMALayouts(ir.MemRefType(args[0].type).element_type), ctx.avals_out[0].shape
    zero = mgpu.FragmentedArray.splat(mgpu.c(0.0, ir.F32Type.get()), shape, layouts.acc)
    product = args[-1].to_layout(layouts.acc).copy() if accumulate else zero
    # For each 64 of the depth, the left operand. Pieces are loaded as they are needed, which spares registers.
    loads = iter(()) if a is None else _pieces(args[4:8], a, min(a[0][0], 64) if a[1] else shape[0], layouts.lhs)
    left = {0: panels.relabelled(args[4], layouts.lhs)} if a is None else {}
    for depth, column, right in _pieces(args[:4], b, 16, layouts.rhs):
        start = 0 if a is None else depth - depth % _WIDTH
        if start not in left:
            _, _, left[start] = next(loads)
        place = slice(None), slice(column, column + right.shape[1])
        product[place] = mgpu.mma(product[place], left[start][:, depth - start : depth - start + right.shape[0]], right)
    return [product]


def _start_copy(target: Any, source: Any, inside: Any, wanted: Any) -> None:
    """Copies a chunk, or zeros if it is not `inside` its array."""
    size = arith.select(inside, constant(_CHUNK_BYTES), constant(0))
    intrinsics.ptx(
        f"@$3 cp.async.cg.shared.global [$0], [$1], {_CHUNK_BYTES}, $2;", "r,l,r,b", [target, source, size, wanted]
    )


def _arrive_when_copied(filled: Any, index: Any) -> Any:
    return intrinsics.ptx("cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", "r", [barriers.address(filled, index)])


def _sum(base: Any, *terms: tuple[Any, int]) -> Any:
    """An address: `base` plus int32 values times strides in bytes."""
    for value, stride in terms:
        value = value if value.type == base.type else arith.extui(base.type, value)
        base = arith.addi(base, arith.muli(value, arith.constant(base.type, stride)))
    return base


def _below(value: Any, limit: int, *, surely: bool) -> Any:
    return constant(1, 1) if surely else arith.cmpi(arith.CmpIPredicate.ult, value, constant(limit))


@intrinsics.with_pinned_threads
def _lower_copy_in(ctx: Any, buffer: Any, *args: Any, shape: tuple[int, int], warpgroups: int) -> Any:
    """Eight threads take a row of a panel. The swizzle moves chunk `c` of row `r` to place `c ^ r % 8`."""
    array, filled, index = args[3:6]
    slot, first_row, first_column, batch, row, head, column = (x.registers.item() for x in (*args[:3], *args[6:]))
    (_, buffer_rows, buffer_columns), (_, length, heads, width) = ctx.avals_in[0].shape, ctx.avals_in[4].shape
    thread, rows_at_once = mgpu.utils.thread_idx(), 128 * warpgroups // _CHUNKS
    own_row, chunk = arith.divui(thread, constant(_CHUNKS)), arith.remui(thread, constant(_CHUNKS))
    target = _sum(
        llvm.ptrtoint(integer(32), mgpu.utils.memref_ptr(buffer)),
        (slot, 2 * buffer_rows * buffer_columns),
        (first_column, 2 * buffer_rows),
        (arith.addi(first_row, own_row), PANEL_BYTES),
        (arith.xori(chunk, arith.remui(own_row, constant(8))), _CHUNK_BYTES),
    )
    row, column, row_bytes = arith.addi(row, own_row), _sum(column, (chunk, _CHUNK_BYTES // 2)), 2 * heads * width
    source = llvm.ptrtoint(integer(64), mgpu.utils.memref_ptr(array))
    source = _sum(source, (batch, length * row_bytes), (row, row_bytes), (head, 2 * width), (column, 2))
    for down in range(0, shape[0], rows_at_once):
        wanted = _below(own_row, shape[0] - down, surely=down + rows_at_once <= shape[0])
        # Copies start at multiples of their height.
        row_inside = _below(arith.addi(row, constant(down)), length, surely=length % shape[0] == 0)
        for across in range(0, shape[1], _WIDTH):
            column_inside = _below(arith.addi(column, constant(across)), width, surely=width == shape[1])
            _start_copy(
                arith.addi(target, constant(down * PANEL_BYTES + 2 * across * buffer_rows)),
                arith.addi(source, constant(down * row_bytes + 2 * across, 64)),
                arith.andi(row_inside, column_inside),
                wanted,
            )
    return _arrive_when_copied(filled, index)


@intrinsics.with_pinned_threads
def _lower_copy_slot_in(
    ctx: Any, array: Any, buffer: Any, filled: Any, slot: Any, *indices: Any, strides: Any, warpgroups: int
) -> Any:
    itemsize, thread = ctx.avals_in[1].dtype.itemsize, mgpu.utils.thread_idx()
    size, own = math.prod(ctx.avals_in[1].shape[1:]) * itemsize, (thread, _CHUNK_BYTES)
    assert size <= 128 * warpgroups * _CHUNK_BYTES
    start = ((index.registers.item(), stride * itemsize) for index, stride in zip(indices, strides, strict=True))
    source = _sum(llvm.ptrtoint(integer(64), mgpu.utils.memref_ptr(array)), *start, own)
    target = _sum(llvm.ptrtoint(integer(32), mgpu.utils.memref_ptr(buffer)), (slot.registers.item(), size), own)
    _start_copy(target, source, constant(1, 1), _below(thread, size // _CHUNK_BYTES, surely=False))
    return _arrive_when_copied(filled, slot)


_matmul_p = intrinsics.effectful("mma", panels.product_type, _lower_matmul, reads=[0, 4])
_write_p = intrinsics.effectful(
    "write_afresh", intrinsics.no_results, intrinsics.with_pinned_threads(panels.lower_write), writes=[0]
)
_copy_in_p = intrinsics.effectful("cp_async", intrinsics.no_results, _lower_copy_in, reads=[4], writes=[0])
_copy_slot_in_p = intrinsics.effectful(
    "cp_async_slot", intrinsics.no_results, _lower_copy_slot_in, reads=[0], writes=[1]
)
