"""`paged_attention`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from tilemax.kernels.attention import api, arguments
from tilemax.kernels.attention.arguments import Keywords
from tilemax.kernels.attention.masking import masks
from tilemax.kernels.attention.masking.formulas import Parameter, integers
from tilemax.kernels.attention.masking.masks import MaskLike
from tilemax.kernels.attention.masking.scores import ScoreLike
from tilemax.kernels.attention.masking.variants import Variant
from tilemax.kernels.attention.plan import schedule
from tilemax.kernels.attention.plan.problem import Problem, places_per_page
from tilemax.kernels.checks import is_known
from tilemax.kernels.dispatch.backends import Backend
from tilemax.kernels.transforms.debugging import opaque
from tilemax.kernels.transforms.settings import at_trace_time


@opaque
def paged_attention(
    q: ArrayLike,
    k_pages: ArrayLike,
    v_pages: ArrayLike,
    page_table: ArrayLike,
    kv_lengths: ArrayLike,
    *,
    mask: MaskLike | None = None,
    score: ScoreLike | None = None,
    scale: ArrayLike | None = None,
    soft_cap: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    variant: Variant | None = None,
    q_positions: ArrayLike | None = None,
    precision: PrecisionLike = None,
    return_lse: bool = False,
    backend: Backend | None = None,
) -> Any:
    """`attention` over a paged cache, which is read in place. It has no gradient.

    No mask is implied, so pass `masks.causal()` if T is above 1. Whatever lies past a length has no
    effect. If a query would see a page that the table does not name, the call raises, or under
    `jit` gives that sequence NaN.

    Args:
        q: `(B, T, H, D)`.
        k_pages: `(pages, page_size, Hkv, D)`.
        v_pages: `(pages, page_size, Hkv, Dv)`.
        page_table: `(B, max_pages)`, the pages of each sequence in order.
        kv_lengths: `(B,)`, counting the T new tokens.
        mask: As for `attention`, with `S = max_pages * page_size` keys.
        q_positions: `(B, T)`, the last T of each sequence by default.
        score, scale, soft_cap, sinks, variant, precision, return_lse, backend: As for `attention`.

    Returns:
        `(B, T, H, Dv)`. With `return_lse`, also float32 `(B, T, H)`.

    Example:
        >>> q, k_pages = jnp.zeros((1, 1, 1, 8)), jnp.zeros((2, 2, 1, 8))
        >>> v_pages = jnp.array([[6.0, 99.0], [2.0, 4.0]]).reshape(2, 2, 1, 1)
        >>> table, lengths = jnp.array([[1, 0]]), jnp.array([3])
        >>> tilemax.paged_attention(q, k_pages, v_pages, table, lengths).item()
        4.0
    """
    q, k_pages, v_pages = arguments.checked_arrays(q, k_pages, v_pages, paged=True)
    table, lengths = _checked_table(page_table, kv_lengths, q.shape[0], k_pages.shape[1])
    if q_positions is None:
        q_positions = lengths[:, None] + jnp.arange(-q.shape[1], 0, dtype=jnp.int32)[None]
    hooks = Keywords(mask=mask, score=score, soft_cap=soft_cap, variant=variant).hooks()
    live = masks.prefix(lengths)
    keywords = Keywords(variant=hooks, mask=live, scale=scale, sinks=sinks, q_positions=q_positions)
    batch, length, heads, _ = q.shape
    keywords = _spread_out(keywords, (batch, heads, length), table.shape[1], k_pages.shape[1])
    arrays = q, k_pages[None], v_pages[None], table
    operation, inputs = api.prepare("paged_attention", arrays, keywords, precision, backend)
    _refuse_missing_pages(Problem.of(operation.rules, inputs), lengths)
    results = api.run(operation, inputs)
    out, lse = arguments.unless_positions_overflow(results, q_positions=q_positions)
    return (out.astype(q.dtype), lse) if return_lse else out.astype(q.dtype)


def _checked_table(
    table: ArrayLike, lengths: ArrayLike, batch: int, page_size: int
) -> tuple[jax.Array, jax.Array]:
    table = integers(table, "page_table", "nothing").array
    lengths = integers(lengths, "kv_lengths", "batch").array
    if table.ndim != 2 or table.shape[0] != batch:
        raise ValueError(
            f"page_table must have shape (B, max_pages) with B = {batch}, got {table.shape}"
        )
    if lengths.shape != (batch,):
        raise ValueError(f"kv_lengths must have shape (B,) = {(batch,)}, got {lengths.shape}")
    capacity = table.shape[1] * page_size
    if not is_known(lengths):
        # A sequence that has outgrown its row of the table counts as having no page.
        return jnp.where(lengths[:, None] > capacity, -1, table), jnp.minimum(lengths, capacity)
    if (((known := np.asarray(lengths)) < 0) | (known > capacity)).any():
        raise ValueError(
            f"kv_lengths must be between 0 and max_pages * page_size = {capacity}, got {known}"
        )
    return table, lengths


def _refuse_missing_pages(problem: Problem, lengths: jax.Array) -> None:
    if not is_known((problem.page_table, problem.mask)) or 0 in problem.q.shape[:-1]:
        return
    table, (pages, page_size) = np.asarray(problem.page_table), problem.k.shape[1:3]
    is_live = np.arange(table.shape[1]) * page_size < np.asarray(lengths)[:, None]
    missing = is_live & ((table < 0) | (table >= pages))
    if not missing.any():
        return
    on_host = dataclasses.replace(problem, mask=jax.tree.map(np.asarray, problem.mask))
    seen = np.asarray(at_trace_time(lambda: schedule.pages_seen(on_host)))
    for sequence, place in np.argwhere(missing & seen):
        raise ValueError(
            f"page_table must name pages from 0 to {pages - 1} wherever a query sees a key, "
            f"got {table[sequence, place]} at [{sequence}, {place}]"
        )


def _spread_out(keywords: Keywords, sizes: tuple[int, ...], pages: int, page_size: int) -> Keywords:
    """Moves what runs along the keys to their places, where those leave gaps between pages."""
    places = places_per_page(page_size)
    if places == page_size:
        return keywords
    page, row = jnp.divmod(jnp.arange(pages * places, dtype=jnp.int32), places)
    key = page * page_size + jnp.minimum(row, page_size - 1)

    def spread(part: object) -> object:
        if isinstance(part, Parameter) and part.aligned((*sizes, pages * page_size)).shape[-1] != 1:
            return dataclasses.replace(part, array=part.array[..., key])
        return part

    variant = jax.tree.map(spread, keywords.variant, is_leaf=lambda x: isinstance(x, Parameter))
    mask = masks.as_mask(keywords.mask) & masks.valid(kv=row < page_size)
    return dataclasses.replace(keywords, variant=variant, mask=mask, kv_indices=key)
