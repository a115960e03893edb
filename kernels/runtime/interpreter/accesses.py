"""Loads, stores and atomics at computed addresses.

Each rule also checks what the hardware would punish silently or with a fault: bounds, alignment and broken promises.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilemax.kernels.runtime.interpreter.machine import Buffer, Warpgroup, require
from tilemax.kernels.runtime.memory import Vector

Shape = tuple[int, int]


def addresses(indices: Sequence[np.ndarray], strides: Sequence[int], *others: np.ndarray) -> Sequence[np.ndarray]:
    terms = (index.astype(np.int64) * stride for index, stride in zip(indices, strides, strict=True))
    return np.broadcast_arrays(sum(terms, np.int64(0)), *others)


def _check_vectors(address: np.ndarray, where: np.ndarray, vector: Shape, itemsize: int, ragged: bool) -> None:
    axis, length = vector
    length = min(length, 16 // itemsize)
    address, where = (np.moveaxis(x, axis, -1).reshape(-1, length) for x in (address, where))
    require(ragged or where == where[:, :1], "the predicate varies within a vector")
    used = address[where.all(axis=1)]
    require(used == used[:, :1] + np.arange(length), "a vector's addresses are not consecutive")
    require(used[:, 0] % length == 0, "misaligned vector access")


def _gather(
    warpgroup: Warpgroup,
    buffer: Buffer,
    where: Any,
    block: Any,
    *indices: Any,
    strides: Any,
    vector: Vector,
    **params: Any,
) -> list[np.ndarray]:
    array = buffer.array
    address, where, block = addresses(indices, strides, where, block)
    limit = array.size
    if vector is not None:
        _check_vectors(address, where, vector, array.itemsize, ragged=False)
        limit += -limit % min(vector[1], 16 // array.itemsize)
    require(~where | ((address >= 0) & (address < limit)), f"out-of-bounds load from an array of {array.size}")
    result = np.zeros(address.shape, array.dtype)
    for peer in np.unique(block[where]) if params["remote"] else [0]:
        source, chosen = buffer.peers[peer] if params["remote"] else buffer, where & (block == peer)
        result[chosen] = source.array.reshape(-1).take(address[chosen], mode="clip")
    if limit > array.size and array.dtype.kind not in "biu":
        result[where & (address >= array.size)] = np.nan
    return [result]


def _scatter(
    warpgroup: Warpgroup,
    buffer: Buffer,
    where: Any,
    values: Any,
    *indices: Any,
    strides: Any,
    vector: Vector,
    **params: Any,
) -> None:
    flat = buffer.array.reshape(-1)
    address, where, values = addresses(indices, strides, where, values)
    if vector is not None:
        _check_vectors(address, where, vector, flat.itemsize, params["ragged"])
    address, values = address[where], values[where]
    require((address >= 0) & (address < flat.size), f"out-of-bounds store to an array of {flat.size}")
    flat[address] = values


def _scatter_add(
    warpgroup: Warpgroup, buffer: Buffer, where: Any, values: Any, *indices: Any, strides: Any, uniform: Any
) -> None:
    address, where, values = addresses(indices, strides, where, values)
    if uniform:  # Of the layouts in use, only that of a product has two axes. A warp holds 16 rows of every 64.
        for array in (address, where):
            by_warp = array.reshape(-1, 16, array.shape[1])
            require(np.ptp(by_warp * 1, tuple(axis + 1 for axis in uniform)) == 0, "an axis is not uniform")
    flat, address = buffer.array.reshape(-1), address[where]
    require((address >= 0) & (address < flat.size), f"out-of-bounds add to an array of {flat.size}")
    np.add.at(flat, address, values[where])


def _take_ticket(warpgroup: Warpgroup, counter: Buffer, slots: Buffer, slot: Any) -> None:
    slots.array[slot] = counter.array[0]
    counter.array[0] += 1


RULES: dict[str, Callable[..., Any]] = {
    "tilemax_gather": _gather,
    "tilemax_scatter": _scatter,
    "tilemax_scatter_add": _scatter_add,
    "tilemax_take_ticket": _take_ticket,
}
