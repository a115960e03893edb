"""Writes new keys and values into a paged cache."""

import functools
from typing import overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from tilemax.kernels.checks import as_array, is_known, saturated
from tilemax.kernels.tile.casts import cast
from tilemax.kernels.transforms.debugging import opaque
from tilemax.kernels.transforms.sharding import spans_devices

_FLOAT8 = jnp.dtype(jnp.float8_e4m3fn), jnp.dtype(jnp.float8_e5m2)
EIGHT_BITS = *_FLOAT8, jnp.dtype(jnp.int8)

_REFUSALS = (
    "its length is negative, which marks an earlier refusal",
    "it would outgrow its row of page_table; make the table wider",
    "page_table names a page that does not exist where the new tokens go; allocate one first",
    "page_table sends the new tokens to slots that are in use, or that another append needs; "
    "give it a page of its own",
    "k_scale or v_scale is not positive and finite",
    "its new keys or values hold NaN, which int8 pages cannot store",
)


@overload
def append_to_pages(
    k_pages: ArrayLike,
    v_pages: ArrayLike,
    page_table: ArrayLike,
    kv_lengths: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    offsets: ArrayLike | None = None,
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]: ...
@overload
def append_to_pages(
    k_pages: ArrayLike,
    v_pages: None,
    page_table: ArrayLike,
    kv_lengths: ArrayLike,
    k: ArrayLike,
    v: None,
    *,
    offsets: ArrayLike | None = None,
    k_scale: ArrayLike | None = None,
) -> tuple[jax.Array, None, jax.Array]: ...
@opaque
def append_to_pages(
    k_pages: ArrayLike,
    v_pages: ArrayLike | None,
    page_table: ArrayLike,
    kv_lengths: ArrayLike,
    k: ArrayLike,
    v: ArrayLike | None,
    *,
    offsets: ArrayLike | None = None,
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
) -> tuple[jax.Array, jax.Array | None, jax.Array]:
    """Stores `k` and `v` after each sequence's last token.

    Under `jit`, donated pages are updated in place.

    A live entry is never overwritten. If a sequence has no free slots for all its new tokens, or
    its offsets are out of order, concrete arguments raise a `ValueError`. Under `jit` nothing of
    that sequence is written, and its length comes back negative, as `~length`. Later appends refuse
    it too, until the length is restored. A traced scale that is not positive and finite refuses all
    sequences that bring tokens. NaN refuses its sequence if the pages are `int8`, which has none.

    Args:
        k_pages: `(pages, page_size, Hkv, D)`, in the dtype of `k`, in 16 bits if that is float32,
            or in `float8_e4m3fn`, `float8_e5m2` or `int8`.
        v_pages: `(pages, page_size, Hkv, Dv)` likewise, or None for a latent cache.
        page_table: `(B, max_pages)`, the pages of each sequence in order.
        kv_lengths: `(B,)`, the lengths before the append.
        k: `(B, T, Hkv, D)`, or `(tokens, Hkv, D)` with `offsets`.
        v: `(B, T, Hkv, Dv)` or `(tokens, Hkv, Dv)`, or None if `v_pages` is.
        offsets: `(B + 1,)`, which may be traced. Sequence `b` brings the rows
            `offsets[b]:offsets[b + 1]`. The other rows may hold anything.
        k_scale, v_scale: For 8-bit pages: a positive scalar or `(Hkv,)`, which may be traced. The
            new numbers are divided by it, rounded to nearest and saturated. It is 1 by default for
            float8, and int8 needs one. Numbers that have the pages' dtype already take none.

    Returns:
        The new `k_pages`, `v_pages` and `kv_lengths`, each in the dtype that it had. Only lengths
        whose dtype is too narrow for a full sequence and its `~length` come back as int32.

    Example:
        >>> pages, new = jnp.zeros((2, 2, 1, 1)), jnp.ones((1, 2, 1, 1))
        >>> table, lengths = jnp.array([[1, 0]]), jnp.array([1])
        >>> k_pages, _, lengths = tilemax.append_to_pages(pages, pages, table, lengths, new, new)
        >>> k_pages[..., 0, 0].tolist(), lengths.tolist()
        ([[1.0, 0.0], [0.0, 1.0]], [3])
    """
    k_pages, v_pages = _checked_pages(k_pages, v_pages, v, v_scale)
    table, lengths = _integers(page_table, "page_table"), _integers(kv_lengths, "kv_lengths")
    if table.ndim != 2 or lengths.shape != table.shape[:1]:
        raise ValueError(
            "page_table must be (batch, max_pages) and kv_lengths (batch,), "
            f"got {table.shape} and {lengths.shape}"
        )
    k = as_array(k, "k")
    rows = _rows(k, table.shape[0], is_flat=offsets is not None)
    sides = [(k, k_pages, k_scale, "k")]
    k = _as_stored(k, k_pages, k_scale, rows, "k")
    if v_pages is not None:
        v = as_array(v, "v")
        sides.append((v, v_pages, v_scale, "v"))
        v = _as_stored(v, v_pages, v_scale, rows, "v")
    if offsets is not None:
        offsets = _replicated(checked_offsets(offsets, "offsets", table.shape[0], k.shape[0]))

    pages, page_size = k_pages.shape[:2]
    # int8 has no NaN, so the 0 that is stored in its place must never be read.
    lost = [
        jnp.isnan(x).any((-2, -1)) for x, pool, _, _ in sides if x.dtype != pool.dtype == jnp.int8
    ]
    traced = [checked_scale(x, pool, name) for _, pool, x, name in sides if not is_known(x)]
    signed = _signed_lengths(lengths, table.shape[1] * page_size)
    starts = lengths if signed is None else signed
    whole = jax.tree.map(_replicated, (table, starts, offsets, traced, lost))
    page, place, new_lengths, refusals = _place(*whole, pages, page_size, rows[-1])
    if is_known(refusals):
        for b, refusal in np.argwhere(np.asarray(refusals)):
            count = rows[-1] if offsets is None else np.diff(offsets)[b]
            raise ValueError(
                f"cannot append {count} tokens to sequence {b}, whose kv_lengths entry is "
                f"{np.asarray(lengths)[b]}, in {table.shape[1]} pages of {page_size}: "
                f"{_REFUSALS[refusal]}"
            )

    def write(old: jax.Array, new: ArrayLike) -> jax.Array:
        return _written(old, page, place, jnp.asarray(new))

    if signed is not None:
        new_lengths = new_lengths.astype(signed.dtype).view(lengths.dtype)
    if (sharding := _explicit_sharding(lengths)) is not None:
        new_lengths = jax.reshard(new_lengths, sharding)
    values = None if v_pages is None or v is None else write(v_pages, v)
    return write(k_pages, k), values, new_lengths


def checked_offsets(offsets: ArrayLike, name: str, batch: int, tokens: int) -> jax.Array:
    """Checks offsets and returns them as int32. Traced values are left for `in_order` to check."""
    array = _integers(offsets, name)
    if array.shape != (batch + 1,):
        raise ValueError(f"{name} must have shape (B + 1,) = {(batch + 1,)}, got {array.shape}")
    if is_known(offsets):
        known = np.asarray(offsets)
        if known[0] < 0 or known[-1] > tokens or (known[1:] < known[:-1]).any():
            raise ValueError(
                f"{name} must not decrease, and must lie between 0 and the {tokens} rows, "
                f"got {known}"
            )
    return saturated(array)


def in_order(offsets: jax.Array, tokens: int) -> jax.Array:
    """Returns bool `(B,)`, True if a sequence's rows exist and follow earlier sequences' rows."""
    first, end = offsets[:-1], offsets[1:]
    exists = (first >= 0) & (first <= end) & (end <= tokens)
    number = jnp.arange(first.shape[0])
    owners = (exists & (first < end))[None] & (number[None] < number[:, None])
    overlaps = (owners & (end[None] > first[:, None])).any(1)
    return exists & ((first == end) | ~overlaps)


def checked_scale(scale: ArrayLike | None, pages: jax.Array, name: str) -> jax.Array | None:
    """Checks `k_scale` or `v_scale`, by `name`, and returns it as float32 `()` or `(Hkv,)`."""
    if scale is None:
        if pages.dtype == jnp.int8:
            raise ValueError(
                f"{name}_scale is required, as {name}_pages is int8: pass the size of one step, "
                "such as the largest magnitude over 127"
            )
        return None
    if pages.dtype not in EIGHT_BITS:
        raise ValueError(f"{name}_scale is for 8-bit pages, and {name}_pages is {pages.dtype}")
    array = as_array(scale, f"{name}_scale")
    heads = pages.shape[-2]
    if not jnp.isdtype(array.dtype, ("integral", "real floating")):
        raise TypeError(f"{name}_scale must hold real numbers, got {array.dtype}")
    if array.shape not in ((), (heads,)):
        raise ValueError(
            f"{name}_scale must be a scalar or have shape (Hkv,) = {(heads,)}, got {array.shape}"
        )
    if is_known(scale) and not all(0 < x < np.inf for x in np.asarray(scale, np.float32).flat):
        raise ValueError(f"{name}_scale must be positive and finite, got {scale}")
    return array.astype(jnp.float32)


@functools.partial(jax.jit, static_argnums=(5, 6, 7))
def _place(
    table: jax.Array,
    lengths: jax.Array,
    offsets: jax.Array | None,
    scales: list[jax.Array],
    lost: list[jax.Array],
    pages: int,
    page_size: int,
    tokens: int,
) -> tuple[jax.Array, ...]:
    """Decides where the new tokens go.

    It returns each token's page and its place in that page, the new lengths, and which `_REFUSALS`
    apply to each sequence. Each array in `lost` flags the tokens that hold a number which the pages
    cannot store.
    """
    table, start = saturated(table), saturated(lengths)
    # Every missing page becomes one past the last, where nothing is written.
    table = jnp.where((table >= 0) & (table < pages), table, pages)
    batch = start.shape[0]
    row = jnp.arange(tokens, dtype=jnp.int32)
    if offsets is None:
        ordered = jnp.ones(start.shape, bool)
        counts = jnp.full(start.shape, tokens, jnp.int32)
        sequence = jnp.arange(batch)[:, None]
        step = row[None]
        owns = jnp.ones((batch, tokens), bool)
    else:
        ordered = in_order(offsets, tokens)
        counts = jnp.where(ordered, jnp.diff(offsets), 0)
        steps = row[None] - offsets[:-1, None]
        owns = (steps >= 0) & (steps < counts[:, None])
        # A row that no sequence owns goes to one past the last.
        numbers = jnp.arange(batch)[:, None]
        sequence = jnp.min(jnp.where(owns, numbers, batch), 0, initial=batch)
        step = jnp.where(owns, steps, 0).sum(0, dtype=jnp.int32)

    has_bad_scale = has_lost = jnp.zeros(start.shape, bool)
    for scale in scales:
        has_bad_scale |= (counts > 0) & ~((scale > 0) & (scale < jnp.inf)).all()
    for flags in lost:
        has_lost |= (owns & jnp.atleast_2d(flags)).any(1)
    reasons = [*_lacks_room(table, start, counts, pages, page_size), has_bad_scale]
    refused = functools.reduce(jnp.logical_or, reasons, ~ordered)
    slot = jnp.pad(start, (0, 1))[sequence] + step
    open_pages = jnp.where(refused[:, None], pages, table)
    page = jnp.pad(open_pages, (0, 1), constant_values=pages)[sequence, slot // page_size]
    # The writes need not wait for `lost`, because a refused sequence's tokens go to free slots that
    # stay beyond its length.
    new_lengths = jnp.where(refused | has_lost, jnp.minimum(start, ~start), start + counts)
    return page, slot % page_size, new_lengths, jnp.stack([*reasons, has_lost], axis=1)


def _lacks_room(
    table: jax.Array, start: jax.Array, counts: jax.Array, pages: int, page_size: int
) -> list[jax.Array]:
    """Returns, for each of the first four `_REFUSALS`, the sequences that it applies to."""
    first_slots = page_size * jnp.arange(table.shape[1], dtype=jnp.int32)[None]

    def slots_filled(length: jax.Array) -> jax.Array:
        return jnp.clip(length[:, None] - first_slots, 0, page_size)

    # A refused sequence keeps what it had.
    filled = slots_filled(jnp.maximum(start, ~start))
    receives = (start >= 0)[:, None] & (slots_filled(start + counts) > filled)
    per_page = jnp.zeros(pages + 1, jnp.int32)
    in_use = per_page.at[table].max(filled)
    writers = per_page.at[table].add(receives.astype(jnp.int32))
    return [
        start < 0,
        start > table.shape[1] * page_size - counts,
        (receives & (table == pages)).any(1),
        (receives & ((in_use[table] > filled) | (writers[table] > 1))).any(1),
    ]


def _signed_lengths(lengths: jax.Array, capacity: int) -> jax.Array | None:
    """Returns the same bits as signed integers, or None if those cannot hold every length."""
    signed = jnp.dtype(f"int{8 * lengths.itemsize}")
    has_room = lengths.itemsize >= 4 or (
        isinstance(capacity, int) and capacity <= jnp.iinfo(signed).max
    )
    return lengths.view(signed) if has_room else None


def _written(pool: jax.Array, page: jax.Array, place: jax.Array, new: jax.Array) -> jax.Array:
    """Returns the pool with each new token at its place, unless its page is past the last."""
    sharding = _explicit_sharding(pool)

    def scatter(pool: jax.Array) -> jax.Array:
        return pool.at[page, place].set(new, mode="drop", out_sharding=sharding)

    def one_by_one(pool: jax.Array) -> jax.Array:
        pages, places = (x.ravel().astype(jnp.int32) for x in jnp.broadcast_arrays(page, place))
        rows = lax.collapse(new, 0, -2)
        is_dropped = pages >= pool.shape[0]
        order = jnp.argsort(is_dropped)

        def write(n: jax.Array, pool: jax.Array) -> jax.Array:
            corner = pages[order[n]], places[order[n]], jnp.int32(0), jnp.int32(0)
            return lax.dynamic_update_slice(pool, rows[order[n]][None, None], corner)

        return lax.fori_loop(0, (~is_dropped).sum(), write, pool)

    if pool.size == 0 or new.size == 0:
        return pool
    if pool.dtype not in _FLOAT8 or spans_devices(pool):
        return scatter(pool)
    # To scatter float8 on a CPU, XLA would widen the whole pool and narrow it again.
    return lax.platform_dependent(pool, cpu=one_by_one, default=scatter)


def _as_stored(
    new: jax.Array, pages: jax.Array, scale: ArrayLike | None, rows: tuple[int, ...], name: str
) -> jax.Array:
    """Checks new keys or values, and converts them to their pages' dtype."""
    if new.shape != (expected := (*rows, *pages.shape[2:])):
        raise ValueError(
            f"{name} must have shape {expected} to fit page_table and {name}_pages, got {new.shape}"
        )
    if new.dtype == pages.dtype and scale is None:
        return new
    if new.dtype == jnp.float32 and pages.dtype in (jnp.bfloat16, jnp.float16) and scale is None:
        return new.astype(pages.dtype)
    is_wide = jnp.issubdtype(new.dtype, jnp.floating) and new.itemsize > 1
    if pages.dtype in EIGHT_BITS and not is_wide:
        raise TypeError(
            f"{name} must be floating-point with 16 bits or more, or else {pages.dtype} like "
            f"{name}_pages and without {name}_scale, got {new.dtype}"
        )
    if pages.dtype not in EIGHT_BITS and new.dtype != pages.dtype:
        raise TypeError(
            f"{name} must have the dtype of {name}_pages, {pages.dtype}, got {new.dtype}"
        )
    values = new.astype(jnp.float32)
    if (divisor := checked_scale(scale, pages, name)) is not None:
        values /= jnp.array(divisor[..., None], ndmin=new.ndim)
    if pages.dtype == jnp.int8:
        return cast(values, jnp.int8)
    largest = float(jnp.finfo(pages.dtype).max)
    return values.clip(-largest, largest).astype(pages.dtype)


def _checked_pages(
    k_pages: ArrayLike, v_pages: ArrayLike | None, v: ArrayLike | None, v_scale: ArrayLike | None
) -> tuple[jax.Array, jax.Array | None]:
    if v_pages is None and (v is not None or v_scale is not None):
        name = "v_scale" if v is None else "v"
        raise ValueError(f"{name} must be None if v_pages is: a latent cache stores only keys")
    if v_pages is not None and v is None:
        raise ValueError("v is required unless v_pages is None too")
    keys = as_array(k_pages, "k_pages")
    values = None if v_pages is None else as_array(v_pages, "v_pages")
    if keys.ndim != 4 or (values is not None and values.shape[:-1] != keys.shape[:-1]):
        raise ValueError(
            "k_pages and v_pages must be (pages, page_size, heads, features) and agree on the "
            f"first three, got {keys.shape} and {None if values is None else values.shape}"
        )
    return keys, values


def _rows(k: jax.Array, batch: int, *, is_flat: bool) -> tuple[int, ...]:
    """Returns the leading axes that the new keys and values must have."""
    if k.ndim != 4 - is_flat:
        raise ValueError(
            "k must be (batch, tokens, heads, features), or (tokens, heads, features) with "
            f"offsets, got {k.shape} {'with' if is_flat else 'without'} offsets"
        )
    return k.shape[:1] if is_flat else (batch, k.shape[1])


def _integers(value: ArrayLike, name: str) -> jax.Array:
    array = as_array(value, name)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, got {array.dtype}")
    return array


def _explicit_sharding(x: jax.Array) -> jax.sharding.NamedSharding | None:
    sharding = jax.typeof(x).sharding
    return sharding if sharding.mesh.explicit_axes else None


def _replicated(x: jax.Array) -> jax.Array:
    """Replicates an array over explicit mesh axes.

    Any sequence may collide with any other, so each device needs the whole table.
    """
    sharding = _explicit_sharding(x)
    return x if sharding is None else jax.reshard(x, sharding.update(spec=jax.P()))
