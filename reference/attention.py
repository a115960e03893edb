"""Attention with every logit in memory."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from tilemax.reference import dropout


class Index(NamedTuple):
    """Where one logit is."""

    batch: tuple[jax.Array, ...]
    head: jax.Array
    kv_head: jax.Array
    q: jax.Array
    kv: jax.Array
    q_pos: jax.Array
    kv_pos: jax.Array


@jax.numpy_dtype_promotion("standard")
@jax.numpy_rank_promotion("allow")
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    mask: Any = None,
    bias: ArrayLike | None = None,
    score: Callable[..., Any] | None = None,
    scale: ArrayLike | None = None,
    soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    variant: Any = None,
    q_positions: ArrayLike | None = None,
    kv_positions: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    dropout_broadcast: bool = False,
    precision: Any = None,
    return_lse: bool = False,
) -> Any:
    """`softmax(scale * q k) v`. `precision` permits rounding, of which the definition has none."""
    q, k, v = jnp.asarray(q), jnp.asarray(k), jnp.asarray(v)
    s, visible = masked_logits(
        q, k, mask, bias, score, scale, soft_cap, variant, q_positions, kv_positions
    )
    out_dtype, dtype = q.dtype, s.dtype
    v = _for_each_query_head(v.astype(dtype), visible)

    sink = jnp.asarray(-jnp.inf if sinks is None else sinks, dtype)[..., None, None]
    p, lse = _softmax(
        jnp.concatenate([s, jnp.broadcast_to(sink, (*s.shape[:-1], 1))], axis=-1), axis=-1
    )
    p = p[..., :-1]
    if dropout_rate:
        kept = dropout.kept(dropout_key, dropout_rate, p.shape, broadcast=dropout_broadcast)
        p = jnp.where(kept, p, 0) / (1 - dropout_rate or 1)
    out = jnp.einsum("...hts,...shd->...thd", p, v, precision="highest").astype(out_dtype)
    return (out, lse.mT) if return_lse else out


@jax.numpy_dtype_promotion("standard")
@jax.numpy_rank_promotion("allow")
def masked_logits(
    q: jax.Array,
    k: jax.Array,
    mask: Any = None,
    bias: ArrayLike | None = None,
    score: Callable[..., Any] | None = None,
    scale: ArrayLike | None = None,
    soft_cap: float | None = None,
    variant: Any = None,
    q_positions: ArrayLike | None = None,
    kv_positions: ArrayLike | None = None,
) -> tuple[jax.Array, jax.Array]:
    """What enters the softmax, `(*B, H, T, S)`, and which of it the masks leave visible."""
    dtype = jnp.promote_types(q.dtype, jnp.float32)
    ix = _indices(q, k, q_positions, kv_positions)
    masks, scores = [mask], [score]
    if variant is not None:
        q = q if variant.query_transform is None else variant.query_transform(q)
        masks, scores = [variant.logits_mask, mask], [variant.logits_transform, score]
        soft_cap = soft_cap if variant.soft_cap is None else variant.soft_cap
    visible = jnp.ones(ix.q.shape, bool)
    for each in masks:
        if each is not None:
            visible &= _per_logit(each, ix) if callable(each) else jnp.asarray(each, bool)

    q = jnp.where(visible.any(-1).mT[..., None], q.astype(dtype), 0)
    k = _for_each_query_head(k.astype(dtype), visible)
    s = jnp.einsum("...thd,...shd->...hts", q, k, precision="highest")
    s *= jnp.asarray(q.shape[-1] ** -0.5 if scale is None else scale, dtype)
    if soft_cap is not None:
        s = soft_cap * jnp.tanh(s / soft_cap)
    if bias is not None:
        s += jnp.asarray(bias, dtype)
    for each in scores:
        if each is not None:
            s = _per_logit(each, s, ix).astype(dtype)
    return jnp.where(visible, s, -jnp.inf), visible


def _for_each_query_head(x: jax.Array, visible: jax.Array) -> jax.Array:
    """Keys or values. Padding may hold NaN, which a zero weight would not remove."""
    return jnp.where(
        visible.any(-2).mT[..., None], jnp.repeat(x, visible.shape[-3] // x.shape[-2], axis=-2), 0
    )


@jax.numpy_dtype_promotion("standard")
def merge_attention(
    outs: Sequence[ArrayLike], lses: Sequence[ArrayLike]
) -> tuple[jax.Array, jax.Array]:
    """Each part counts for its share of the softmax's denominator."""
    out, lse = jnp.stack(list(outs)), jnp.stack(list(lses))
    share, total = _softmax(lse.astype(jnp.promote_types(lse.dtype, jnp.float32)), axis=0)
    return jnp.sum(share[..., None] * jnp.where(lse[..., None] == -jnp.inf, 0, out), axis=0).astype(
        out.dtype
    ), total


@jax.numpy_dtype_promotion("standard")
@jax.numpy_rank_promotion("allow")
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
) -> Any:
    """`attention` with the habits of `jax.nn.dot_product_attention`."""
    q, k, v = (jnp.array(x, ndmin=4) for x in (query, key, value))
    i, j = jnp.arange(q.shape[1])[:, None], jnp.arange(k.shape[1])
    live_q, live_kv = (
        index < jnp.reshape(jnp.asarray(index.size if lengths is None else lengths), (-1, 1, 1, 1))
        for index, lengths in ((i, query_seq_lengths), (j, key_value_seq_lengths))
    )
    visible = live_q & live_kv & jnp.asarray(True if mask is None else mask, bool)
    if is_causal:
        visible &= j <= i
    if local_window_size is not None:
        left, right = jnp.broadcast_to(jnp.asarray(local_window_size), 2)
        visible &= (i - j <= left) & (j - i <= right)
    out, lse = attention(q, k, v, mask=visible, bias=bias, scale=scale, return_lse=True)

    # jax.nn masks with a finite logit, so a row that sees nothing weighs every key alike.
    values = jnp.where(live_kv.swapaxes(1, 3) | jnp.isfinite(v), v, 0).astype(lse.dtype)
    mean = jnp.repeat(values.mean(1, keepdims=True), q.shape[2] // k.shape[2], axis=2)
    empty = ~visible.any(-1).mT
    out = jnp.where(live_q.swapaxes(1, 2), jnp.where(empty[..., None], mean, out), 0).astype(
        q.dtype
    )
    lse = jnp.where(empty, -0.7 * jnp.finfo(jnp.float32).max, lse).astype(q.dtype)
    if jnp.ndim(jnp.asarray(query)) < 4:
        out, lse = out.reshape(jnp.asarray(query).shape), lse.reshape(jnp.asarray(query).shape[:-1])
    return (out, jax.lax.stop_gradient(lse)) if return_residual else out


def paged_attention(
    q: ArrayLike,
    k_pages: ArrayLike,
    v_pages: ArrayLike,
    page_table: ArrayLike,
    kv_lengths: ArrayLike,
    *,
    mask: Any = None,
    q_positions: ArrayLike | None = None,
    **options: Any,
) -> Any:
    """`attention`, whose other `options` it takes, over each sequence's pages laid end to end."""
    q, table, lengths = jnp.asarray(q), jnp.asarray(page_table), jnp.asarray(kv_lengths, jnp.int32)
    k, v = (jnp.asarray(pages).at[table].get(mode="clip") for pages in (k_pages, v_pages))
    k, v = (jax.lax.collapse(x, 1, 3) for x in (k, v))
    if q_positions is None:
        q_positions = lengths[:, None] + jnp.arange(-q.shape[1], 0, dtype=jnp.int32)[None]
    ix = _indices(q, k, q_positions, None)
    visible = ix.kv < lengths[:, None, None, None]
    if mask is not None:
        visible &= _per_logit(mask, ix) if callable(mask) else jnp.asarray(mask, bool)
    return attention(q, k, v, mask=visible, q_positions=q_positions, **options)


def _indices(
    q: jax.Array, k: jax.Array, q_positions: ArrayLike | None, kv_positions: ArrayLike | None
) -> Index:
    """Arrays of the logits' shape, `(*B, H, T, S)`."""
    *batch_shape, q_len, heads, _ = q.shape
    *batch, head, i, j = jnp.indices((*batch_shape, heads, q_len, k.shape[-3]), jnp.int32)
    q_pos, kv_pos = i, j
    if q_positions is not None:
        q_pos = jnp.broadcast_to(
            jnp.array(q_positions, jnp.int32, ndmin=1)[..., None, :, None], i.shape
        )
    if kv_positions is not None:
        kv_pos = jnp.broadcast_to(
            jnp.array(kv_positions, jnp.int32, ndmin=1)[..., None, None, :], j.shape
        )
    return Index(tuple(batch), head, head // (heads // k.shape[-2]), i, j, q_pos, kv_pos)


def _per_logit(fn: Callable[..., Any], *args: Any) -> jax.Array:
    return jax.vmap(lambda *scalars: jnp.asarray(fn(*scalars)))(
        *jax.tree.map(jnp.ravel, args)
    ).reshape(args[-1].q.shape)


def _softmax(x: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
    """Weights and log-sum-exp. Where all of `x` is -inf they are 0 and -inf, with zero gradient."""
    peak = jax.lax.stop_gradient(x.max(axis, keepdims=True))
    empty = peak == -jnp.inf
    weights = jnp.exp(x - jnp.where(empty, 0, peak))
    total = jnp.where(empty, 1, weights.sum(axis, keepdims=True))
    return weights / total, jnp.squeeze(peak + jnp.log(total), axis)
