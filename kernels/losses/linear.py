"""Cross-entropy of `hidden @ weight`, a block of classes at a time.

The backward pass makes each block again.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tilemax.kernels.losses.operation import CrossEntropy, starting_at
from tilemax.kernels.tile.reducers import Reducer, wide_dtype
from tilemax.kernels.tile.summaries import NO_POSITION, Statistics
from tilemax.kernels.transforms.operation import Arrays, Operation, Signature
from tilemax.kernels.transforms.sharding import Split

# A block is this share of the classes, within these limits: wide enough for the matmuls to be bound
# by arithmetic.
_SHARE, _NARROWEST, _WIDEST = 32, 512, 4096
# But with few tokens, a block has at least this many logits, or launching its kernels would take
# longer than they do.
_FEWEST_LOGITS = 2**22
_FEATURES, _CLASSES = 50, 51  # Subscripts for einsum. The leading axes take theirs from 0 up.


def block_size(tokens: int, classes: int) -> int:
    for_few_tokens = 0 if jax.export.is_symbolic_dim(tokens) else _FEWEST_LOGITS // max(tokens, 1)
    size = max(min(classes // _SHARE, _WIDEST), _NARROWEST, for_few_tokens)
    return size // 128 * 128


@dataclasses.dataclass(frozen=True)
class LinearCrossEntropy(Operation):
    """The inputs are `hidden`, `weight`, and those of `loss` after its logits.

    Its mask hides the padding classes.
    """

    loss: CrossEntropy
    vocab_axis: int  # Of the weight, counted from the end.
    block: int
    precision: Any

    @property
    def signature(self) -> Signature:
        signature, (*tokens, classes) = self.loss.signature, self.loss.full_axes
        weight = ("features", classes) if self.vocab_axis == -1 else (classes, "features")
        return dataclasses.replace(
            signature,
            inputs=((*tokens, "features"), weight, *signature.inputs[1:]),
            deciding=frozenset({1}),
            remedy="reshard hidden and weight so that every device has all the features",
        )

    @property
    def of_logits(self) -> CrossEntropy:
        return dataclasses.replace(self.loss, choice=self.choice)

    def forward(self, inputs: Arrays, split: Split, *, extras: bool) -> Arrays:
        loss, shape = self.of_logits, self._logits_shape(inputs)
        rows, dtype = loss.rows(shape, split), wide_dtype(_product_dtype(inputs))

        def add_block(start: Any, size: int, so_far: Statistics) -> Statistics:
            _, own = self._block(inputs, start, size, rows.offset(-1))
            found = loss.statistics(own)
            found = tuple(
                jnp.where(x == NO_POSITION, x, x + start) if x.dtype == jnp.int32 else x
                for x in found
            )
            return loss.summary.merge([so_far, found], Reducer())

        empty = tuple(
            jnp.full((*shape[:-1], 1), x, dtype if isinstance(x, float) else None)
            for x in loss.summary.empty
        )
        statistics = self._over_blocks(shape[-1], add_block, empty)
        return loss.results(rows.across_devices(loss.summary, statistics), extras=extras)

    def backward(
        self,
        inputs: Arrays,
        outputs: Arrays,
        cotangents: Sequence[Any],
        wanted: tuple[int, ...],
        split: Split,
    ) -> Arrays:
        loss, shape, hidden = self.of_logits, self._logits_shape(inputs), inputs[0]
        rows, wide = loss.rows(shape, split), wide_dtype(_product_dtype(inputs))
        coefficients = loss.coefficients(rows, outputs[len(cotangents) :], cotangents)
        numbers = sorted({max(i - 1, 0) for i in wanted})  # Among the inputs of `loss`.
        # Small probabilities would underflow in float16.
        dtypes = dict.fromkeys(numbers, wide) | {
            0: jnp.bfloat16 if _product_dtype(inputs) == jnp.bfloat16 else wide
        }

        def add_block(start: Any, size: int, totals: dict[int, jax.Array]) -> dict[int, jax.Array]:
            weight, own = self._block(inputs, start, size, rows.offset(-1))
            pulled = loss.pull_back(
                loss.rows(own[0].shape, {}), own, coefficients, loss.gradients, numbers, dtypes
            )
            parts = {i + 1: x for i, x in zip(numbers, pulled, strict=True) if i}
            if 0 in wanted:
                parts[0] = self._product("hidden", inputs, logits=pulled[0], weight=weight)
            if 1 in wanted:
                parts[1] = self._product("weight", inputs, hidden=hidden, logits=pulled[0])
            return {
                i: self._added(total, parts[i], self._class_axis(inputs, i), start)
                for i, total in totals.items()
            }

        totals = {
            i: jnp.zeros(inputs[i].shape, inputs[i].dtype if i == 1 else wide) for i in wanted
        }
        totals = self._over_blocks(shape[-1], add_block, totals)
        if 0 in wanted and rows.split:
            totals[0] = lax.psum(totals[0], rows.split[-1])
        return tuple(totals[i].astype(inputs[i].dtype) for i in wanted)

    def plain(self, inputs: Arrays) -> Arrays:
        return self.loss.plain(self._block(inputs, 0, self._logits_shape(inputs)[-1], 0)[1])

    def _logits_shape(self, inputs: Arrays) -> tuple[int, ...]:
        return *inputs[0].shape[:-1], inputs[1].shape[self.vocab_axis]

    def _over_blocks(self, classes: int, step: Callable[[Any, int, Any], Any], state: Any) -> Any:
        whole, rest = divmod(classes, self.block)
        if whole:
            starts = jnp.arange(whole, dtype=jnp.int32) * self.block
            state, _ = lax.scan(
                lambda state, start: (step(start, self.block, state), None), state, starts
            )
        return step(jnp.int32(whole * self.block), rest, state) if rest else state

    def _class_axis(self, inputs: Arrays, number: int) -> int | None:
        if number == 1:
            return self.vocab_axis
        return -1 if number and inputs[number].shape[-1] != 1 else None

    def _block(
        self, inputs: Arrays, start: Any, size: int, offset: Any
    ) -> tuple[jax.Array, Arrays]:
        """The weight for `size` classes from `start` in this shard, and `loss`'s inputs there."""
        hidden, weight, *others = (
            x
            if (axis := self._class_axis(inputs, i)) is None
            else lax.dynamic_slice_in_dim(x, start, size, axis)
            for i, x in enumerate(inputs)
        )
        if self.loss.masked:  # Padding may hold NaN, which a gradient of 0 would not stop.
            real = others[1].reshape(*others[1].shape[: weight.ndim - 2], 1, -1)
            weight = jnp.where(jnp.swapaxes(real, -1, self.vocab_axis), weight, 0)
        logits = self._product("logits", inputs, hidden=hidden, weight=weight)
        return weight, starting_at(offset + start, [logits, *others])

    def _product(self, result: str, inputs: Arrays, **factors: jax.Array) -> jax.Array:
        """One of hidden, weight and logits from the other two.

        A weight is shared along its batch axes of size 1.
        """
        leading, batch = range(inputs[0].ndim - 1), inputs[1].shape[:-2]
        shared = [axis for axis, size in enumerate(batch) if size == 1]
        matrix = [_FEATURES, _CLASSES] if self.vocab_axis == -1 else [_CLASSES, _FEATURES]
        subscripts = {
            "hidden": [*leading, _FEATURES],
            "logits": [*leading, _CLASSES],
            "weight": [*(axis for axis in range(len(batch)) if axis not in shared), *matrix],
        }
        squeezed = {
            name: jnp.squeeze(x, shared) if name == "weight" else x for name, x in factors.items()
        }
        operands: list[Any] = [
            item for name, x in squeezed.items() for item in (x, subscripts[name])
        ]
        wide = wide_dtype(_product_dtype(inputs))
        product = jnp.einsum(
            *operands, subscripts[result], precision=self.precision, preferred_element_type=wide
        )
        return jnp.expand_dims(product, shared) if result == "weight" else product

    @staticmethod
    def _added(total: jax.Array, part: jax.Array, class_axis: int | None, start: Any) -> jax.Array:
        part = part.astype(total.dtype)
        return (
            total + part
            if class_axis is None
            else lax.dynamic_update_slice_in_dim(total, part, start, class_axis)
        )


def _product_dtype(inputs: Arrays) -> Any:
    """A narrower weight is promoted a block at a time."""
    return jnp.promote_types(inputs[0].dtype, inputs[1].dtype)
