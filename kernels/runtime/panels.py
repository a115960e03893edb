"""Matrices in shared memory, with the TMA copies and the wgmma products that use them.

A buffer of shape `(slots, rows, columns)` is stored as panels: strips 128 bytes wide, one after another, each swizzled.
Pallas's own tiled copies need lengths that 8 divides and widths that 64 divides. A panel is a plain two-dimensional TMA
box, so the hardware pads and clips any length and any width, and XLA never has to. Only this module and
`portable` may touch a buffer.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax._src.lib.mlir import ir
from jax._src.lib.mlir.dialects import arith, llvm
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from tilemax.kernels.runtime import intrinsics

PANEL_BYTES = 128
_SWIZZLE_ROWS = 8


@dataclasses.dataclass(frozen=True)
class Matrix:
    """A window on one slot of a buffer. It starts at a multiple of 8 rows and on a panel's edge."""

    ref: Any
    slot: Any
    shape: tuple[int, int]
    row: Any = 0
    column: Any = 0
    transposed: bool = False

    @classmethod
    def of(cls, ref: Any, slot: Any = 0) -> "Matrix":
        return cls(ref, slot, ref.shape[1:])

    def rows(self, start: Any, count: int) -> "Matrix":
        return dataclasses.replace(self, row=self.row + start, shape=(count, self.shape[1]))

    def columns(self, start: Any, count: int) -> "Matrix":
        return dataclasses.replace(self, column=self.column + start, shape=(self.shape[0], count))

    @property
    def T(self) -> "Matrix":
        """The transpose, to multiply, read or write. `shape`, `rows` and `columns` still go by what is stored."""
        return dataclasses.replace(self, transposed=not self.transposed)

    @property
    def operands(self) -> list[Any]:
        return [self.ref, *scalars((self.slot, self.row, self.column))]


def buffer(slots: int, rows: int, columns: int, dtype: Any) -> Any:
    assert rows % _SWIZZLE_ROWS == 0 and columns * jnp.dtype(dtype).itemsize % PANEL_BYTES == 0
    return plgpu.SMEM((slots, rows, columns), dtype)


def copy_in(array: Any, corner: Sequence[Any], matrix: Matrix, barriers: Any, barrier: Any) -> None:
    """Starts copying from `array[batch, row:, head, column:]`, with zeros past its edges. Counts as one arrival."""
    copy_in_p.bind(*matrix.operands, array, barriers, *scalars((barrier, *corner)), shape=matrix.shape)


def copy_out(matrix: Matrix, array: Any, corner: Sequence[Any], *, add: bool = False) -> None:
    """Starts copying or adding to `array[batch, row:, head, column:]`, clipped. See `plgpu.wait_smem_to_gmem`."""
    copy_out_p.bind(*matrix.operands, array, *scalars(corner), shape=matrix.shape, add=add)


def write(matrix: Matrix, values: jax.Array) -> None:
    """Stores a tile in the WGMMA layout. TMA and wgmma see it only after `plgpu.commit_smem`."""
    assert (values.shape[::-1] if matrix.transposed else values.shape) == matrix.shape
    assert values.dtype == matrix.ref.dtype
    write_p.bind(*matrix.operands, values, shape=matrix.shape, transposed=matrix.transposed)


def read(matrix: Matrix) -> jax.Array:
    return read_p.bind(*matrix.operands, shape=matrix.shape, transposed=matrix.transposed)[0]


def matmul(a: Matrix | jax.Array, b: Matrix, onto: jax.Array | None = None, *, steady: bool = False) -> jax.Array:
    """Starts `onto + a @ b` in float32. The result, and the memory of `a` and `b`, are in use until `finish`.

    Descriptors are computed afresh each time, to spare registers. Those of a `steady` `a` may be kept through a loop.
    """
    assert (a.shape[a.transposed] if isinstance(a, Matrix) else len(a)) == 64  # As `_overwrite` needs.
    return bind_product(matmul_p, a, b, onto, steady=steady)


def bind_product(primitive: Any, a: Matrix | jax.Array, b: Matrix, onto: jax.Array | None, **params: Any) -> jax.Array:
    a_form = (a.shape, a.transposed) if isinstance(a, Matrix) else None
    operands = [*b.operands, *(a.operands if isinstance(a, Matrix) else [a]), *([] if onto is None else [onto])]
    return primitive.bind(*operands, a=a_form, b=(b.shape, b.transposed), accumulate=onto is not None, **params)[0]


def finish(product: jax.Array, *, later: int = 0) -> jax.Array:
    """Waits for a `matmul`, leaving in flight the `later` ones that were started after it."""
    return finish_p.bind(product, later=later)[0]


def scalars(values: Sequence[Any]) -> list[jax.Array]:
    return [jnp.asarray(value, jnp.int32) for value in values]


def _index(value: Any) -> Any:
    return arith.index_castui(ir.IndexType.get(), value.registers.item())


def _panel_width(ref: Any) -> int:
    return PANEL_BYTES // mgpu.bytewidth(ir.MemRefType(ref.type).element_type)


def _panels(ref: Any, slot: Any, row: Any, column: Any, shape: tuple[int, int], pin: bool = True) -> Any:
    """The window as a memref of shape (panels, rows / 8, 8, width)."""
    slots, rows, columns = ir.MemRefType(ref.type).shape
    width = _panel_width(ref)
    terms = zip((slot, column, row), (rows * columns, rows, width), strict=True)
    offset = functools.reduce(arith.addi, (arith.muli(x.registers.item(), intrinsics.constant(n)) for x, n in terms))
    start = arith.index_castui(ir.IndexType.get(), intrinsics.pinned(offset) if pin else offset)
    # A slot's worth of memory from the window's corner on has the slot's strides.
    ref = mgpu.memref_slice(mgpu.memref_reshape(ref, (slots * rows * columns,)), mgpu.ds(start, rows * columns))
    ref = mgpu.memref_reshape(ref, (columns // width, rows // _SWIZZLE_ROWS, _SWIZZLE_ROWS, width))
    return mgpu.memref_slice(ref, (slice(0, shape[1] // width), slice(0, shape[0] // _SWIZZLE_ROWS)))


def tiled(window: Sequence[Any], shape: tuple[int, int], transposed: bool = False, pin: bool = True) -> Any:
    """The window as Mosaic's (row tiles, column tiles, tile rows, tile columns)."""
    return mgpu.memref_transpose(_panels(*window, shape, pin), (0, 1, 3, 2) if transposed else (1, 0, 2, 3))  # type: ignore[call-arg]


def _boxes(window: Sequence[Any], shape: tuple[int, int], corner: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Each panel of the window, with the slice of the global array that it mirrors."""
    panels, width = _panels(*window, shape), _panel_width(window[0])  # type: ignore[call-arg]
    batch, row, head, column = map(_index, corner)
    return [
        (
            mgpu.memref_fold(mgpu.memref_slice(panels, (i,)), 0, 2),
            (batch, mgpu.ds(row, shape[0]), head, mgpu.ds(arith.addi(column, mgpu.c(i * width, column.type)), width)),
        )
        for i in range(shape[1] // width)
    ]


def _lower_copy_in(ctx: Any, *args: Any, shape: tuple[int, int]) -> Any:
    array, barriers, index, *corner = args[4:]
    barrier = barriers[index.registers.item()]
    # A Pallas barrier counts all 128 threads as one arrival, so each of them announces its share of the bytes.
    barrier.arrive_expect_tx(shape[0] * shape[1] * ctx.avals_in[0].dtype.itemsize // 128)
    for panel, box in _boxes(args[:4], shape, corner):
        ctx.launch_ctx.async_copy(
            src_ref=array,
            dst_ref=panel,
            gmem_slice=box,
            swizzle=PANEL_BYTES,
            barrier=barrier,
            arrive=False,
            predicate=ctx.module_ctx.single_lane_predicate,
        )
    return []


def _lower_copy_out(ctx: Any, *args: Any, shape: tuple[int, int], add: bool) -> Any:
    array, *corner = args[4:]
    boxes = _boxes(args[:4], shape, corner)
    for i, (panel, box) in enumerate(boxes):
        ctx.launch_ctx.async_copy(
            src_ref=panel,
            dst_ref=array,
            gmem_slice=box,
            swizzle=PANEL_BYTES,
            reduction_op="add" if add else None,
            arrive=i == len(boxes) - 1,  # One group for the whole matrix.
            predicate=ctx.module_ctx.single_lane_predicate,
        )
    return []


def relabelled(tile: Any, layout: Any) -> Any:
    """Between a product's layout and a left operand's. They hold the same registers in the same order."""
    registers = tile.registers.reshape(layout.registers_shape(tile.shape))
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)


def _transfer_layout(ref: Any) -> Any:
    """In a left operand's layout, a matrix load or store takes its registers in the order that products need."""
    element_type = ir.MemRefType(ref.type).element_type
    return mgpu.MMALayouts(element_type).lhs if mgpu.bytewidth(element_type) == 2 else mgpu.WGMMA_LAYOUT


def lower_write(ctx: Any, *args: Any, shape: tuple[int, int], transposed: bool) -> Any:
    values = args[4].to_layout(mgpu.WGMMA_LAYOUT)
    if transposed and mgpu.utils.get_arch().major < 9:  # There is no `stmatrix` to transpose on the way.
        values = values.to_layout(mgpu.WGMMA_TRANSPOSED_LAYOUT)
    else:
        values = relabelled(values, _transfer_layout(args[0]))
    values.store_tiled(tiled(args[:4], shape, transposed), swizzle=PANEL_BYTES)
    return []


def _lower_read(ctx: Any, *window: Any, shape: tuple[int, int], transposed: bool) -> Any:
    layout = _transfer_layout(window[0])
    values = mgpu.FragmentedArray.load_tiled(tiled(window, shape, transposed), swizzle=PANEL_BYTES, layout=layout)
    return [relabelled(values, mgpu.WGMMA_LAYOUT)]


def _lower_matmul(ctx: Any, *args: Any, a: Any, b: Any, accumulate: bool, steady: bool) -> Any:
    rhs = tiled(args[:4], *b)
    lhs = args[4] if a is None else tiled(args[4:8], a[0], a[1], pin=not steady)
    if accumulate:
        start = args[-1].to_layout(mgpu.WGMMA_LAYOUT)
    else:
        start = mgpu.FragmentedArray.splat(llvm.mlir_undef(ir.F32Type.get()), ctx.avals_out[0].shape, mgpu.WGMMA_LAYOUT)
    accumulator = mgpu.WGMMAAccumulator.from_registers(start)
    product = mgpu.wgmma(accumulator, lhs, rhs, swizzle=PANEL_BYTES)
    if not accumulate:
        _overwrite(accumulator)
    intrinsics.ptx("wgmma.commit_group.sync.aligned;", "", [])
    return [product]


def _overwrite(accumulator: Any) -> None:
    """Has the first wgmma on an accumulator ignore its contents, which saves zeroing it. Mosaic always accumulates."""
    (use,) = accumulator._value.registers.flat[0].uses
    instruction = use.owner
    constraints = ir.StringAttr(instruction.attributes["constraints"]).value.split(",")
    # The first immediate operand is the instruction's scale-d.
    position = [constraint for constraint in constraints if not constraint.startswith("=")].index("n")
    with ir.InsertionPoint(instruction):
        instruction.operands[position] = intrinsics.constant(0)


def _lower_finish(ctx: Any, product: Any, *, later: int) -> Any:
    intrinsics.ptx(f"wgmma.wait_group.sync.aligned {later};", "", [])
    # Ties the registers to the wait: the compiler sees no other reason to read them after it.
    return [mgpu.optimization_barrier(product.value)]


def product_type(*avals: Any, a: Any, b: Any, accumulate: bool, **params: Any) -> list[jax.ShapeDtypeStruct]:
    rows, depth = avals[4].shape if a is None else a[0][:: -1 if a[1] else 1]
    b_depth, columns = b[0][:: -1 if b[1] else 1]
    assert depth == b_depth and rows % 64 == 0, (a, b)
    return [jax.ShapeDtypeStruct((rows, columns), jnp.float32)]


def _window(ref: Any, *indices: Any, shape: tuple[int, int], transposed: bool) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(shape[::-1] if transposed else shape, ref.dtype)]


copy_in_p = intrinsics.effectful("tma_load", intrinsics.no_results, _lower_copy_in, reads=[4], writes=[0])
copy_out_p = intrinsics.effectful("tma_store", intrinsics.no_results, _lower_copy_out, reads=[0], writes=[4])
write_p = intrinsics.effectful("write_panels", intrinsics.no_results, lower_write, writes=[0])
read_p = intrinsics.effectful("read_panels", _window, _lower_read, reads=[0])
matmul_p = intrinsics.effectful("wgmma", product_type, _lower_matmul, reads=[0, 4])
finish_p = intrinsics.effectful("wgmma_wait", lambda product, later: [product], _lower_finish)
