"""Writing to a paged cache, one token at a time."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike


def append_to_pages(
    k_pages: ArrayLike,
    v_pages: ArrayLike,
    page_table: ArrayLike,
    kv_lengths: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Token `t` of a sequence goes to slot `length + t` of its pages laid end to end.

    The slots must be free.
    """
    k_pages, v_pages, table, lengths, k, v = map(
        jnp.asarray, (k_pages, v_pages, page_table, kv_lengths, k, v)
    )
    for b, t in np.ndindex(k.shape[:2]):
        entry, offset = divmod(lengths[b] + t, k_pages.shape[1])
        k_pages = k_pages.at[table[b, entry], offset].set(k[b, t])
        v_pages = v_pages.at[table[b, entry], offset].set(v[b, t])
    return k_pages, v_pages, lengths.astype(jnp.int32) + k.shape[1]
