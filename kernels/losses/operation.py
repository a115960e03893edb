"""What the losses share: quantities of a row of logits, whose gradients take one pass over it."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import ClassVar

import jax
from jax.typing import DTypeLike

from tilemax.kernels.rows.elements import Elements
from tilemax.kernels.rows.operation import Cotangents, Gradients, RowOperation
from tilemax.kernels.tile.summaries import Fold, Statistics, Summary, Together
from tilemax.kernels.transforms.operation import Arrays, Signature
from tilemax.kernels.transforms.sharding import Split

# The results' cotangents, by name and in the form in which the gradient needs them.
Shares = Mapping[str, jax.Array]
Pulled = dict[int, jax.Array]  # Inputs' cotangents, by their numbers.
Dtypes = Mapping[int, DTypeLike]


@dataclasses.dataclass(frozen=True)
class RowLoss(RowOperation):
    """The inputs start with the logits of each of `models`. Their last axis runs over the classes.

    A row's statistics are those that a kernel streams, and then those that are looked up.
    """

    models: ClassVar[int] = 1
    classes: int  # Over all shards, without padding.

    @property
    def own_inputs(self) -> int:
        return 2

    @property
    def registers_in_one_pass(self) -> int:
        """To an element: its logit, and what is made of it."""
        return 2

    @property
    @abc.abstractmethod
    def result_names(self) -> tuple[str, ...]: ...

    @property
    @abc.abstractmethod
    def streamed(self) -> Summary: ...

    @property
    @abc.abstractmethod
    def kept(self) -> int:
        """How many of the first statistics the gradient needs."""

    @abc.abstractmethod
    def terms(self, elements: Elements) -> Sequence[jax.Array | float]: ...

    @abc.abstractmethod
    def results(self, statistics: Statistics) -> Arrays: ...

    @abc.abstractmethod
    def gradients(self, elements: Elements, shares: Shares, kept: Statistics) -> Pulled:
        """For each model's logits, as they are after the prologue."""

    def looked_up(self, inputs: Arrays) -> Statistics:
        """What single classes give. Each is a sum, to which the other parts of a row add 0."""
        return ()

    def starting_at(self, first_class: jax.Array | int, inputs: Arrays) -> Arrays:
        """The inputs of a part of each row, with its classes counted from the part's start."""
        return inputs

    def for_kernel(self, inputs: Arrays) -> Arrays:
        """The inputs, as operands that broadcast to the logits."""
        return inputs

    def shares(self, inputs: Arrays, cotangents: Cotangents) -> Shares:
        pairs = zip(self.result_names, cotangents, strict=True)
        return {name: x for name, x in pairs if x is not None}

    def completed(self, found: Pulled, inputs: Arrays, shares: Shares, kept: Statistics) -> Pulled:
        """What the kernels found, with any part of the gradients that they leave out."""
        return found

    @property
    def signature(self) -> Signature:
        return self.signature_with([self.row_axes] * len(self.result_names), extras=self.kept)

    def summary(self, statistics: Statistics) -> Summary:
        """What merges statistics such as these."""
        sums = len(statistics) - len(self.streamed.empty)
        return Together((self.streamed, *[Fold("sum")] * sums))

    def statistics(self, inputs: Arrays) -> Statistics:
        """Of the classes at hand alone."""
        rows = self.rows(inputs[0].shape, {})
        streamed = rows.reduce(self.for_kernel(inputs), self.streamed, self.terms)
        return *streamed, *self.looked_up(inputs)

    def outputs(self, statistics: Statistics, *, extras: bool) -> Arrays:
        return *self.results(statistics), *statistics[: self.kept * extras]

    def forward(self, inputs: Arrays, split: Split, *, extras: bool) -> Arrays:
        rows = self.rows(inputs[0].shape, split)
        own = self.statistics(self.starting_at(rows.offset(-1), inputs))
        return self.outputs(rows.across_devices(self.summary(own), own), extras=extras)

    def backward(
        self,
        inputs: Arrays,
        outputs: Arrays,
        cotangents: Cotangents,
        wanted: tuple[int, ...],
        split: Split,
    ) -> Arrays:
        own = self.starting_at(self.rows(inputs[0].shape, split).offset(-1), inputs)
        shares, kept = self.shares(inputs, cotangents), outputs[len(cotangents) :]
        found = self.pulled(own, shares, kept, {i: inputs[i].dtype for i in wanted})
        return tuple(found[i] for i in wanted)

    def pulled(self, inputs: Arrays, shares: Shares, kept: Statistics, wanted: Dtypes) -> Pulled:
        """The cotangents of the `wanted` inputs in their types, from the classes at hand."""
        per_row, gradients = self._for_kernel_gradients(shares)
        rows, operands = self.rows(inputs[0].shape, {}), self.for_kernel(inputs)
        found = self.pull_back(rows, operands, [*per_row, *kept], gradients, [*wanted], wanted)
        return self.completed(dict(zip(wanted, found, strict=True)), inputs, shares, kept)

    def in_one_pass(
        self, inputs: Arrays, shares: Shares, wanted: Dtypes, split: Split
    ) -> tuple[Statistics, Pulled]:
        """The streamed statistics of whole rows, and `pulled`, from shares that are known already.

        The logits are read once, if a row fits in registers.
        """
        rows = self.rows(inputs[0].shape, split)
        per_row, gradients = self._for_kernel_gradients(shares)
        operands, to_logits = self.for_kernel(inputs), self.through_prologue(gradients, [0])
        if 0 not in wanted:
            statistics = rows.reduce(operands, self.streamed, self.terms)
            return statistics, self.pulled(inputs, shares, statistics[: self.kept], wanted)

        def finish(elements: Elements, *kept: jax.Array) -> Sequence[jax.Array]:
            return to_logits(elements, *elements.values[len(inputs) :][: len(per_row)], *kept)

        rows = dataclasses.replace(
            rows, name=f"{self.name}_one_pass", least_held=self.registers_in_one_pass
        )
        (gradient,), statistics = rows.normalize(
            (*operands, *per_row),
            self.streamed,
            self.terms,
            lambda row, part: row[: self.kept],
            finish,
            [wanted[0]],
            keep_statistics=True,
        )
        kept, others = statistics[: self.kept], {i: x for i, x in wanted.items() if i}
        found = self.completed({0: gradient}, inputs, shares, kept)
        return statistics, found | self.pulled(inputs, shares, kept, others)

    def _for_kernel_gradients(self, shares: Shares) -> tuple[list[jax.Array], Gradients]:
        """The shares that are one to a row, and `gradients` as a function of those and `kept`."""
        per_row = {name: x for name, x in shares.items() if x.shape[-1] == 1}

        def gradients(elements: Elements, *values: jax.Array) -> Pulled:
            named = dict(zip(per_row, values, strict=False))
            return self.gradients(elements, named, values[len(per_row) :])

        return [*per_row.values()], gradients
