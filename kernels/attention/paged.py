"""`paged_attention`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tilemax.kernels.attention import arguments, functions, masks
from tilemax.kernels.attention.arguments import Keywords
from tilemax.kernels.attention.formulas import Parameter, typed_array
from tilemax.kernels.attention.problem import places_per_page
from tilemax.kernels.attention.variants import Variant
from tilemax.kernels.runtime.values import is_known


def paged_attention(
    q: jax.typing.ArrayLike,
    k_pages: jax.typing.ArrayLike,
    v_pages: jax.typing.ArrayLike,
    page_table: jax.typing.ArrayLike,
    kv_lengths: jax.typing.ArrayLike,
    *,
    mask: Any = None,
    score: Any = None,
    scale: Any = None,
    soft_cap: Any = None,
    sinks: Any = None,
    variant: Variant | None = None,
    q_positions: Any = None,
    precision: Any = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """`attention` of `q (B, T, H, D)` over a paged cache, which is read in place. It has no gradient.

    No mask is implied, so pass `masks.causal()` if T is above 1. Whatever lies past a length has no effect.

    Args:
        k_pages: `(pages, page_size, Hkv, D)`.
        v_pages: `(pages, page_size, Hkv, Dv)`.
        page_table: `(B, max_pages)`, the pages of each sequence in order.
        kv_lengths: `(B,)`, counting the T new tokens.
        mask: for S = max_pages * page_size keys.
        q_positions: the last T of each sequence by default.
    """
    q, k_pages, v_pages = arguments.checked_arrays(q, k_pages, v_pages, paged=True)
    table, lengths = _checked_table(page_table, kv_lengths, len(q), *k_pages.shape[:2])
    if q_positions is None:
        q_positions = lengths[:, None] + jnp.arange(-q.shape[1], 0, dtype=jnp.int32)[None]
    hooks = Keywords(mask=mask, score=score, soft_cap=soft_cap, variant=variant).hooks()
    keywords = Keywords(variant=hooks, mask=masks.prefix(lengths), scale=scale, sinks=sinks, q_positions=q_positions)
    keywords = _spread_out(keywords, (len(q), q.shape[2], q.shape[1]), table.shape[1], k_pages.shape[1])
    arrays = q, k_pages[None], v_pages[None], table
    out, lse = functions.run(*functions.prepare("paged_attention", arrays, keywords, precision, backend))
    return (out.astype(q.dtype), lse) if return_lse else out.astype(q.dtype)


def _checked_table(table: Any, lengths: Any, batch: int, pages: int, page_size: int) -> tuple[jax.Array, jax.Array]:
    table, lengths = typed_array(table, "page_table", jnp.integer), typed_array(lengths, "kv_lengths", jnp.integer)
    if table.ndim != 2 or len(table) != batch:
        raise ValueError(f"page_table must have shape (B, max_pages) with B = {batch}, got {table.shape}")
    if lengths.shape != (batch,):
        raise ValueError(f"kv_lengths must have shape (B,) = {(batch,)}, got {lengths.shape}")
    if is_known((table, lengths)):
        entries, known, capacity = np.asarray(table), np.asarray(lengths), table.shape[1] * page_size
        if ((known < 0) | (known > capacity)).any():
            raise ValueError(f"kv_lengths must be between 0 and max_pages * page_size = {capacity}, got {known}")
        used = entries[np.arange(table.shape[1]) * page_size < known[:, None]]
        if (missing := used[(used < 0) | (used >= pages)]).size:
            raise ValueError(f"page_table must name pages from 0 to {pages - 1} within kv_lengths, got {missing[0]}")
    return table.astype(jnp.int32), lengths.astype(jnp.int32)


def _spread_out(keywords: Keywords, sizes: tuple[int, ...], pages: int, page_size: int) -> Keywords:
    """Moves what runs along the keys to their places, where `places_per_page` leaves gaps between pages."""
    if places_per_page(page_size) == page_size:
        return keywords
    page, row = jnp.divmod(jnp.arange(pages * places_per_page(page_size), dtype=jnp.int32), places_per_page(page_size))
    key = page * page_size + jnp.minimum(row, page_size - 1)

    def spread(part: Any) -> Any:
        if not isinstance(part, Parameter) or part.aligned((*sizes, pages * page_size)).shape[-1] == 1:
            return part
        return dataclasses.replace(part, array=part.array[..., key])

    variant = jax.tree.map(spread, keywords.variant, is_leaf=lambda part: isinstance(part, Parameter))
    return dataclasses.replace(
        keywords, variant=variant, mask=keywords.mask & masks.valid(kv=row < page_size), kv_indices=key
    )
