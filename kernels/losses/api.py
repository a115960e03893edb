"""`cross_entropy` and `linear_cross_entropy`."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from tilemax.kernels.dispatch.backends import Backend, Choice
from tilemax.kernels.losses import linear
from tilemax.kernels.losses.arguments import Options, Targets, floats
from tilemax.kernels.losses.operation import CrossEntropy
from tilemax.kernels.rows import arguments
from tilemax.kernels.rows.skeleton import Rows
from tilemax.kernels.tile.reducers import wide_dtype
from tilemax.kernels.transforms.debugging import opaque


@opaque
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    where: ArrayLike | None = None,
    soft_cap: ArrayLike | None = None,
    temperature: ArrayLike | None = None,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    aux: Sequence[str] = (),
    backend: Backend | None = None,
) -> Any:
    """The float32 loss for each integer label, from `logits` whose last axis runs over the classes.

    The logits are capped and then divided by `temperature`. With smoothing `e`, the loss is `(1 -
    e) * nll + e * (lse - mean logit) + z_loss * lse**2`. It is 0 where `where` is False, and
    otherwise NaN for a label that is no class. With `aux`, any of "lse", "entropy" and "argmax",
    the result is `(loss, dict)`.
    """
    logits = floats(logits, "logits")
    wide = jax.ShapeDtypeStruct(logits.shape, wide_dtype(logits.dtype))
    targets = Targets.checked(labels, where, logits.shape[:-1], logits.shape[-1])
    options = Options.checked(
        wide.dtype,
        aux,
        soft_cap=soft_cap,
        temperature=temperature,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
    )
    program, operands = options.prologue(wide)
    masks = [] if targets.where is None else [targets.where[..., None]]
    choice = _choose("cross_entropy", backend, logits, logits.dtype)
    operation = CrossEntropy(
        choice, logits.ndim, (-1,), bool(masks), program, logits.shape[-1], options.quantities
    )
    return options.finish(operation(logits, targets.labels[..., None], *masks, *operands), targets)


@opaque
def linear_cross_entropy(
    hidden: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    vocab_axis: int = 1,
    vocab_size: int | None = None,
    where: ArrayLike | None = None,
    soft_cap: ArrayLike | None = None,
    temperature: ArrayLike | None = None,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    aux: Sequence[str] = (),
    precision: lax.PrecisionLike = None,
    backend: Backend | None = None,
) -> Any:
    """`cross_entropy(hidden @ weight + bias, labels, ...)`, without ever storing the logits.

    `weight` is `(features, classes)`, or `(classes, features)` with `vocab_axis=0`, as a tied
    embedding is. Classes from `vocab_size` on are padding, and take no part.
    """
    hidden, weight = floats(hidden, "hidden"), floats(weight, "weight")
    vocab_axis, classes = _vocabulary(hidden, weight, vocab_axis, vocab_size)
    dtype = jnp.result_type(hidden, weight)
    stored = weight.shape[vocab_axis]
    logits = jax.ShapeDtypeStruct((*hidden.shape[:-1], stored), wide_dtype(dtype))
    targets = Targets.checked(labels, where, hidden.shape[:-1], classes)
    options = Options.checked(
        logits.dtype,
        aux,
        soft_cap=soft_cap,
        temperature=temperature,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
    )
    if bias is not None:
        bias = floats(bias, "bias")
        if bias.shape != (stored,):
            raise ValueError(
                f"bias must have shape {(stored,)}, one for each class of weight, "
                f"got shape {bias.shape}"
            )
        bias = arguments.with_rank_of(logits.shape, bias, "bias")
    program, operands = options.prologue(logits, bias)
    masks = (
        [] if classes == stored else [arguments.mask(jnp.arange(stored) < classes, logits.shape)]
    )
    # An ignored row may hold NaN, which would reach the weight's gradient.
    if targets.where is not None:
        hidden = jnp.where(targets.where[..., None], hidden, 0)

    block = linear.block_size(math.prod(hidden.shape[:-1]), stored)
    one_block = logits.update(shape=(*hidden.shape[:-1], min(block, stored)))
    choice = _choose("linear_cross_entropy", backend, one_block, dtype)
    loss = CrossEntropy(
        choice, hidden.ndim, (-1,), bool(masks), program, classes, options.quantities
    )
    # The backward pass is traced later, perhaps outside the caller's `default_matmul_precision`.
    precision = jax.config.jax_default_matmul_precision if precision is None else precision  # type: ignore[attr-defined]
    operation = linear.LinearCrossEntropy(choice, loss, vocab_axis, block, precision)
    results = operation(hidden, weight, targets.labels[..., None], *masks, *operands)
    return options.finish(results, targets)


def _choose(
    op: str, backend: Backend | None, logits: jax.Array | jax.ShapeDtypeStruct, dtype: Any
) -> Choice:
    def tiles(choice: Choice) -> Any:
        return Rows(CrossEntropy.name, choice, logits.shape, (-1,)).tiling([logits])

    return arguments.choose(op, backend, logits, (-1,), arguments.dtype_obstacle(dtype), tiles)


def _vocabulary(
    hidden: jax.Array, weight: jax.Array, vocab_axis: Any, vocab_size: Any
) -> tuple[int, int]:
    """The weight's class axis, counted from the end, and how many classes are not padding."""
    if not isinstance(vocab_axis, numbers.Integral) or vocab_axis not in range(-2, 2):
        raise ValueError(f"vocab_axis must be 0 or 1, got {vocab_axis!r}")
    axis = int(vocab_axis) % 2 - 2
    if weight.ndim != 2 or weight.shape[-3 - axis] != hidden.shape[-1]:
        expected = (
            f"({hidden.shape[-1]}, classes)" if axis == -1 else f"(classes, {hidden.shape[-1]})"
        )
        raise ValueError(
            f"weight must have shape {expected} with vocab_axis={vocab_axis}, "
            f"got shape {weight.shape}"
        )
    stored = weight.shape[axis]
    if vocab_size is not None and not (
        isinstance(vocab_size, numbers.Integral) and 0 < int(vocab_size) <= stored
    ):
        raise ValueError(
            f"vocab_size must be a static integer from 1 to weight's {stored} classes, "
            f"got {vocab_size!r}"
        )
    return axis, stored if vocab_size is None else int(vocab_size)
