"""Writes new keys and values into a paged cache."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from tilemax.kernels.checks import is_known, saturated
from tilemax.kernels.transforms.debugging import opaque

_REFUSALS = (
    "its length is negative, which marks an earlier refusal",
    "it would outgrow its row of page_table; make the table wider",
    "page_table names a page that does not exist where the new tokens go; allocate one first",
    "page_table sends the new tokens to slots that are in use, or that another append needs; "
    "give it a page of its own",
)


@opaque
def append_to_pages(
    k_pages: ArrayLike,
    v_pages: ArrayLike,
    page_table: ArrayLike,
    kv_lengths: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Stores `k` and `v` after each sequence's last token.

    Under `jit`, donated pages are updated in place.

    A live entry is never overwritten. If a sequence has no free slots for all its new tokens,
    concrete arguments raise a `ValueError`. Under `jit` nothing of that sequence is written, and
    its length comes back negative, as `~length`. Later appends refuse it too, until the length is
    restored.

    Args:
        k_pages: `(pages, page_size, Hkv, D)`.
        v_pages: `(pages, page_size, Hkv, Dv)`.
        page_table: `(B, max_pages)`, the pages of each sequence in order.
        kv_lengths: `(B,)`, the lengths before the append.
        k: `(B, T, Hkv, D)`.
        v: `(B, T, Hkv, Dv)`.

    Returns:
        The new `k_pages`, `v_pages` and `kv_lengths`.

    Example:
        >>> pages, new = jnp.zeros((2, 2, 1, 1)), jnp.ones((1, 2, 1, 1))
        >>> table, lengths = jnp.array([[1, 0]]), jnp.array([1])
        >>> k_pages, _, lengths = tilemax.append_to_pages(pages, pages, table, lengths, new, new)
        >>> k_pages[..., 0, 0].tolist(), lengths.tolist()
        ([[1.0, 0.0], [0.0, 1.0]], [3])
    """
    given = k_pages, v_pages, page_table, kv_lengths, k, v
    k_pages, v_pages, table, lengths, k, v = map(jnp.asarray, given)
    _check(k_pages, v_pages, table, lengths, k, v)
    (pages, page_size), count = k_pages.shape[:2], k.shape[1]
    whole = _replicated(table), _replicated(lengths)
    page, offset, new_lengths, refusals = _place(*whole, pages, page_size, count)
    if is_known(refusals):
        for sequence, refusal in np.argwhere(np.asarray(refusals)):
            raise ValueError(
                f"cannot append {count} tokens to sequence {sequence}, whose kv_lengths entry is "
                f"{np.asarray(lengths)[sequence]}, in {table.shape[1]} pages of {page_size}: "
                f"{_REFUSALS[refusal]}"
            )

    def write(old: jax.Array, new: jax.Array) -> jax.Array:
        return old.at[page, offset].set(new, mode="drop", out_sharding=_explicit_sharding(old))

    if (sharding := _explicit_sharding(lengths)) is not None:
        new_lengths = jax.reshard(new_lengths, sharding)
    return write(k_pages, k), write(v_pages, v), new_lengths


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _place(
    table: jax.Array, lengths: jax.Array, pages: int, page_size: int, count: int
) -> tuple[jax.Array, ...]:
    """Each new token's page and offset, the new lengths, and each sequence's `_REFUSALS`."""
    table, start = saturated(table), saturated(lengths)
    # Every missing page becomes one past the last.
    table = jnp.where((table >= 0) & (table < pages), table, pages)
    first_slots = page_size * jnp.arange(table.shape[1], dtype=jnp.int32)[None]

    def slots_filled(length: jax.Array) -> jax.Array:
        return jnp.clip(length[:, None] - first_slots, 0, page_size)

    # A refused sequence keeps what it had.
    filled = slots_filled(jnp.maximum(start, ~start))
    receives = (start >= 0)[:, None] & (slots_filled(start + count) > filled)
    per_page = jnp.zeros(pages + 1, jnp.int32)
    in_use = per_page.at[table].max(filled)
    writers = per_page.at[table].add(receives.astype(jnp.int32))
    refusals = jnp.stack(
        [
            start < 0,
            start > table.shape[1] * page_size - count,
            (receives & (table == pages)).any(1),
            (receives & ((in_use[table] > filled) | (writers[table] > 1))).any(1),
        ],
        axis=1,
    )
    refused = refusals.any(1)
    slots = start[:, None] + jnp.arange(count, dtype=jnp.int32)[None]
    page = jnp.take_along_axis(table, slots // page_size, axis=1, mode="clip")
    new_lengths = jnp.where(refused, jnp.minimum(start, ~start), start + count)
    return jnp.where(refused[:, None], pages, page), slots % page_size, new_lengths, refusals


def _explicit_sharding(x: jax.Array) -> jax.sharding.NamedSharding | None:
    sharding = jax.typeof(x).sharding
    return sharding if sharding.mesh.explicit_axes else None


def _replicated(x: jax.Array) -> jax.Array:
    """Any sequence may be in the way of any other, so each device needs the whole table."""
    sharding = _explicit_sharding(x)
    return x if sharding is None else jax.reshard(x, sharding.update(spec=jax.P()))


def _check(
    k_pages: jax.Array,
    v_pages: jax.Array,
    table: jax.Array,
    lengths: jax.Array,
    k: jax.Array,
    v: jax.Array,
) -> None:
    if k_pages.ndim != 4 or v_pages.ndim != 4 or k_pages.shape[:3] != v_pages.shape[:3]:
        raise ValueError(
            "k_pages and v_pages must be (pages, page_size, heads, features) "
            f"and agree on the first three, got {k_pages.shape} and {v_pages.shape}"
        )
    if table.ndim != 2 or lengths.shape != table.shape[:1]:
        raise ValueError(
            "page_table must be (batch, max_pages) and kv_lengths (batch,), "
            f"got {table.shape} and {lengths.shape}"
        )
    for name, x in (("page_table", table), ("kv_lengths", lengths)):
        if not jnp.issubdtype(x.dtype, jnp.integer):
            raise TypeError(f"{name} must hold integers, got {x.dtype}")
    if k.ndim != 4:
        raise ValueError(f"k must be (batch, tokens, heads, features), got {k.shape}")
    for name, new, old in (("k", k, k_pages), ("v", v, v_pages)):
        if new.shape != (expected := (table.shape[0], k.shape[1], *old.shape[2:])):
            raise ValueError(
                f"{name} must have shape {expected} to fit page_table and {name}_pages, "
                f"got {new.shape}"
            )
        if new.dtype != old.dtype:
            raise TypeError(
                f"{name} must have the dtype of {name}_pages, {old.dtype}, got {new.dtype}"
            )
