"""`logsumexp`."""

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
from tilemax.kernels.rows.softmax import normalizer
from tilemax.kernels.tile.reducers import widen
from tilemax.kernels.tile.summaries import Exponentials, finite
from tilemax.kernels.transforms.debugging import opaque
from tilemax.kernels.transforms.operation import Arrays, Signature
from tilemax.kernels.transforms.sharding import Split


@opaque
def logsumexp(
    a: ArrayLike,
    axis: Axis = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
    where: ArrayLike | None = None,
    *,
    prologue: Prologue | None = None,
    backend: Backend | None = None,
) -> Any:
    """`log(sum(b * exp(a)))` along `axis`, as `jax.nn.logsumexp`.

    With `return_sign` the result is the logarithm of the sum's size, and its sign. Elements where
    `where` is False or `b` is 0 take no part. `prologue(x, ix)` transforms each element of `a` as
    it is loaded.
    """
    inputs = [arguments.inexact(a, "a")] if b is None else _with_weights(a, b)
    axes = arguments.reduced_axes(axis, inputs[0].ndim)
    settings = dict[str, Any](weighted=b is not None, signed=bool(return_sign))
    result, *sign = arguments.apply(LogSumExp, inputs, axes, where, prologue, backend, **settings)
    result, *sign = (arguments.without(axes, x, keepdims) for x in (result, *sign))
    return (result, *sign) if return_sign else result


def _with_weights(a: Any, b: Any) -> list[jax.Array]:
    a, b = arguments.array(a, "a"), arguments.array(b, "b")
    shape = arguments.common_shape({"a": a, "b": b})
    a = arguments.inexact(a.astype(jnp.result_type(a, b)), "a")
    return [jnp.broadcast_to(a, shape), arguments.with_rank_of(shape, b.astype(a.dtype), "b")]


@dataclasses.dataclass(frozen=True)
class LogSumExp(Reduction):
    name = "logsumexp"
    weighted: bool
    signed: bool

    @property
    def own_inputs(self) -> int:
        return 1 + self.weighted

    @property
    def signature(self) -> Signature:
        return self.signature_with([self.row_axes] * (1 + self.signed), extras=2)

    def visible(self, elements: Elements) -> Elements:
        elements = super().visible(elements)
        return elements.only(widen(elements.values[1]) != 0) if self.weighted else elements

    def forward(self, inputs: Arrays, split: Split, *, extras: bool) -> Arrays:
        def terms(elements: Elements) -> Sequence[Any]:
            weight = (
                self.visible(elements).masked(widen(elements.values[1]), 0.0)
                if self.weighted
                else 1.0
            )
            return self.read_or(elements, -jnp.inf), weight

        maximum, total = self.rows(inputs[0].shape, split).reduce(inputs, Exponentials(), terms)
        return *self.results(maximum, total, inputs[0].dtype), *((maximum, total) if extras else ())

    def results(self, maximum: jax.Array, total: jax.Array, dtype: Any) -> Arrays:
        size = jnp.abs(total) if self.signed else total
        # A sum of nothing has no logarithm to differentiate.
        result = jnp.where(
            size == 0, -jnp.inf, finite(maximum) + jnp.log(jnp.where(size == 0, 1, size))
        )
        if not self.signed:
            return (result.astype(dtype),)
        # A complex number's size is real.
        return result.astype(jnp.finfo(dtype).dtype), jnp.sign(total).astype(dtype)

    def coefficients(
        self, rows: Rows, extras: Arrays, cotangents: Sequence[Any]
    ) -> Sequence[jax.Array]:
        maximum, total = extras
        scale = (
            jnp.zeros_like(total)
            if cotangents[0] is None
            else cotangents[0] * normalizer(maximum, total)
        )
        return finite(maximum), scale

    def gradients(self, elements: Elements, *coefficients: Any) -> dict[int, jax.Array]:
        maximum, scale = coefficients
        share = registers.exp(self.read(elements) - maximum) * scale
        return {0: share * widen(elements.values[1]), 1: share} if self.weighted else {0: share}

    def plain(self, inputs: Arrays) -> Arrays:
        x, where = self.read_plainly(inputs, -jnp.inf)
        weight: Any = 1
        if self.weighted:
            weight = widen(inputs[1]) if where is None else jnp.where(where, widen(inputs[1]), 0)
            x = jnp.where(weight != 0, x, -jnp.inf)
        maximum = jax.lax.stop_gradient(x.real.max(self.axes, keepdims=True, initial=-jnp.inf))
        total = jnp.sum(weight * jnp.exp(x - finite(maximum)), self.axes, keepdims=True)
        return self.results(maximum, total, inputs[0].dtype)
