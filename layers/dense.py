"""Hands a call to a function that needs every logit in memory: Flax's own, or the user's."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from tilemax import attention
from tilemax.reference.attention import masked_logits


def attend(
    flax_function: Callable[..., jax.Array],
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    logit_options: dict[str, Any],
    sinks: jax.Array | None,
    **flax_options: Any,
) -> jax.Array:
    """Runs Flax's function.

    What it has no argument for goes in as a bias, and a sink as one more key, the last.
    """
    logits, visible = logits_of(q, k, v, logit_options)
    # linen's function knows no grouped heads.
    k, v = (
        jnp.repeat(x, q.shape[-2] // x.shape[-2], axis=-2) for x in without_unseen(visible, k, v)
    )
    bias = logit_options["bias"]
    if changes_logits(logit_options) or sinks is not None:
        if flax_options.get("qk_attn_weights_einsum"):
            raise ValueError(
                "qk_attn_weights_einsum cannot be combined with a scale, a score, a cap or sinks"
            )
        q, bias = jnp.zeros_like(q), logits
    if sinks is not None:
        sink_column = jnp.broadcast_to(
            sinks.astype(logits.dtype)[:, None, None], (*logits.shape[:-1], 1)
        )
        bias = jnp.concatenate([logits, sink_column], axis=-1)
        visible = jnp.concatenate([visible, jnp.ones_like(sink_column, bool)], axis=-1)
        k, v = (jnp.pad(x, [(0, 0)] * (x.ndim - 3) + [(0, 1), (0, 0), (0, 0)]) for x in (k, v))
    out = flax_function(q, k, v, bias, visible, **flax_options)
    # Only under one of Flax's own masks does a row that sees nothing get Flax's mean.
    return (
        out
        if logit_options["mask"] is not None
        else jnp.where(visible.any(-1).mT[..., None], out, 0)
    )


def logits_of(
    q: jax.Array, k: jax.Array, v: jax.Array, logit_options: dict[str, Any]
) -> tuple[jax.Array, jax.Array]:
    """The logits and which of them are visible.

    The formula checks nothing, so `attention` sees the call first.
    """
    jax.eval_shape(functools.partial(attention, **logit_options, backend="xla"), q, k, v)
    return masked_logits(q, k, **logit_options)


def without_unseen(visible: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
    """Keys or values that no query sees may be NaN, which a zero weight would not remove."""
    seen = visible.any((-3, -2))[..., None, None]
    return [jnp.where(seen | jnp.isfinite(x), x, 0) for x in arrays]


def changes_logits(logit_options: dict[str, Any]) -> bool:
    variant = logit_options["variant"]
    changes = (
        logit_options["scale"],
        variant.query_transform,
        variant.logits_transform,
        variant.soft_cap,
    )
    return any(change is not None for change in changes)
