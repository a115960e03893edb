"""`for_each`: a user's own elementwise function as a kernel."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from tilemax.kernels.callbacks import Program
from tilemax.kernels.callbacks.in_kernel.conversions import register_dtype
from tilemax.kernels.checks import taking
from tilemax.kernels.dispatch.backends import Backend
from tilemax.kernels.rows import arguments, cotangents
from tilemax.kernels.rows.elements import Elements, WholeArrays
from tilemax.kernels.rows.operation import (
    UNSEEN_MESH,
    axis_names,
    indexed_axes,
    operand_axes,
    splittable,
)
from tilemax.kernels.rows.skeleton import Rows
from tilemax.kernels.tile.reducers import wide_dtype, widen
from tilemax.kernels.transforms import sharding
from tilemax.kernels.transforms.debugging import opaque
from tilemax.kernels.transforms.operation import Arrays, Operation, Signature
from tilemax.kernels.transforms.settings import relaxed_promotion
from tilemax.kernels.transforms.sharding import Split

_LOADED = (*arguments.KERNEL_DTYPES, jnp.int32, jnp.uint32, jnp.bool_)


@opaque
def for_each(
    fn: Callable[..., Any], *arrays: ArrayLike, backend: Backend | None = None
) -> jax.Array:
    """`fn(*values, ix)` at every element of `arrays`, which broadcast together.

    `ix` has one index per axis.

    `fn` is elementwise `jnp` code, and may index arrays that it closes over. It gets floats as
    float32, and its result is rounded once, to the dtype that it would have given on the arrays
    themselves.
    """
    if not arrays:
        raise TypeError("for_each needs at least one array, to give the result its shape")
    taking(fn, "fn", *(f"x{i}" for i in range(len(arrays))), "ix")
    named = {f"arrays[{i}]": arguments.array(x, f"arrays[{i}]") for i, x in enumerate(arrays)}
    shape, given = arguments.common_shape(named), list(named.values())
    # The largest comes first, as it decides the sharding and the width of the accesses.
    order = sorted(range(len(given)), key=lambda i: given[i].size != math.prod(shape))
    values = [arguments.with_rank_of(shape, given[i], "arrays") for i in order]
    if values[0].shape != shape and sharding.spans_devices(*values):
        values[0] = jnp.broadcast_arrays(*values)[0]

    def reordered(*args: Any) -> Any:
        return fn(*(args[order.index(i)] for i in range(len(order))), args[-1])

    program, operands = arguments.trace(
        reordered, [wide_dtype(x.dtype) for x in values], shape, values, "fn"
    )
    dtype = _result_dtype(fn, given, len(shape))
    refused = [x.dtype for x in values if x.dtype not in _LOADED]
    obstacle = arguments.dtype_obstacle(refused[0]) if refused else program.obstacle
    inputs, whole = (*values, *operands), jax.ShapeDtypeStruct(shape, values[0].dtype)
    on = functools.partial(
        ForEach, program=program, dtype=dtype, full=sum(x.shape == shape for x in values)
    )
    operation = on(
        arguments.choose(
            "for_each", backend, whole, (), obstacle, lambda c: on(c).rows(inputs).tiling(inputs)
        )
    )
    if any(jnp.issubdtype(x, jnp.complexfloating) for x in (dtype, *refused)):
        return operation.plain(inputs)[0]
    return operation(*inputs)[0]


def _result_dtype(fn: Callable[..., Any], arrays: Sequence[jax.Array], rank: int) -> Any:
    values = [sharding.scalar_like(x).update(weak_type=jax.typeof(x).weak_type) for x in arrays]
    with relaxed_promotion():
        return (
            jax.make_jaxpr(fn)(*values, (jax.ShapeDtypeStruct((), jnp.int32),) * rank)
            .out_avals[0]
            .dtype
        )


@dataclasses.dataclass(frozen=True)
class ForEach(Operation):
    """The inputs are the program's values, of which the first `full` have the result's shape, and its operands."""

    program: Program
    dtype: Any
    full: int

    @property
    def signature(self) -> Signature:
        axes = axis_names(self.program.rank)
        return Signature(
            inputs=(axes,) * self.program.values + operand_axes(self.program, axes),
            results=(axes,),
            full=min(self.full, 1),
            deciding=frozenset(range(self.full)),
            splittable=splittable(self.program, axes),
            remedy=UNSEEN_MESH,
            unused_results=frozenset({0}),
        )

    def shape(self, inputs: Arrays) -> tuple[int, ...]:
        return jnp.broadcast_shapes(*(x.shape[: inputs[0].ndim] for x in inputs))

    def rows(self, inputs: Arrays) -> Rows:
        return Rows("for_each", self.choice, self.shape(inputs), (), indexed_axes(self.program))

    def arguments(self, elements: Elements) -> tuple[list[jax.Array], Sequence[Any]]:
        values = self.program.values
        return [widen(x) for x in elements.values[:values]], elements.values[
            values : len(self.program.arguments)
        ]

    def evaluate(self, elements: Elements) -> list[jax.Array]:
        return elements.run(self.program, *self.arguments(elements))

    def forward(self, inputs: Arrays, split: Split, *, extras: bool) -> Arrays:
        rows, stored = self.rows(inputs), self.dtype
        if rows.uses_kernel and stored not in arguments.KERNEL_DTYPES:
            stored = jnp.int32 if stored == jnp.bool_ else register_dtype(stored)
        return (rows.map(inputs, self.evaluate, [stored])[0].astype(self.dtype),)

    def backward(
        self,
        inputs: Arrays,
        outputs: Arrays,
        given: Sequence[Any],
        wanted: tuple[int, ...],
        split: Split,
    ) -> Arrays:
        def contributions(numbers: Sequence[int]) -> cotangents.Contributions:
            def of_elements(elements: Elements) -> list[jax.Array]:
                values, operands = self.arguments(elements)
                found = cotangents.of_program(
                    elements, self.program, [*values, elements.values[-1]], operands, numbers
                )
                return [x for group in found for x in group]

            return of_elements

        lookups = cotangents.count_lookups(self.program, range(self.program.values, len(inputs)))
        rows = dataclasses.replace(self.rows(inputs), shape=given[0].shape)
        return cotangents.summed(rows, (*inputs, *given), contributions, wanted, lookups, {})

    def plain(self, inputs: Arrays) -> Arrays:
        shape = self.shape(inputs)
        return (
            jnp.broadcast_to(
                self.evaluate(WholeArrays(inputs, shape))[0].astype(self.dtype), shape
            ),
        )
