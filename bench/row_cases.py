"""The cases for softmax, reductions, `for_each` and the losses, each beside plain JAX."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench.cases import Case, Peer, Scale, Work, size_in_bytes


def _rows(scale: Scale, columns: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((scale.elements // columns, columns), scale.dtype)


def _case(
    family: str,
    label: str,
    ours: Any,
    plain: Callable[..., Any],
    inputs: tuple[Any, ...],
    **passes: int,
) -> Case:
    """`passes` counts, for each direction, the full-size reads and writes that it needs."""
    work = {
        direction: Work(count * size_in_bytes(inputs[0])) for direction, count in passes.items()
    }
    return Case(family, label, ours, inputs, work, {"XLA": Peer(plain, autotunes=True)})


def copy(scale: Scale) -> Case:
    """The bandwidth that the others are a share of."""
    x = _rows(scale, scale.columns[0])
    return Case(
        "copy",
        f"{x.size} elements",
        None,
        (x,),
        {"forward": Work(2 * size_in_bytes(x))},
        {"XLA": Peer(jnp.copy)},
    )


def softmaxes(scale: Scale) -> Iterator[Case]:
    for name, lengths in (("softmax", scale.columns), ("log_softmax", scale.columns[::-2][::-1])):
        for columns in lengths:
            yield _case(
                name,
                f"{columns} columns",
                lambda ops, x, name=name: getattr(ops, name)(x),
                getattr(jax.nn, name),
                (_rows(scale, columns),),
                forward=2,
                backward=3,
            )


def reductions(scale: Scale) -> Iterator[Case]:
    x = _rows(scale, scale.columns[len(scale.columns) // 2])

    def reduction(name: str, axis: int | None, **passes: int) -> Case:
        plain = jax.nn.logsumexp if name == "logsumexp" else getattr(jnp, name)
        label = f"{name} of {x.shape[0]} x {x.shape[1]}, axis {axis}"
        ours = lambda ops, x: getattr(ops, name)(x, axis=axis)  # noqa: E731
        return _case("reductions", label, ours, lambda x: plain(x, axis=axis), (x,), **passes)

    yield reduction("logsumexp", 1, forward=1, backward=2)
    yield from (reduction("sum", axis, forward=1) for axis in (1, 0, None))
    yield reduction("max", 1, forward=1, backward=2)
    yield from (
        reduction(name, axis, forward=1)
        for name, axis in (("min", 0), ("argmax", 1), ("argmin", 0))
    )
    yield _case(
        "reductions",
        f"prod of 1 + x / 128, {x.shape[0]} x {x.shape[1]}, axis 1",
        lambda ops, x: ops.prod(x, axis=1, prologue=lambda x, ix: 1 + x / 128),
        lambda x: jnp.prod(1 + x.astype(jnp.float32) / 128, axis=1).astype(x.dtype),
        (x,),
        forward=1,
    )


def callbacks(scale: Scale) -> Iterator[Case]:
    x = _rows(scale, scale.columns[-1])
    temperatures = np.linspace(0.5, 2, x.shape[0], dtype=np.float32)
    yield _case(
        "callbacks",
        f"softmax with a temperature per row, {x.shape[1]} columns",
        lambda ops, x, temperatures: ops.softmax(x, prologue=lambda x, ix: x / temperatures[ix[0]]),
        lambda x, temperatures: jax.nn.softmax(x / temperatures[:, None]).astype(x.dtype),
        (x, temperatures),
        forward=2,
        backward=3,
    )
    yield _case(
        "callbacks",
        "for_each, exact GELU",
        lambda ops, x: ops.for_each(lambda x, ix: x * (1 + jax.lax.erf(x / math.sqrt(2))) / 2, x),
        lambda x: jax.nn.gelu(x, approximate=False),
        (x,),
        forward=2,
        backward=3,
    )


def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    logits = logits.astype(jnp.float32)
    return (
        jax.nn.logsumexp(logits, axis=1)
        - jnp.take_along_axis(logits, labels[:, None], axis=1)[:, 0]
    )


def losses(scale: Scale) -> Iterator[Case]:
    def labels(count: int) -> np.ndarray:
        return np.random.default_rng(0).integers(0, scale.classes, count, np.int32)

    logits = _rows(scale, scale.classes)
    yield _case(
        "losses",
        f"cross_entropy, {scale.classes} classes",
        lambda ops, logits, labels: ops.cross_entropy(logits, labels),
        _cross_entropy,
        (logits, labels(logits.shape[0])),
        forward=1,
        backward=2,
    )
    hidden = jax.ShapeDtypeStruct((scale.tokens, scale.width), scale.dtype)
    weight = jax.ShapeDtypeStruct((scale.width, scale.classes), scale.dtype)
    # A power of two, so that scaling the logits down to their usual size rounds nothing.
    shrink = 2.0 ** -math.ceil(math.log2(scale.width) / 2)
    yield Case(
        "losses",
        f"linear_cross_entropy, {scale.tokens} x {scale.width} x {scale.classes}",
        lambda ops, hidden, weight, labels: ops.linear_cross_entropy(
            hidden * shrink, weight, labels
        ),
        (hidden, weight, labels(scale.tokens)),
        {"both": Work(2 * size_in_bytes(hidden, weight), 6 * scale.tokens * weight.size)},
        {
            "XLA": Peer(
                lambda hidden, weight, labels: _cross_entropy(hidden * shrink @ weight, labels),
                autotunes=True,
            )
        },
        autotunes=True,
    )


def beyond_32_bit_indices() -> Case:
    x = jax.ShapeDtypeStruct((16400, 131072), jnp.bfloat16)
    work = {"forward": Work(2 * size_in_bytes(x))}
    return Case(
        "limits", "more than 2**31 elements", lambda ops, x: ops.softmax(x)[-32:], (x,), work
    )
