"""Blackwell's tensor memory, and the products that sum in it.

It has 128 lanes, each a row of a product, and a warp reaches only its own 32. So a warpgroup takes
a tile in two *halves*: the first and the second 16 lanes of each warp. In registers a half is laid
out as any engine's product of 64 rows, and all code for those applies to it. Only its rows are
numbered differently, as `count_lanes` says.
"""

import dataclasses
from typing import Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from tilemax.kernels.mosaic import barriers, layouts, terms
from tilemax.kernels.mosaic.barriers import Barriers
from tilemax.kernels.mosaic.indices import Index, int32s
from tilemax.kernels.mosaic.lowering import tcgen05
from tilemax.kernels.mosaic.lowering.intrinsics import effectful
from tilemax.kernels.mosaic.lowering.tcgen05 import BAND, COLUMNS, HALF, LANES
from tilemax.kernels.mosaic.memory import Ref
from tilemax.kernels.mosaic.panels import Matrix

Array = jax.Array
_FLOAT32 = np.dtype(np.float32)


def allocate() -> Ref:
    """Scratch for `launch`: all of it."""
    return cast(Ref, plgpu.TMEM((LANES, COLUMNS), jnp.float32))


@dataclasses.dataclass(frozen=True)
class TensorTile:
    """128 rows of `width` elements, from a column on. Two of 16 bits share a column."""

    ref: Ref
    column: Index
    width: int
    dtype: np.dtype = _FLOAT32
    gap: int = 0  # For float32 in two terms: how many columns after the high one the low one lies.

    def columns(self, start: int, count: int) -> "TensorTile":
        column = self.column + start * self.dtype.itemsize // 4
        return dataclasses.replace(self, column=column, width=count)

    def narrowed(self, like: Ref, *, gap: int) -> "TensorTile":
        """As many elements in the first half of the same columns, to be multiplied by `like`."""
        high, *low = terms.of(like)
        return dataclasses.replace(self, dtype=high.dtype, gap=gap if low else 0)

    @property
    def terms(self) -> list["TensorTile"]:
        gaps = (0, self.gap) if self.gap else (0,)
        return [dataclasses.replace(self, column=self.column + gap, gap=0) for gap in gaps]

    def load(self, half: Index) -> Array:
        assert self.dtype == _FLOAT32
        return _load_p.bind(self.ref, *int32s(self.column, half), width=self.width)[0]

    def store(self, half: Index, values: Array) -> None:
        pieces = terms.split(values) if self.gap else [values]
        for tile, term in zip(self.terms, pieces, strict=True):
            assert (term.shape, term.dtype) == ((HALF, self.width), self.dtype)
            _store_p.bind(self.ref, *int32s(tile.column, half), term)

    def scale_rows(self, half: Index, factors: Array) -> None:
        """A warp whose factors are all 1 skips it."""
        _scale_p.bind(self.ref, *int32s(self.column, half), factors, width=self.width)

    def multiply(self, a: "Matrix | TensorTile", b: Matrix, *, adds: bool | Array = False) -> None:
        """Starts setting it to `a @ b`, or adding that. It is for the issuing warp."""
        form = a.form if isinstance(a, Matrix) else None
        shape = a.form.as_used if isinstance(a, Matrix) else (LANES, a.width)
        assert shape[0] == LANES and b.form.as_used == (shape[1], self.width), (a, b, self)
        lefts = [x.operands if isinstance(x, Matrix) else int32s(x.column) for x in a.terms]
        leads = isinstance(a, Matrix) and a.leads
        for left, right in terms.products(lefts, b.terms, left_leads=leads):
            target = self.ref, *int32s(self.column), jnp.asarray(adds)
            _multiply_p.bind(*target, *right.operands, *left, a=form, b=b.form)
            adds = True


def count_lanes(start: Index) -> Array:
    """`layouts.count_along` for the rows of a half: each warp's are 32 after the last warp's.

    The second half starts `BAND` rows after the first.
    """
    return _count_p.bind(*int32s(start), layouts.zeros_along(0, HALF))[0]


def write_half(matrix: Matrix, half: Index, values: Array) -> None:
    """`panels.write` to a half's rows of a matrix that has 128."""
    assert matrix.shape == (LANES, values.shape[1]) and not matrix.transposed
    for target, term in zip(matrix.terms, terms.like(matrix.ref, values), strict=True):
        _write_p.bind(term, *target.rows(half * BAND, LANES).operands)


def is_issuing_warp() -> Array:
    """Whether this is its warpgroup's first warp. What that guards must not wait for the rest."""
    return _first_warp_p.bind()[0]


def counting_products(count: int) -> Barriers:
    """Scratch for `launch`: barriers whose phase ends at one `commit`."""
    return cast(Barriers, plgpu.Barrier(num_barriers=count, orders_tensor_core=True))


def commit(signals: Barriers, index: Index) -> None:
    """Arrives when all the products that the issuing warp has started so far have finished."""
    _commit_p.bind(signals, *int32s(index))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Signal:
    """Barriers that pass tensor memory from one role to another, with the fences that takes."""

    barriers: Barriers

    def wait(self, n: Index, index: Index = 0) -> None:
        """For the `n`-th time that it is sent, from 0. A receiver must wait for each in turn."""
        barriers.wait_for_phase(self.barriers, *int32s(index, n))
        _acquire_p.bind()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FromProducts(Signal):
    @classmethod
    def of(cls, count: int = 1) -> Self:
        return cls(counting_products(count))

    def send(self, index: Index = 0) -> None:
        """By the issuing warp. It arrives when the products started so far have finished."""
        commit(self.barriers, index)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FromThreads(Signal):
    @classmethod
    def of(cls, count: int = 1, *, senders: int) -> Self:
        return cls(barriers.allocate(count, arrivals=senders))

    def send(self, index: Index = 0) -> None:
        """By each sending warpgroup. It waits for its loads and stores of tensor memory first."""
        release()
        barriers.arrive(self.barriers, index)


def release() -> None:
    """Puts this warpgroup's loads and stores before its next barrier, or the block's exit."""
    _release_p.bind()


def _half_type(*avals: jax.core.ShapedArray, width: int) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct((HALF, width), jnp.float32)]


_INDICES = jax.ShapeDtypeStruct((HALF,), jnp.int32)
_FLAG = jax.ShapeDtypeStruct((), jnp.bool_)
_load_p = effectful("tensor_load", tcgen05.load, _half_type, reads=[0])
_store_p = effectful("tensor_store", tcgen05.store, writes=[0])
_scale_p = effectful("tensor_scale", tcgen05.scale_rows, writes=[0])
_multiply_p = effectful("tensor_multiply", tcgen05.multiply, reads=[3, 7], writes=[0])
_commit_p = effectful("tensor_commit", tcgen05.commit)
_acquire_p = effectful("tensor_acquire", tcgen05.acquire)
_release_p = effectful("tensor_release", tcgen05.release)
_count_p = effectful("count_lanes", tcgen05.count_lanes, lambda *avals: [_INDICES])
_write_p = effectful("write_half", tcgen05.write_half, writes=[1])
_first_warp_p = effectful("is_first_warp", tcgen05.is_first_warp, lambda: [_FLAG])
