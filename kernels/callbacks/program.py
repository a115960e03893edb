"""The part of a callback that runs on each element."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

from tilemax.kernels.callbacks import graph, guards, lookups
from tilemax.kernels.callbacks.in_kernel import elementwise, obstacles
from tilemax.kernels.transforms import sharding
from tilemax.kernels.transforms.settings import relaxed_promotion


@dataclasses.dataclass(frozen=True)
class Program:
    """A function of scalars: the kernel's `values`, an index per axis, and an element of each operand.

    Programs compare by their text, so a fresh lambda with the same body finds the kernel that was
    traced for the last.
    """

    jaxpr: Any = dataclasses.field(compare=False, repr=False)
    text: str = dataclasses.field(repr=False)
    values: int
    rank: int

    @classmethod
    def trace(
        cls,
        fn: Callable[..., Any],
        values: Sequence[Any],
        rank: int,
        operands: Sequence[Any],
        *,
        prune: bool = True,
    ) -> tuple["Program", list[bool]]:
        """Traces `fn(values, index, operands)`. Also says which operands the program kept."""
        index = [jax.ShapeDtypeStruct((), jnp.int32)] * rank
        with relaxed_promotion(), sharding.on_one_device():
            jaxpr = jax.make_jaxpr(fn)(list(values), index, list(operands))
            keep = [True] * (len(values) + rank) + [not prune] * len(operands)
            jaxpr, used = partial_eval.dce_jaxpr(
                jaxpr, [True] * len(jaxpr.outvars), instantiate=keep
            )
            program = cls(jaxpr, " ".join([str(jaxpr), *_constants(jaxpr)]), len(values), rank)
            differentiable = jnp.issubdtype(program.dtypes[0], jnp.inexact)
            # A custom derivative is not in the text.
            if prune and differentiable and "custom_" in program.text:
                everything = [
                    i
                    for i, x in enumerate(program.arguments)
                    if jnp.issubdtype(x.dtype, jnp.inexact)
                ]
                program = dataclasses.replace(
                    program, text=program.text + program._pullback(tuple(everything)).text
                )
        return program, used[len(values) + rank :]

    @property
    def arguments(self) -> list[Any]:
        """The types of the values and then of the operands' elements."""
        avals = [var.aval for var in self.jaxpr.invars]
        return avals[: self.values] + avals[self.values + self.rank :]

    @property
    def dtypes(self) -> list[Any]:
        """Of the results."""
        return [var.aval.dtype for var in self.jaxpr.outvars]

    @property
    def tables(self) -> tuple[bool, ...]:
        """Which operands have a last axis that the program looks up."""
        return tuple(aval.ndim == 1 for aval in self.arguments[self.values :])

    @functools.cached_property
    def axes(self) -> frozenset[int]:
        """The axes whose index the program reads."""
        used = {
            id(atom)
            for atoms in (*(eqn.invars for eqn in self.jaxpr.eqns), self.jaxpr.outvars)
            for atom in atoms
        }
        return frozenset(
            i for i in range(self.rank) if id(self.jaxpr.invars[self.values + i]) in used
        )

    @functools.cached_property
    def obstacle(self) -> str | None:
        """Why no kernel can run the program, and the remedy."""
        return obstacles.first(self.jaxpr)

    def __call__(
        self,
        values: Sequence[Any],
        index: Sequence[Any],
        operands: Sequence[Any],
        visible: jax.Array | None = None,
    ) -> list[jax.Array]:
        """At one element. If that is not `visible`, it adds nothing to any derivative."""

        def gated(x: jax.Array) -> jax.Array:
            if visible is None or x.size != 1 or not jnp.issubdtype(x.dtype, jnp.inexact):
                return x
            return jnp.where(visible, x, jax.lax.stop_gradient(x))

        def step(eqn: core.JaxprEqn, args: Sequence[jax.Array]) -> Sequence[jax.Array]:
            if any(aval.size != 1 for aval in graph.types(*eqn.invars)):
                return [*map(gated, guards.bind(eqn, args))]
            results = graph.bind(eqn, args)
            return [*map(_rounded, results)] if eqn.primitive.name == "mul" else results

        return [
            *map(_rounded, self._run([*map(gated, values), *index, *map(gated, operands)], step))
        ]

    def _run(
        self, args: Sequence[Any], step: Callable[..., Sequence[jax.Array]]
    ) -> list[jax.Array]:
        known = dict(zip(self.jaxpr.invars, args, strict=True))

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [atom.val if isinstance(atom, core.Literal) else known[atom] for atom in atoms]

        for eqn in self.jaxpr.eqns:
            known.update(zip(eqn.outvars, step(eqn, read(eqn.invars)), strict=True))
        return [*map(jnp.asarray, read(self.jaxpr.outvars))]

    def on_arrays(
        self,
        values: Sequence[Any],
        index: Mapping[int, Any],
        operands: Sequence[Any],
        visible: jax.Array | None = None,
    ) -> list[jax.Array]:
        """Evaluates in XLA on arrays of one rank that broadcast together.

        Results have size 1 where no input varies.

        `index` has an array for each of `axes`. That rank may exceed the program's: the first axes
        are batch axes.
        """
        ranks = [x.ndim for x in (*values, *index.values())]
        ranks += [x.ndim - table for x, table in zip(operands, self.tables, strict=True)]
        axes = sorted(self.axes)

        def element(is_visible: jax.Array, *args: jax.Array) -> list[jax.Array]:
            given = dict(zip(axes, args[self.values :], strict=False))
            every_index = [given.get(axis, jnp.int32(0)) for axis in range(self.rank)]
            return self(
                args[: self.values],
                every_index,
                args[self.values + len(axes) :],
                None if visible is None else is_visible,
            )

        values = [x.astype(aval.dtype) for x, aval in zip(values, self.arguments, strict=False)]
        rank = max(ranks, default=self.rank)
        flags = jax.lax.broadcast_to_rank(True if visible is None else visible, rank)
        return over_axes(element, rank, [flags, *values, *(index[i] for i in axes), *operands])

    def in_kernel(
        self,
        like: jax.Array,
        values: Sequence[Any],
        index: Mapping[int, Any],
        operands: Sequence[Any],
    ) -> list[jax.Array]:
        """Evaluates inside a kernel, giving tiles with the shape and layout of `like`.

        Arguments are such tiles or scalars. A table is a function from a tile or scalar of indices
        to its elements.
        """
        args = [*values, *(index.get(axis) for axis in range(self.rank)), *operands]
        return elementwise.evaluate(self.jaxpr, args, like)

    @functools.lru_cache(maxsize=256)  # noqa: B019
    def pullback(self, wanted: tuple[int, ...]) -> "Program":
        """The program that also takes the first result's cotangent, and gives that of each `wanted` argument.

        `wanted` counts the values and then the operands. In a table's place come two results for
        each look-up in it, the index and the cotangent: see `lookups_in`.
        """
        return self._pullback(wanted)

    def _pullback(self, wanted: tuple[int, ...]) -> "Program":
        tables = {self.values + i for i, table in enumerate(self.tables) if table}

        def pull(
            values: Sequence[Any], index: Sequence[Any], operands: Sequence[Any]
        ) -> list[jax.Array]:
            *values, cotangent = values
            arguments = [*values, *operands]
            _, found = self._substituting(arguments, index, {})

            def first_result(replaced: dict[int, Any], looked_up: dict[int, Any]) -> jax.Array:
                return self._substituting(
                    [replaced.get(i, x) for i, x in enumerate(arguments)], index, looked_up
                )[0]

            moving = {i: arguments[i] for i in wanted if i not in tables}
            looked_up = {n: value for n, (table, _, value) in enumerate(found) if table in wanted}
            direct, indirect = jax.vjp(first_result, moving, looked_up)[1](cotangent)
            results = []
            for i in wanted:
                pairs = [
                    x
                    for n, (table, place, _) in enumerate(found)
                    if table == i
                    for x in (place, indirect[n])
                ]
                results += pairs if i in tables else [direct[i]]
            return results

        types = [*self.arguments[: self.values], jax.ShapeDtypeStruct((), self.dtypes[0])]
        return Program.trace(pull, types, self.rank, self.arguments[self.values :], prune=False)[0]

    def lookups_in(self, argument: int) -> int:
        table = self.jaxpr.invars[argument + self.rank]
        return sum(lookups.is_lookup(eqn) and eqn.invars[0] is table for eqn in self.jaxpr.eqns)

    def _substituting(
        self, arguments: Sequence[Any], index: Sequence[Any], looked_up: dict[int, Any]
    ) -> tuple[Any, Any]:
        """The first result with the values of some look-ups replaced, and (argument, index, value) for all of them."""
        found: list[tuple[int, Any, Any]] = []

        def step(eqn: core.JaxprEqn, args: Sequence[jax.Array]) -> Sequence[jax.Array]:
            results = graph.bind(eqn, args)
            if lookups.is_lookup(eqn) and eqn.invars[0] in self.jaxpr.invars:
                results = [looked_up.get(len(found), results[0])]
                found.append(
                    (self.jaxpr.invars.index(eqn.invars[0]) - self.rank, args[1], results[0])
                )
            return results

        return self._run([*arguments[: self.values], *index, *arguments[self.values :]], step)[
            0
        ], found


def over_axes(fn: Callable[..., Any], rank: int, arrays: Sequence[jax.Array]) -> Any:
    """Maps a function of elements over the first `rank` axes of arrays that broadcast together."""
    mapped = [[array.shape[axis] != 1 for array in arrays] for axis in range(rank)]
    for flags in reversed(mapped):
        if any(flags):
            fn = jax.vmap(fn, [0 if flag else None for flag in flags])
    squeezed = [
        jnp.squeeze(x, [axis for axis in range(rank) if x.shape[axis] == 1]) for x in arrays
    ]
    constant_axes = [axis for axis in range(rank) if not any(mapped[axis])]
    return jax.tree.map(lambda result: jnp.expand_dims(result, constant_axes), fn(*squeezed))


def _constants(jaxpr: Any) -> Iterator[str]:
    """A digest of each array that a jaxpr or one inside it holds.

    Its text shows their types alone.
    """
    literals = [
        x.val
        for eqn in jaxpr.eqns
        for x in eqn.invars
        if isinstance(x, core.Literal) and np.ndim(x.val)
    ]
    for constant in (*jaxpr.consts, *literals):
        is_key = jnp.issubdtype(jax.typeof(constant).dtype, jax.dtypes.prng_key)
        yield hashlib.sha256(
            np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes()
        ).hexdigest()
    for eqn in jaxpr.eqns:
        for inner in core.jaxprs_in_params(eqn.params):
            yield from _constants(inner)
        if graph.is_composite(eqn):
            yield from (str(definition := graph.definition(eqn)), *_constants(definition))


@jax.custom_jvp
def _rounded(x: jax.Array) -> jax.Array:
    """The same values, whose last product XLA will not fuse into a sum.

    Fused, the greatest value less the maximum would be its rounding error, which for huge values
    overflows `exp`.
    """
    return jnp.where(x == x, x, -x) if x.dtype in (jnp.float32, jnp.float64) else x


_rounded.defjvps(lambda tangent, result, x: tangent)
