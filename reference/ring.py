"""Ring attention without the ring: each device gathers the sequence, and keeps its own rows."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from tilemax.reference.attention import attention


def ring_attention(
    q: ArrayLike, k: ArrayLike, v: ArrayLike, *, axis_name: Any, **options: Any
) -> Any:
    """`attention` and its `options`, in a `shard_map` that splits the sequence over `axis_name`."""
    q, k, v = jnp.asarray(q), jnp.asarray(k), jnp.asarray(v)
    lengths = {"q": q.shape[-3], "kv": k.shape[-3]}

    def joined(part: ArrayLike, side: str, axis: int = -1) -> jax.Array:
        part = jnp.array(part, ndmin=-axis)
        shape = list(part.shape)
        shape[axis] = lengths[side]
        return lax.all_gather(
            jnp.broadcast_to(part, shape), axis_name, axis=len(shape) + axis, tiled=True
        )

    def joined_logits(part: jax.Array) -> jax.Array:
        return joined(
            joined(part, "kv") if part.shape[-2:] == (1, lengths["kv"]) else part, "q", -2
        )

    def joined_parameter(leaf: Any) -> Any:
        """The arrays in mask objects say what they run along."""
        along = getattr(leaf, "along", None)
        if along not in ("q", "kv", "all"):
            return leaf
        array = joined_logits(leaf.array) if along == "all" else joined(leaf.array, along)
        return dataclasses.replace(leaf, array=array)

    for name, value in options.items():
        if value is None:
            continue
        if name in ("q_positions", "kv_positions"):
            options[name] = joined(value, name.removesuffix("_positions"))
        elif name == "bias" or (name == "mask" and not callable(value)):
            options[name] = joined_logits(jnp.asarray(value))
        elif name in ("mask", "variant"):
            options[name] = jax.tree.map(
                joined_parameter, value, is_leaf=lambda leaf: hasattr(leaf, "along")
            )

    results = attention(joined(q, "q", -3), joined(k, "kv", -3), joined(v, "kv", -3), **options)
    first = lax.axis_index(axis_name) * lengths["q"]
    return jax.tree.map(
        lambda x: lax.dynamic_slice_in_dim(x, first, lengths["q"], q.ndim - 3), results
    )
