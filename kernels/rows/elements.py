"""What an operation sees of its operands: tiles in a kernel, and whole arrays on XLA."""

import abc
import copy
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from tilemax.kernels.callbacks import Program
from tilemax.kernels.tile.summaries import Statistics

Arrays = Sequence[jax.Array]
# Each element's own statistics, which for one that is not valid must have no effect on the summary.
Terms = Callable[["Elements"], Sequence[jax.Array | float]]
# A row's values for `Finish`, from its statistics and those of the part of it at hand.
Coefficients = Callable[[Statistics, Statistics], Arrays]
# The elements of each result, from the operands' elements and any coefficients.
Finish = Callable[..., Arrays]


class Elements(abc.ABC):
    """`values` has the elements of each operand. Those that are not `valid` hold anything."""

    values: Sequence[jax.Array]
    valid: jax.Array | None = None

    @abc.abstractmethod
    def position(self) -> jax.Array:
        """Each element's int32 index in its row, which counts through the reduced axes in order."""

    @abc.abstractmethod
    def index(self, axis: int) -> jax.Array:
        """Each element's int32 index along an axis, counted from the end, that was kept `apart`."""

    def is_at(self, axis: int, index: jax.Array) -> jax.Array:
        return self.index(axis) == index

    @abc.abstractmethod
    def _evaluate(
        self, program: Program, values: Arrays, index: Mapping[int, jax.Array], operands: Arrays
    ) -> list[jax.Array]: ...

    def run(
        self, program: Program, values: Sequence[jax.Array], operands: Sequence[jax.Array]
    ) -> list[jax.Array]:
        """A user's callback on these elements."""
        index = {axis: self.index(axis - program.rank) for axis in program.axes}
        return self._evaluate(program, values, index, operands)

    def only(self, where: jax.Array) -> Self:
        """The same elements, of which fewer are valid."""
        narrowed = copy.copy(self)
        narrowed.valid = where if self.valid is None else self.valid & where
        return narrowed

    def masked(self, values: jax.Array, fill: ArrayLike) -> jax.Array:
        if self.valid is None:
            return values
        return jnp.where(self.valid, values, jnp.asarray(fill, values.dtype))


class WholeArrays(Elements):
    """Each of these broadcasts to `shape`, and so does whatever is computed from them."""

    def __init__(
        self, values: Sequence[jax.Array], shape: tuple[int, ...], axes: Sequence[int] = ()
    ) -> None:
        self.values, self.shape, self.axes = values, shape, axes

    def position(self) -> jax.Array:
        sizes = [self.shape[axis] for axis in self.axes]
        terms = (self.index(axis) * math.prod(sizes[n + 1 :]) for n, axis in enumerate(self.axes))
        return functools.reduce(jnp.add, terms, jnp.int32(0))

    def index(self, axis: int) -> jax.Array:
        axis %= len(self.shape)
        shape = [size if i == axis else 1 for i, size in enumerate(self.shape)]
        return lax.broadcasted_iota(jnp.int32, shape, axis)

    def _evaluate(
        self, program: Program, values: Arrays, index: Mapping[int, jax.Array], operands: Arrays
    ) -> list[jax.Array]:
        results = program.on_arrays(values, index, operands, self.valid)
        return [lax.broadcast_to_rank(result, len(self.shape)) for result in results]
