"""The quantities of a row of logits that the losses weigh and sum, and their one-pass gradients."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp

from tilemax.kernels.dispatch.backends import Choice
from tilemax.kernels.mosaic import registers
from tilemax.kernels.rows.elements import Elements, WholeArrays
from tilemax.kernels.rows.extrema import first_position
from tilemax.kernels.rows.operation import Reduction
from tilemax.kernels.rows.skeleton import Rows
from tilemax.kernels.rows.softmax import normalizer
from tilemax.kernels.tile.reducers import wide_dtype
from tilemax.kernels.tile.summaries import (
    NO_POSITION,
    Exponentials,
    Extremum,
    Fold,
    Statistics,
    Summary,
    Together,
    finite,
)
from tilemax.kernels.transforms.operation import Arrays, Signature
from tilemax.kernels.transforms.sharding import Split

# "nll" is the loss for the label, and "uniform" the mean of that loss over all classes.
Quantity = Literal["nll", "lse", "uniform", "entropy", "argmax"]


@dataclasses.dataclass(frozen=True)
class CrossEntropy(Reduction):
    """The inputs start with the logits and the labels.

    There is a result for each of `quantities`.
    """

    name = "cross_entropy"
    classes: int  # Over all shards, without padding.
    quantities: tuple[Quantity, ...]

    @property
    def own_inputs(self) -> int:
        return 2

    @property
    def indexed_axes(self) -> frozenset[int]:
        return frozenset({-1})

    @property
    def exponentials(self) -> Exponentials:
        return Exponentials(moment="entropy" in self.quantities)

    @property
    def signature(self) -> Signature:
        return self.signature_with(
            [self.row_axes] * len(self.quantities), extras=len(self.exponentials.empty)
        )

    @property
    def streamed(self) -> tuple[Summary, ...]:
        """The exponentials, and if they are wanted the mean logit and the greatest."""
        optional: dict[Quantity, Summary] = {"uniform": Fold("sum"), "argmax": Extremum("max")}
        return self.exponentials, *(
            summary for name, summary in optional.items() if name in self.quantities
        )

    @property
    def summary(self) -> Summary:
        """The label's logit comes last, as a sum to which all the other parts of a row add 0."""
        return Together((*self.streamed, Fold("sum")))

    def terms(self, elements: Elements) -> list[jax.Array | float]:
        visible, x = self.visible(elements), self.read(elements)
        logit = visible.masked(x, -jnp.inf)
        terms: list[jax.Array | float] = [logit, *(1.0, 0.0)[: 1 + self.exponentials.moment]]
        if "uniform" in self.quantities:
            terms.append(visible.masked(x, 0) * (1 / max(self.classes, 1)))
        if "argmax" in self.quantities:
            terms += [logit, visible.masked(elements.position(), NO_POSITION)]
        return terms

    def label_logit(self, inputs: Arrays) -> jax.Array:
        """Looking it up costs less than comparing every class with the label.

        It is 0 if the label is elsewhere.
        """
        labels, classes = inputs[1], inputs[0].shape[-1]
        if classes == 0:
            return jnp.zeros(labels.shape, wide_dtype(inputs[0].dtype))
        picked = [
            x if x.shape[-1] == 1 else jnp.take_along_axis(x, labels, -1, mode="clip")
            for x in inputs
        ]
        return jnp.where(
            (labels >= 0) & (labels < classes), self.read(WholeArrays(picked, labels.shape)), 0
        )

    def statistics(self, inputs: Arrays) -> Statistics:
        """Those of `summary`, for some classes. The labels count from the first of them."""
        streamed = self.rows(inputs[0].shape, {}).reduce(
            inputs, Together(self.streamed), self.terms
        )
        return *streamed, jnp.broadcast_to(self.label_logit(inputs), streamed[0].shape)

    def results(self, statistics: Statistics, *, extras: bool) -> Arrays:
        count = len(self.exponentials.empty)
        (maximum, total, *moment), (*others, picked) = statistics[:count], statistics[count:]
        # The logarithm is added last, as it would vanish beside a huge maximum.
        shift, log_total = finite(maximum), jnp.log(total)
        found = {
            "nll": lambda: shift - picked + log_total,
            "lse": lambda: shift + log_total,
            "uniform": lambda: shift - others[0] + log_total,
            "entropy": lambda: log_total - moment[0] / total,
            "argmax": lambda: first_position(others[-1]),
        }
        return *(found[name]() for name in self.quantities), *(statistics[:count] if extras else ())

    def forward(self, inputs: Arrays, split: Split, *, extras: bool) -> Arrays:
        rows = self.rows(inputs[0].shape, split)
        statistics = self.statistics(starting_at(rows.offset(-1), inputs))
        return self.results(rows.across_devices(self.summary, statistics), extras=extras)

    def coefficients(
        self, rows: Rows, extras: Arrays, cotangents: Sequence[Any]
    ) -> Sequence[jax.Array]:
        """It is `exp(gap) * (scale - slope * gap) - at_label - everywhere`, `gap = x - maximum`."""
        maximum, total, *moment = extras
        given = {
            name: x for name, x in zip(self.quantities, cotangents, strict=True) if x is not None
        }
        nll, lse, uniform, entropy = (
            given.get(x, jnp.zeros_like(total)) for x in ("nll", "lse", "uniform", "entropy")
        )
        inverse = normalizer(maximum, total)
        scale = (nll + lse + uniform + (entropy * moment[0] * inverse if moment else 0)) * inverse
        everywhere = [uniform / max(self.classes, 1)] if "uniform" in self.quantities else []
        return finite(maximum), scale, nll, *everywhere, *([entropy * inverse] if moment else [])

    def gradients(self, elements: Elements, *coefficients: Any) -> dict[int, jax.Array]:
        maximum, scale, at_label, *others = coefficients
        gap = self.read(elements) - maximum
        weight = registers.exp(gap)
        if "entropy" in self.quantities:
            scale = scale - others[-1] * jnp.where(weight == 0, 0.0, gap)
        gradient = weight * scale - others[0] if "uniform" in self.quantities else weight * scale
        return {0: jnp.where(elements.is_at(-1, elements.values[1]), gradient - at_label, gradient)}

    def backward(
        self,
        inputs: Arrays,
        outputs: Arrays,
        cotangents: Sequence[Any],
        wanted: tuple[int, ...],
        split: Split,
    ) -> Arrays:
        offset = self.rows(inputs[0].shape, split).offset(-1)
        return super().backward(starting_at(offset, inputs), outputs, cotangents, wanted, split)

    def plain(self, inputs: Arrays) -> Arrays:
        x, where = self.read_plainly(inputs, -jnp.inf)
        bare = dataclasses.replace(self, choice=Choice("xla"), prologue=None)
        return self.results(
            bare.statistics((x, inputs[1], *([] if where is None else [where]))), extras=False
        )


def starting_at(first_class: Any, inputs: Sequence[jax.Array]) -> Arrays:
    """The inputs, with labels that count from `first_class`."""
    return inputs[0], inputs[1] - first_class, *inputs[2:]
