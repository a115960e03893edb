"""Cross-entropy."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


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
) -> Any:
    logits, labels = jnp.asarray(logits), jnp.asarray(labels)
    counted = jnp.ones(labels.shape, bool) if where is None else jnp.asarray(where, bool)
    x: Any = jnp.where(counted[..., None], logits.astype(_wide(logits.dtype)), 0)
    if soft_cap is not None:
        x = soft_cap * jnp.tanh(x / soft_cap)
    if temperature is not None:
        x = x / temperature

    log_p, lse = jax.nn.log_softmax(x), jax.nn.logsumexp(x, -1)
    is_label = jax.nn.one_hot(labels, x.shape[-1], dtype=bool)
    loss = (1 - label_smoothing) * -jnp.sum(log_p, -1, where=is_label)
    if isinstance(label_smoothing, jax.Array) or label_smoothing:
        loss += label_smoothing * -log_p.mean(-1)
    loss = jnp.where(is_label.any(-1), loss + z_loss * lse**2, jnp.nan)

    entropy = -jnp.sum(jnp.exp(log_p) * jnp.where(log_p == -jnp.inf, 0, log_p), -1)
    extras = {"lse": lse, "entropy": entropy, "argmax": x.argmax(-1).astype(jnp.int32)}
    results = (loss, {name: extras[name] for name in aux}) if aux else loss
    return jax.tree.map(lambda result: jnp.where(counted, result, 0), results)


def linear_cross_entropy(
    hidden: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    vocab_axis: int = 1,
    vocab_size: int | None = None,
    where: ArrayLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    **as_cross_entropy: Any,
) -> Any:
    hidden, weight = (
        jnp.asarray(hidden),
        jnp.moveaxis(jnp.asarray(weight), vocab_axis, 1)[:, :vocab_size],
    )
    if where is not None:
        hidden = jnp.where(jnp.asarray(where)[..., None], hidden, 0)
    dtype = _wide(jnp.result_type(hidden, weight))
    logits = jnp.dot(hidden.astype(dtype), weight.astype(dtype), precision=precision)
    if bias is not None:
        logits += jnp.broadcast_to(jnp.asarray(bias)[:vocab_size].astype(dtype), logits.shape)
    return cross_entropy(logits, labels, where=where, **as_cross_entropy)


def _wide(dtype: Any) -> Any:
    return jnp.float64 if dtype == jnp.float64 else jnp.float32
