"""Which elements each thread of a row kernel takes, and their addresses in any operand.

A tile gives every thread its own elements, so reducing one never leaves the thread. Where those
elements lie in memory is a matter of addresses alone: a team's members take neighbouring vectors,
whichever axes are reduced.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from tilemax.kernels.callbacks import Program
from tilemax.kernels.mosaic import launch, memory, registers
from tilemax.kernels.mosaic.indices import Index, divide
from tilemax.kernels.mosaic.memory import Ref
from tilemax.kernels.mosaic.sizes import WARP, WARPGROUP
from tilemax.kernels.rows.elements import Arrays, Elements
from tilemax.kernels.rows.plan.policy import Tiling
from tilemax.kernels.rows.plan.problem import Dimension, Problem
from tilemax.kernels.tile.reducers import AlongTile
from tilemax.kernels.tile.summaries import indicator

_FEWEST_TILES_TO_BRANCH = 4


class Threads:
    """One warpgroup.

    Its vectors have an entry for each row of each thread: one, unless the problem is sideways.
    """

    def __init__(self, problem: Problem, tiling: Tiling) -> None:
        self.problem, self.tiling = problem, tiling
        # Of a row, in one step.
        self.span = tiling.team * tiling.vectors * problem.positions_per_vector
        self.own = _registers(problem, tiling)
        self.like = self.own.like.max(self.own.axis)
        entry = registers.iota(self.like, 0)
        thread, self.row_in_vector = divide(entry, problem.rows_per_vector)
        self.in_block = launch.warpgroup_index() * WARPGROUP + thread
        self.in_cluster = self.in_block
        if tiling.cluster > 1:
            self.in_cluster += launch.cluster_rank() * (WARPGROUP * tiling.warpgroups)
        rest, self.side = divide(self.in_cluster, tiling.width)
        team, self.member = divide(rest, tiling.team)

        # Blocks that follow each other take neighbouring memory.
        groups = tiling.groups(problem)
        if problem.sideways:
            self.split, group = divide(launch.block_index(), groups)
        else:
            group, self.split = divide(launch.block_index(), tiling.splits)
        teams = tiling.threads // tiling.team
        first_row = (group * teams + team * tiling.width + self.side) * problem.rows_per_vector
        # Teams past the end repeat the last row and store nothing, which spares every load a
        # predicate.
        self.has_row, self.first_row = None, first_row
        if groups * teams * problem.rows_per_vector != problem.rows:
            self.has_row = first_row < problem.rows
            self.first_row = jnp.minimum(first_row, problem.rows - problem.rows_per_vector)
        self.coordinates = _unravel(self.first_row, problem.kept)

    def visit[T](self, refs: Sequence[Ref], step: Index, work: Callable[["Tile"], T]) -> T:
        """`work` on the tile of a step.

        Only the ends of a long row run the code that masks what lies beyond them.
        """
        problem, tiling = self.problem, self.tiling
        tiles = tiling.splits * tiling.steps
        if tiles < _FEWEST_TILES_TO_BRANCH or tiles * self.span == problem.length:
            return work(Tile(self, refs, step))
        number = self.split * tiling.steps + step
        interior = (number >= int(problem.windowed)) & (number < problem.length // self.span)
        return lax.cond(
            interior,
            lambda: work(Tile(self, refs, step, interior=True)),
            lambda: work(Tile(self, refs, step)),
        )

    def store_statistic(self, ref: Ref, values: jax.Array) -> None:
        """Writes one value to a row, into an array with a leading axis for the splits."""
        address = [(self.split, self.problem.rows), (self.first_row, 1), (self.row_in_vector, 1)]
        vector = (0, self.problem.rows_per_vector)
        where = _all(self.member == 0, self.has_row)
        memory.scatter(ref, address, values, where=where, vector=vector)


class Tile(Elements):
    """The elements that a warpgroup takes in one step."""

    def __init__(
        self, threads: Threads, refs: Sequence[Ref], step: Index = 0, *, interior: bool = False
    ) -> None:
        self.threads, self.problem, self.like = threads, threads.problem, threads.own.like
        problem, tiling, spread = threads.problem, threads.tiling, threads.own.spread
        run = problem.positions_per_vector
        first = (threads.split * tiling.steps + step) * self.threads.span + threads.member * run
        if problem.windowed and problem.rows > 1:
            first -= ((threads.first_row & (run - 1)) * (problem.length % run)) & (run - 1)
        # A position is the thread's `first` plus an `offset` that is a constant in each register.
        self.first = spread(first)
        access, lane = divide(registers.iota(self.like, threads.own.axis), run)
        self.offset = access * (tiling.team * run) + lane
        self.lane = spread(threads.row_in_vector) if problem.sideways else lane

        self.terms = {x: [spread(at)] for x, at in threads.coordinates.items()}
        if len(problem.reduced) == 1:
            self.terms[problem.reduced[0]] = [self.first, self.offset]
        else:
            start = self.first + (self.offset - lane)
            self.terms |= {x: [at] for x, at in _unravel(start, problem.reduced).items()}
        if problem.sideways or len(problem.reduced) > 1:
            self.terms[problem.inner].append(self.lane)

        self.valid = self.inside = None if interior else self._inside()
        # A table's place has a function that looks it up, which only its callback sees.
        self.values = cast(Arrays, [self._load(ref) for ref in refs])

    def position(self) -> jax.Array:
        return self.first + self.offset

    def index(self, axis: int) -> jax.Array:
        return functools.reduce(jnp.add, self._index_terms(axis))

    def is_at(self, axis: int, index: jax.Array) -> jax.Array:
        """A thread subtracts once, and an element compares with a constant in its register."""
        *shared, last = self._index_terms(axis)
        return last == functools.reduce(jnp.subtract, shared, index)

    def _index_terms(self, axis: int) -> list[jax.Array]:
        axes = (axis % len(self.problem.shape),)
        terms = next((terms for x, terms in self.terms.items() if x.axes == axes), None)
        return terms or [registers.expand(jnp.int32(0), self.like)]

    def start_over(self, statistic: jax.Array) -> None:
        """Has the compiler hold 16-bit values as loaded, and not the floats made of them.

        They are multiplied by a 1 that is known only after `statistic`. Where that is NaN, so is
        the row's result.
        """
        one = self.threads.own.spread(jnp.where(statistic == statistic, 1.0, jnp.nan))
        self.values = [
            x * one.astype(x.dtype) if x.dtype in (jnp.bfloat16, jnp.float16) else x
            for x in self.values
        ]

    def store(self, ref: Ref, values: jax.Array) -> None:
        """Writes these elements of an array of the full shape."""
        has_row = self.threads.has_row
        where = _all(self.inside, None if has_row is None else self.threads.own.spread(has_row))
        vector, ragged = (1, self.problem.vector), self.problem.windowed and self.inside is not None
        is_flag = values.dtype == jnp.bool_
        values = indicator(values, ref.dtype) if is_flag else values.astype(ref.dtype)
        memory.scatter(ref, self._address(ref), values, where=where, vector=vector, ragged=ragged)

    def _evaluate(
        self, program: Program, values: Arrays, index: Mapping[int, jax.Array], operands: Arrays
    ) -> list[jax.Array]:
        return program.in_kernel(self.like, values, index, operands)

    def _address(self, ref: Ref) -> memory.Address:
        strides = {x: self.problem.stride(ref.shape, x) for x in self.terms}
        return [(term, stride) for x, stride in strides.items() if stride for term in self.terms[x]]

    def _load(self, ref: Ref) -> jax.Array | Callable[[jax.Array], jax.Array]:
        problem, address = self.problem, self._address(ref)
        where = self.inside if problem.varies_along_rows(ref.shape) else None
        if ref.ndim > len(problem.shape):
            return lambda place: memory.gather(ref, [*address, (place, 1)], where=_all(where))
        if not address:
            return registers.expand(memory.gather(ref, []), self.like)
        # A broadcast operand's rows do not start where the windows assume.
        aligned = not problem.windowed or ref.shape == problem.shape
        contiguous = aligned and problem.stride(ref.shape, problem.inner)
        vector = (1, problem.vector) if contiguous else None
        if vector and problem.windowed and where is not None:
            run = min(problem.vector, 16 // ref.dtype.itemsize)
            where = self._before_end(self.offset - (self.lane & (run - 1)))
        return memory.gather(ref, address, where=_all(where), vector=vector)

    def _inside(self) -> jax.Array | None:
        problem, tiling = self.problem, self.threads.tiling
        if problem.windowed:
            before_end = self._before_end(self.offset)
            return before_end & ((self.offset >= problem.vector) | (self.offset >= -self.first))
        if tiling.splits * tiling.steps * self.threads.span == problem.length:
            return None
        return self._before_end(self.offset if problem.sideways else self.offset - self.lane)

    def _before_end(self, offset: jax.Array) -> jax.Array:
        """Offsets that are inside the row for every thread and step cost no instruction."""
        problem, tiling = self.problem, self.threads.tiling
        last_step = (tiling.splits * tiling.steps - 1) * self.threads.span
        last_first = last_step + (tiling.team - 1) * problem.positions_per_vector
        return (offset < problem.length - last_first) | (offset < problem.length - self.first)


def _unravel(number: jax.Array, dimensions: Sequence[Dimension]) -> dict[Dimension, jax.Array]:
    coordinates = {}
    for dimension in reversed(dimensions[1:]):
        number, coordinates[dimension] = divide(number, dimension.size)
    return coordinates | dict.fromkeys(dimensions[:1], number)


def _all(*conditions: jax.Array | None) -> memory.Predicate:
    given = [x for x in conditions if x is not None]
    return functools.reduce(jnp.bitwise_and, given) if given else True


def _registers(problem: Problem, tiling: Tiling) -> AlongTile:
    """A tile with `vectors` registers to a thread, and the axis along which its rows run."""
    vector, tiles = problem.vector, tuple[tuple[int, ...], ...]()
    if problem.rows_per_vector > 1:
        shape, axis = (tiling.vectors, WARPGROUP * vector), 0
        tiles, warps = ((1, WARPGROUP * vector), (WARP * vector,), (vector,)), -3
    else:
        shape, axis = (WARPGROUP, tiling.vectors * vector), 1
        tiles, warps = ((WARPGROUP, vector), (WARP, vector)), -4
    tiled = plgpu.Tiling(tiles)
    layout = plgpu.Layout.TILED(tiled, warp_dims=(warps,), lane_dims=(-2,), vector_dim=-1)
    return AlongTile(plgpu.layout_cast(jnp.zeros(shape, jnp.float32), layout), axis)
