"""`sum` and `prod`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from tilemax.kernels.dispatch.backends import Backend
from tilemax.kernels.mosaic import registers
from tilemax.kernels.rows import arguments
from tilemax.kernels.rows.arguments import Axis, Prologue
from tilemax.kernels.rows.elements import Elements
from tilemax.kernels.rows.operation import Reduction
from tilemax.kernels.rows.skeleton import Rows
from tilemax.kernels.tile.summaries import Fold, Together, indicator
from tilemax.kernels.transforms.debugging import opaque
from tilemax.kernels.transforms.operation import Arrays, Signature
from tilemax.kernels.transforms.sharding import Split


@opaque
def sum(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    prologue: Prologue | None = None,
    backend: Backend | None = None,
) -> jax.Array:
    """The sum along `axis`, as `jnp.sum`, of `prologue(x, ix)` at the elements where `where` is True."""
    return arguments.reduce(Sum, x, axis, keepdims, where, prologue, backend)


@opaque
def prod(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    prologue: Prologue | None = None,
    backend: Backend | None = None,
) -> jax.Array:
    """The product along `axis`, as `jnp.prod`, of `prologue(x, ix)` at the elements where `where` is True."""
    return arguments.reduce(Prod, x, axis, keepdims, where, prologue, backend)


@dataclasses.dataclass(frozen=True)
class Sum(Reduction):
    name = "sum"

    @property
    def signature(self) -> Signature:
        return self.signature_with([self.row_axes])

    def forward(self, inputs: Arrays, split: Split, *, extras: bool) -> Arrays:
        rows = self.rows(inputs[0].shape, split)
        (total,) = rows.reduce(inputs, Fold("sum"), lambda elements: (self.read_or(elements, 0.0),))
        return (total.astype(inputs[0].dtype),)

    def coefficients(
        self, rows: Rows, extras: Arrays, cotangents: Sequence[Any]
    ) -> Sequence[jax.Array]:
        return cotangents

    def gradients(self, elements: Elements, *coefficients: Any) -> dict[int, jax.Array]:
        return {0: coefficients[0]}

    def plain(self, inputs: Arrays) -> Arrays:
        return (
            _narrowed(self.read_plainly(inputs, 0)[0].sum(self.axes, keepdims=True), inputs[0]),
        )


@dataclasses.dataclass(frozen=True)
class Prod(Reduction):
    """An element's gradient is the product of the others, and a zero or an infinity cannot be divided out.

    So those are counted instead, NaN as one of each. The product of the rest is kept as a logarithm
    too, for when it leaves the range of floats.
    """

    name = "prod"

    @property
    def signature(self) -> Signature:
        return self.signature_with([self.row_axes], extras=4)

    def factors(self, x: jax.Array) -> Arrays:
        """The part that can be divided out, its logarithm, and whether `x` counts as a zero and as an infinity."""
        positive, finite = jnp.abs(x) > 0, jnp.abs(x) < jnp.inf
        ordinary = jnp.where(positive & finite, x, 1 - 2 * indicator(x < 0, x.dtype))
        return (
            ordinary,
            registers.log2(jnp.abs(ordinary)),
            *(1 - indicator(y, x.dtype) for y in (positive, finite)),
        )

    def forward(self, inputs: Arrays, split: Split, *, extras: bool) -> Arrays:
        def terms(elements: Elements) -> Arrays:
            x = self.read_or(elements, 1.0)
            return (x, *self.factors(x)) if extras else (x,)

        folds = (Fold("prod"), Fold("prod"), *[Fold("sum")] * 3) if extras else (Fold("prod"),)
        product, *statistics = self.rows(inputs[0].shape, split).reduce(
            inputs, Together(folds), terms
        )
        return product.astype(inputs[0].dtype), *statistics

    def coefficients(
        self, rows: Rows, extras: Arrays, cotangents: Sequence[Any]
    ) -> Sequence[jax.Array]:
        product, logarithm, zeros, infinities = extras
        in_range = (jnp.abs(product) >= jnp.finfo(product.dtype).tiny) & jnp.isfinite(product)
        signed = jnp.where(jnp.signbit(product), -cotangents[0], cotangents[0])
        return signed, jnp.where(in_range, jnp.abs(product), 0), logarithm, zeros, infinities

    def gradients(self, elements: Elements, *coefficients: Any) -> dict[int, jax.Array]:
        cotangent, size, logarithm, zeros, infinities = coefficients
        ordinary, own_logarithm, zero, infinity = self.factors(self.read(elements))
        rest = jnp.where(
            size > 0,
            registers.divide(size, jnp.abs(ordinary)),
            registers.exp2(logarithm - own_logarithm),
        )
        beside_infinity = jnp.where(zeros > zero, jnp.nan, jnp.inf).astype(rest.dtype)
        others = jnp.where(
            infinities > infinity, beside_infinity, jnp.where(zeros > zero, 0.0, rest)
        )
        return {0: jnp.where(ordinary < 0, -cotangent, cotangent) * others}

    def plain(self, inputs: Arrays) -> Arrays:
        return (
            _narrowed(self.read_plainly(inputs, 1)[0].prod(self.axes, keepdims=True), inputs[0]),
        )


def _narrowed(result: jax.Array, x: jax.Array) -> jax.Array:
    """Floats keep their dtype. Integers are promoted, as `jnp` promotes them."""
    return result.astype(x.dtype) if jnp.issubdtype(x.dtype, jnp.inexact) else result
