"""Where a tile in registers lies among the logits, and what the callbacks and their operands hold there."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tilemax.kernels.attention.problem import Callback
from tilemax.kernels.attention.schedule import Pair
from tilemax.kernels.callbacks import conversions
from tilemax.kernels.runtime import memory, panels, registers
from tilemax.kernels.runtime.indices import divide
from tilemax.kernels.runtime.memory import address
from tilemax.kernels.runtime.panels import Matrix
from tilemax.kernels.runtime.registers import count_along


def element(ref: Any, *index: Any) -> jax.Array:
    return memory.gather(ref, address(ref, index))


def for_kernel(callback: Callback | None) -> Callback | None:
    return jax.tree.map(conversions.loadable, callback)


def clear_unused(matrix: Matrix, in_use: Any, batch: Any, start: Any) -> None:
    """Zeroes those of up to 64 rows for which `in_use[batch, start:]` is False: a weight of 0 does not hide a NaN."""
    axis = int(matrix.shape[0] < 64)  # A tile in registers has 64 rows, so fewer are taken transposed.
    rows = count_along(axis, matrix.shape[0], start)
    keep = memory.gather(in_use, address(in_use, (batch, rows)), where=rows < in_use.shape[1])
    for column in range(0, matrix.shape[1], 64):
        piece = matrix.columns(column, 64).T if axis else matrix.columns(column, 64)
        values = panels.read(piece)
        panels.write(piece, jnp.where(registers.expand(keep, values, axis), values, jnp.zeros((), values.dtype)))


@dataclasses.dataclass(frozen=True)
class Frame:
    """Sides are numbered as in `schedule`: 0 for queries, 1 for keys. A `transposed` tile has keys along its rows."""

    sizes: tuple[int, ...]  # (*B, H, T, S)
    batch: Any  # A flat index.
    head: Any
    starts: tuple[Any, Any]
    shape: Pair
    overhangs: tuple[bool, bool]  # Whether any tile of the kernel reaches past the end of each side.
    transposed: bool = False
    pack: int = 1  # Each query takes this many rows, for as many heads from `head` on.

    @property
    def like(self) -> jax.Array:
        return registers.zeros(self.shape)

    def axis(self, side: int) -> int:
        return side ^ self.transposed

    @functools.cached_property
    def index(self) -> list[tuple[Any, int | None]]:
        """For each axis of the problem, a scalar and None, or a vector and the side that it runs along."""
        batch, rest = [], self.batch
        for size in reversed(self.sizes[:-3]):
            rest, position = divide(rest, size)
            batch.append((position, None))
        queries, keys = (
            count_along(self.axis(side), self.shape[self.axis(side)], self.starts[side]) for side in (0, 1)
        )
        head: tuple[Any, int | None] = self.head, None
        if self.pack > 1:
            queries, member = divide(queries, registers.expand(jnp.int32(self.pack), queries))
            head = self.head + member, 0
        return [*reversed(batch), head, (queries, 0), (keys, 1)]

    def spread(self, values: jax.Array, side: int | None) -> jax.Array:
        return values if side is None else registers.expand(values, self.like, self.axis(side))

    def _inside(self, side: int) -> jax.Array:
        return self.index[side - 2][0] < self.sizes[side - 2]

    def _sides(self, shape: Sequence[int]) -> list[int]:
        """Those along which an array varies."""
        return sorted(
            {side for (_, side), size in zip(self.index, shape, strict=False) if size > 1 and side is not None}
        )

    def _in_tiles(self, shape: Sequence[int]) -> tuple[list[Any], Any]:
        """The index of each element in an array, and whether it is in bounds."""
        inside = [self.spread(self._inside(side), side) for side in self._sides(shape) if self.overhangs[side]]
        return [self.spread(*x) for x in self.index], functools.reduce(jnp.logical_and, inside) if inside else True

    def load_vector(self, ref: Any) -> tuple[jax.Array, int | None]:
        """Of an array that varies along one side at most: a vector and that side, or a scalar and None."""
        side = next(iter(self._sides(ref.shape)), None)
        where = self._inside(side) if side is not None and self.overhangs[side] and ref.shape[side - 2] > 1 else True
        pairs = (0, 2) if side is not None and self._in_pairs(ref.shape) else None
        return memory.gather(ref, address(ref, [i for i, _ in self.index]), where=where, vector=pairs), side

    def _in_pairs(self, shape: Sequence[int]) -> bool:
        """Whether the two columns in one register are an aligned pair in an array."""
        side = self.axis(1)
        return shape[side - 2] % 2 == 0 and (side == 1 or shape[-1] == 1)

    def load(self, ref: Any) -> Any:
        """An operand's elements: a scalar, a tile, or for a table a function that looks them up."""
        is_table = ref.ndim > len(self.sizes)
        if not is_table and len(self._sides(ref.shape)) < 2:
            return self.spread(*self.load_vector(ref))
        index, inside = self._in_tiles(ref.shape)
        if is_table:
            return lambda place: memory.gather(ref, address(ref, [*index, place]), where=inside)
        return memory.gather(
            ref, address(ref, index), where=inside, vector=(1, 2) if self._in_pairs(ref.shape) else None
        )

    def bind(self, callback: Callback) -> Any:
        """Loads the operands. Returns `run(program, *values)`, for the callback's program or its pullback."""
        index = callback.index(*(self.spread(*x) for x in self.index[-2:]))
        operands = [self.load(ref) for ref in callback.operands]
        return lambda program, *values: program.in_kernel(self.like, values, index, operands)

    def test(self, callback: Callback) -> jax.Array:
        return self.bind(callback)(callback.program)[0]

    def hide(self, scores: jax.Array, mask: Callback | None, *, sides: Sequence[int]) -> jax.Array:
        """Puts -inf where the mask is False, and past the ends of these sides."""
        conditions = [self.spread(self._inside(side), side) for side in sides if self.overhangs[side]]
        conditions += [] if mask is None else [self.test(mask)]
        return jnp.where(functools.reduce(jnp.logical_and, conditions), scores, -jnp.inf)

    def add(self, sums: Any, copy: Any, values: jax.Array, *, place: Any = None) -> None:
        """Adds a tile to `sums[copy]`, which has an operand's axes. `place` is each element's index in a table."""
        index, inside = self._in_tiles(sums.shape[1:])
        constant = [side for side in (0, 1) if place is None and side not in self._sides(sums.shape[1:])]
        terms = address(sums, [copy, *index, *([] if place is None else [place])])
        memory.scatter_add(sums, terms, values, where=inside, uniform=tuple(map(self.axis, constant)))
