"""Flax's decode cache, taking many tokens at a time and a length per sequence."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tilemax.kernels.checks import is_known


class Cache(NamedTuple):
    key: jax.Array  # (*B, capacity, Hkv, D)
    value: jax.Array
    # The number of tokens so far: a scalar, as in Flax, until a call passes `lengths`, and (*B,)
    # from then on.
    length: jax.Array

    @property
    def capacity(self) -> int:
        return self.key.shape[-3]

    def check(self, key: jax.Array, value: jax.Array) -> None:
        for name, old, new in (("key", self.key, key), ("value", self.value, value)):
            if new.shape != (expected := (*old.shape[:-3], key.shape[-3], *old.shape[-2:])):
                raise ValueError(
                    f"the cache holds {old.shape}, so new {name}s must be {expected}, "
                    f"got {new.shape}"
                )
            if new.dtype != old.dtype:
                raise TypeError(
                    f"the cache holds {old.dtype} but new {name}s are {new.dtype}: "
                    f"create it with dtype={new.dtype}"
                )
        if self.length.shape not in ((), key.shape[:-3]):
            raise ValueError(
                f"cache_index must have shape () or {key.shape[:-3]}, got {self.length.shape}"
            )

    def next_slots(self, count: int) -> jax.Array:
        """`(count,)`, or `(*B, count)` if each sequence has its own length."""
        return self.length.astype(jnp.int32)[..., None] + _range(count, self.length)

    def append(self, key: jax.Array, value: jax.Array, lengths: jax.Array | None) -> "Cache":
        """Stores each sequence's first `lengths` tokens.

        Under `jit`, those that do not fit are counted but dropped.
        """
        count = key.shape[-3]
        length = self.length + (count if lengths is None else lengths.astype(self.length.dtype))
        if is_known(length) and (longest := np.asarray(length).max(initial=0)) > self.capacity:
            raise ValueError(
                f"the cache is full: it has room for {self.capacity} tokens, and needs {longest}"
            )
        slots = self.next_slots(count)
        if lengths is not None:
            slots = jnp.where(before(lengths, count), slots, self.capacity)
        return Cache(_write(self.key, slots, key), _write(self.value, slots, value), length)


def before(lengths: jax.Array, size: int) -> jax.Array:
    """`(*lengths.shape, size)`: which places come before each length."""
    return _range(size, lengths) < lengths.astype(jnp.int32)[..., None]


def _range(size: int, lengths: jax.Array) -> jax.Array:
    return jnp.arange(size, dtype=jnp.int32).reshape(*(1,) * lengths.ndim, size)


def _write(old: jax.Array, slots: jax.Array, new: jax.Array) -> jax.Array:
    """One scatter with its batch axes marked, which XLA does in place on each device's shard."""
    slots = jnp.broadcast_to(slots, new.shape[:-2])
    sharding = jax.typeof(new).sharding
    if sharding.mesh.explicit_axes:
        old = jax.reshard(old, sharding)
        slots = jax.reshard(slots, sharding.update(spec=jax.P(*tuple(sharding.spec)[:-2])))
    batch = tuple(range(new.ndim - 3))
    axes = jax.lax.ScatterDimensionNumbers(
        update_window_dims=(new.ndim - 2, new.ndim - 1),
        inserted_window_dims=(len(batch),),
        scatter_dims_to_operand_dims=(len(batch),),
        operand_batching_dims=batch,
        scatter_indices_batching_dims=batch,
    )
    return jax.lax.scatter(old, slots[..., None], new, axes, mode="drop")
