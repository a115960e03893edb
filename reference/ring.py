"""Ring attention without the ring: each device gathers the sequence, and keeps its own rows."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from tilemax.reference.attention import attention


def ring_attention(
    q: ArrayLike, k: ArrayLike, v: ArrayLike, *, axis_name: str | tuple[str, ...], **options: Any
) -> Any:  # What `attention` returns.
    """The dense formula of `tilemax.ring_attention`, in a `shard_map` that splits the sequence.

    Args:
        q, k, v: This device's part: `(*B, T, H, D)`, `(*B, S, Hkv, D)` and `(*B, S, Hkv, Dv)`.
        axis_name: The mesh axis that the sequence is split over, or several.
        **options: The other keywords of `tilemax.ring_attention`.

    Returns:
        This device's rows of what `attention` returns.

    Example:
        >>> mesh = jax.sharding.Mesh(jax.devices()[:2], ("tokens",))
        >>> @jax.jit
        ... @jax.shard_map(mesh=mesh, in_specs=jax.P("tokens"), out_specs=jax.P("tokens"))
        ... def attend(q, v):
        ...     return tilemax.reference.ring_attention(q, q, v, axis_name="tokens")
        >>> attend(jnp.zeros((2, 1, 8)), jnp.array([2.0, 4.0]).reshape(2, 1, 1)).tolist()
        [[[3.0]], [[3.0]]]
    """
    q, k, v = jnp.asarray(q), jnp.asarray(k), jnp.asarray(v)
    lengths = {"q": q.shape[-3], "kv": k.shape[-3]}

    def joined(part: ArrayLike, side: str, axis: int = -1) -> jax.Array:
        part = jnp.array(part, ndmin=-axis)
        shape = list(part.shape)
        shape[axis] = lengths[side]
        part = jnp.broadcast_to(part, shape)
        return lax.all_gather(part, axis_name, axis=len(shape) + axis, tiled=True)

    def joined_logits(part: jax.Array) -> jax.Array:
        has_own_keys = part.shape[-2:] == (1, lengths["kv"])
        return joined(joined(part, "kv") if has_own_keys else part, "q", -2)

    def joined_parameter(leaf: Any) -> Any:
        """Gathers one array of a mask object, along the sequence axes that it declares."""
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
            parts, tree = jax.tree.flatten(value, lambda leaf: hasattr(leaf, "along"))
            options[name] = tree.unflatten(map(joined_parameter, parts))

    results = attention(joined(q, "q", -3), joined(k, "kv", -3), joined(v, "kv", -3), **options)
    first = lax.axis_index(axis_name) * lengths["q"]
    axis = q.ndim - 3
    return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, first, lengths["q"], axis), results)
