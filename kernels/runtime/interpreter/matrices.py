"""Copies and products of matrices in shared memory."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilemax.kernels.runtime.interpreter.accesses import addresses
from tilemax.kernels.runtime.interpreter.machine import Buffer, Warpgroup, require
from tilemax.kernels.runtime.panels import PANEL_BYTES

Shape = tuple[int, int]


def _window(operands: Sequence[Any], shape: Shape) -> tuple[Buffer, tuple[Any, ...]]:
    buffer, (slot, row, column) = operands[0], map(int, operands[1:4])
    window = (slot, slice(row, row + shape[0]), slice(column, column + shape[1]))
    require(min(slot, row, column) >= 0 and buffer.array[window].shape == shape, "a matrix lies outside its buffer")
    require(row % 8 == 0 and column * buffer.array.itemsize % PANEL_BYTES == 0, "a matrix is misaligned")
    return buffer, window


def _box(array: np.ndarray, corner: Sequence[Any], shape: Shape) -> np.ndarray:
    batch, row, head, column = map(int, corner)
    require(min(batch, row, head, column) >= 0, "a TMA copy starts at a negative index")
    require(array.shape[-1] * array.itemsize % 16 == 0 and shape[0] <= 256, "TMA cannot describe this copy")
    return array[batch, row : row + shape[0], head, column : column + shape[1]]


def _deliver(
    warpgroup: Warpgroup, values: np.ndarray, buffer: Buffer, window: Any, barrier: Any, warpgroups: int | None = None
) -> None:
    """A copy by TMA or, in equal shares of the last axis, by the threads of that many `warpgroups`."""
    if warpgroups is not None:
        share = values.shape[-1] // warpgroups
        first, start = warpgroup.index * share, window[-1].start
        values, window = values[..., first : first + share], (*window[:-1], slice(start + first, start + first + share))
    buffer.array[window] = values
    warpgroup.arrive(barrier)


def _copy_in(warpgroup: Warpgroup, *args: Any, shape: Shape, warpgroups: int | None = None) -> None:
    source, barriers, index, *corner = args[4:]
    box = _box(source.array, corner, shape)
    padded = np.zeros(shape, box.dtype)
    padded[: box.shape[0], : box.shape[1]] = box
    _deliver(warpgroup, padded, *_window(args, shape), barriers[int(index)], warpgroups)


def _copy_slot_in(
    warpgroup: Warpgroup,
    source: Buffer,
    buffer: Buffer,
    barriers: Any,
    slot: Any,
    *indices: Any,
    strides: Any,
    warpgroups: int | None = None,
) -> None:
    (start,), target = addresses(indices, strides), buffer.array[slot]
    require(start * target.itemsize % 16 == 0 and target.nbytes % 128 == 0, "a bulk copy is misaligned")
    require(0 <= start <= source.array.size - target.size, "out-of-bounds copy")
    values = source.array.reshape(-1)[start : start + target.size].reshape(target.shape)
    window = (int(slot), *(slice(0, size) for size in target.shape))
    _deliver(warpgroup, values, buffer, window, barriers[int(slot)], warpgroups)


def _copy_out(warpgroup: Warpgroup, *args: Any, shape: Shape, add: bool) -> None:
    buffer, window = _window(args, shape)
    target, *corner = args[4:]
    box = _box(target.array, corner, shape)
    values = buffer.array[window][: box.shape[0], : box.shape[1]]
    box[...] = box + values if add else values


def _write(warpgroup: Warpgroup, *args: Any, shape: Shape, transposed: bool) -> None:
    buffer, window = _window(args, shape)
    buffer.array[window] = args[4].T if transposed else args[4]


def _read(warpgroup: Warpgroup, *args: Any, shape: Shape, transposed: bool) -> list[np.ndarray]:
    buffer, window = _window(args, shape)
    return [(buffer.array[window].T if transposed else buffer.array[window]).copy()]


def _product(warpgroup: Warpgroup, *args: Any, a: Any, b: Any, accumulate: bool, **params: Any) -> list[np.ndarray]:
    def operand(operands: Sequence[Any], shape: Shape, transposed: bool) -> np.ndarray:
        buffer, window = _window(operands, shape)
        values = buffer.array[window].astype(np.float64)
        return values.T if transposed else values

    # Rounding once makes (k @ q.T).T equal q @ k.T, as it does on tensor cores.
    lhs = args[4].astype(np.float64) if a is None else operand(args[4:], *a)
    # Strips of 8 rows stay below the size at which BLAS wakes threads, which would fight XLA's for the cores.
    product = (lhs.reshape(-1, 8, lhs.shape[1]) @ operand(args, *b)).reshape(len(lhs), -1)
    return [(product + (args[-1] if accumulate else 0)).astype(np.float32)]


RULES: dict[str, Callable[..., Any]] = {
    "tilemax_tma_load": _copy_in,
    "tilemax_bulk_load": _copy_slot_in,
    "tilemax_cp_async": _copy_in,
    "tilemax_cp_async_slot": _copy_slot_in,
    "tilemax_tma_store": _copy_out,
    "tilemax_write_panels": _write,
    "tilemax_write_afresh": _write,
    "tilemax_read_panels": _read,
    "tilemax_wgmma": _product,
    "tilemax_wgmma_wait": lambda warpgroup, product, later: [product],
    "tilemax_mma": _product,
}
