"""`paged_attention`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tilemax.kernels.attention import api, arguments
from tilemax.kernels.attention.arguments import Keywords
from tilemax.kernels.attention.masking import masks
from tilemax.kernels.attention.masking.formulas import Parameter, integers
from tilemax.kernels.attention.masking.variants import Variant
from tilemax.kernels.attention.plan import schedule
from tilemax.kernels.attention.plan.problem import Problem, places_per_page
from tilemax.kernels.checks import is_known
from tilemax.kernels.transforms.debugging import opaque
from tilemax.kernels.transforms.settings import at_trace_time


@opaque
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
    """`attention` of `q (B, T, H, D)` over a paged cache, which is read in place.

    It has no gradient.

    No mask is implied, so pass `masks.causal()` if T is above 1. Whatever lies past a length has no
    effect. If a query would see a page that the table does not name, the call raises, or under
    `jit` gives that sequence NaN.

    Args:
        k_pages: `(pages, page_size, Hkv, D)`.
        v_pages: `(pages, page_size, Hkv, Dv)`.
        page_table: `(B, max_pages)`, the pages of each sequence in order.
        kv_lengths: `(B,)`, counting the T new tokens.
        mask: for S = max_pages * page_size keys.
        q_positions: the last T of each sequence by default.
    """
    q, k_pages, v_pages = arguments.checked_arrays(q, k_pages, v_pages, paged=True)
    table, lengths = _checked_table(page_table, kv_lengths, q.shape[0], k_pages.shape[1])
    if q_positions is None:
        q_positions = lengths[:, None] + jnp.arange(-q.shape[1], 0, dtype=jnp.int32)[None]
    hooks = Keywords(mask=mask, score=score, soft_cap=soft_cap, variant=variant).hooks()
    keywords = Keywords(
        variant=hooks, mask=masks.prefix(lengths), scale=scale, sinks=sinks, q_positions=q_positions
    )
    keywords = _spread_out(
        keywords, (q.shape[0], q.shape[2], q.shape[1]), table.shape[1], k_pages.shape[1]
    )
    arrays = q, k_pages[None], v_pages[None], table
    operation, inputs = api.prepare("paged_attention", arrays, keywords, precision, backend)
    _refuse_missing_pages(Problem.of(operation.rules, inputs), lengths)
    out, lse = arguments.unless_positions_overflow(
        api.run(operation, inputs), q_positions=q_positions
    )
    return (out.astype(q.dtype), lse) if return_lse else out.astype(q.dtype)


def _checked_table(
    table: Any, lengths: Any, batch: int, page_size: int
) -> tuple[jax.Array, jax.Array]:
    table, lengths = (
        integers(table, "page_table", "nothing").array,
        integers(lengths, "kv_lengths", "batch").array,
    )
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
    missing = ((table < 0) | (table >= pages)) & (
        np.arange(table.shape[1]) * page_size < np.asarray(lengths)[:, None]
    )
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
    """Moves what runs along the keys to their places, where `places_per_page` leaves gaps between pages."""
    if places_per_page(page_size) == page_size:
        return keywords
    page, row = jnp.divmod(
        jnp.arange(pages * places_per_page(page_size), dtype=jnp.int32), places_per_page(page_size)
    )
    key = page * page_size + jnp.minimum(row, page_size - 1)

    def spread(part: Any) -> Any:
        if (
            not isinstance(part, Parameter)
            or part.aligned((*sizes, pages * page_size)).shape[-1] == 1
        ):
            return part
        return dataclasses.replace(part, array=part.array[..., key])

    variant = jax.tree.map(
        spread, keywords.variant, is_leaf=lambda part: isinstance(part, Parameter)
    )
    return dataclasses.replace(
        keywords,
        variant=variant,
        mask=keywords.mask & masks.valid(kv=row < page_size),
        kv_indices=key,
    )
