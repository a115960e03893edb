"""Other implementations of attention, each as a user of it would call it."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from bench.cases import Peer

# jax.nn's XLA path keeps several float32 arrays of logits.
_MOST_DENSE_LOGITS = 2**28


def with_jax_nn_signature(
    options: Callable[..., dict[str, Any]], logits: int, *, cudnn: bool = True
) -> dict[str, Peer]:
    """Returns the peers that take `jax.nn`'s keywords, which `options(*inputs after v)` gives."""

    def through(attention: Callable[..., Any], **fixed: Any) -> Callable[..., Any]:
        return lambda q, k, v, *rest: attention(q, k, v, **options(*rest), **fixed)

    peers = {}
    if logits <= _MOST_DENSE_LOGITS:
        peers["jax.nn"] = Peer(
            through(jax.nn.dot_product_attention, implementation="xla"), autotunes=True
        )
    if cudnn:
        peers["cuDNN"] = Peer(
            through(jax.nn.dot_product_attention, implementation="cudnn"), gpu_only=True
        )
    return peers | tokamax(options)


def cudnn(options: Callable[..., dict[str, Any]], *, is_random: bool = False) -> dict[str, Peer]:
    """Returns cuDNN as a peer for packed sequences and dropout, which `jax.nn` does not expose.

    In the keywords that `options` returns, `mask_type` is the name of a `MaskType`.
    """

    def call(q: jax.Array, k: jax.Array, v: jax.Array, *rest: jax.Array) -> jax.Array:
        from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

        keywords = options(*rest)
        mask_type = MaskType[keywords.pop("mask_type", "NO_MASK")]
        scale = q.shape[-1] ** -0.5
        return dot_product_attention(q, k, v, mask_type=mask_type, scale=scale, **keywords)

    return {"cuDNN": Peer(call, gpu_only=True, is_random=is_random)}


def inside(outer: Callable[..., Any], peers: Mapping[str, Peer]) -> dict[str, Peer]:
    """Returns the peers with each one's function `fn` wrapped as `outer(fn, *inputs)`."""
    return {
        who: dataclasses.replace(peer, fn=functools.partial(outer, peer.fn))
        for who, peer in peers.items()
    }


def tokamax(options: Callable[..., dict[str, Any]]) -> dict[str, Peer]:
    def call(q: jax.Array, k: jax.Array, v: jax.Array, *rest: jax.Array) -> jax.Array:
        return importlib.import_module("tokamax").dot_product_attention(q, k, v, **options(*rest))

    return {"tokamax": Peer(call, gpu_only=True)} if importlib.util.find_spec("tokamax") else {}


def jax_pallas(head_size: int, causal: bool) -> dict[str, Peer]:
    """Returns JAX's example kernel for Hopper as a peer.

    That kernel takes only float16, and has neither a scale nor a causal backward pass.
    """

    def call(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        # This module needs absl, which JAX does not install.
        from jax.experimental.pallas.ops.gpu import attention_mgpu

        config = attention_mgpu.TuningConfig(
            block_q=64,
            block_kv=128 if head_size <= 128 else 64,
            max_concurrent_steps=2,
            causal=causal,
            compute_wgs_bwd=2 if head_size <= 128 else 1,
            **dict.fromkeys(("block_q_dq", "block_kv_dq", "block_q_dkv", "block_kv_dkv"), 64),
        )
        return attention_mgpu.attention(q, k, v, config)

    def adapt(q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, ...]:
        return q.astype(jnp.float16) * head_size**-0.5, k.astype(jnp.float16), v.astype(jnp.float16)

    return {"JAX Pallas": Peer(call, adapt, gpu_only=True, forward_only=causal)}


def paged() -> dict[str, Peer]:
    def gathered(
        q: jax.Array, k: jax.Array, v: jax.Array, table: jax.Array, lengths: jax.Array
    ) -> jax.Array:
        k, v = (jax.lax.collapse(pages[table], 1, 3) for pages in (k, v))
        return jax.nn.dot_product_attention(q, k, v, key_value_seq_lengths=lengths)

    def in_place(
        q: jax.Array, k: jax.Array, v: jax.Array, table: jax.Array, lengths: jax.Array
    ) -> jax.Array:
        # cuDNN's paged attention has no public name in JAX.
        from jax._src.cudnn.fused_attention_stablehlo import MaskType, paged_attention

        table = table[:, None, :, None]
        q_lengths = jnp.full_like(lengths, q.shape[1])
        scale = q.shape[-1] ** -0.5
        return paged_attention(
            q, k, v, q_lengths, lengths, table, table, scale=scale, mask_type=MaskType.PADDING
        )

    return {"jax.nn": Peer(gathered, autotunes=True), "cuDNN": Peer(in_place, gpu_only=True)}
