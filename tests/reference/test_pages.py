"""The formula for a paged cache, against plain attention over one sequence at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.helpers.attention import assert_close, normal, quick_jit
from tilemax import masks, reference

TABLE, LENGTHS = np.int32([[4, 0], [2, -1], [5, 3]]), np.int32([7, 2, 5])


@pytest.mark.parametrize("is_latent", [False, True], ids=["values", "latent"])
def test_ragged_rows_on_8_bit_pages(is_latent):
    q, offsets = normal(np.float32, 6, 4, 8), np.int32([0, 3, 3, 4])
    q[4:] = np.nan
    k_pages = (30 * normal(float, 6, 4, 2, 8)).astype(np.int8)
    v_pages = normal(jnp.float8_e4m3fn, 6, 4, 2, 3)
    k_scale, sinks = np.float32([0.01, 0.03]), normal(np.float32, 4)
    keys = k_pages * k_scale.reshape(2, 1)
    values = keys[..., :3] if is_latent else 2 * np.float32(v_pages)
    common = dict(mask=masks.causal(), sinks=sinks, return_lse=True)

    def score(s, ix, b=None):
        return s + 0.1 * ix.kv * (ix.q + (ix.batch[0] if b is None else b))

    @quick_jit
    def both(offsets):
        stored = dict(value_size=3) if is_latent else dict(v_scale=2)
        args = q, k_pages, None if is_latent else v_pages, TABLE, LENGTHS
        options = dict(q_offsets=offsets, k_scale=k_scale, score=score, **stored, **common)
        return reference.paged_attention(*args, **options), [alone(0, 0, 3), alone(2, 3, 4)]

    def alone(b, first, end):
        k, v = (np.concatenate(x[TABLE[b]])[: LENGTHS[b]] for x in (keys, values))
        positions = np.arange(LENGTHS[b] - (end - first), LENGTHS[b])
        options = dict(q_positions=positions, score=lambda s, ix: score(s, ix, b), **common)
        return reference.attention(q[first:end], k, v, **options)

    (out, lse), parts = both(offsets)
    assert_close((out[:4], lse[:4]), jax.tree.map(lambda *x: np.concatenate(x), *parts))
    assert (out[4:] == 0).all() and (lse[4:] == -np.inf).all()


def test_a_ragged_batch_of_no_sequences():
    q, pages = normal(np.float32, 3, 2, 8), normal(np.float32, 6, 4, 2, 8)
    out, lse = reference.paged_attention(
        q, pages, pages, TABLE[:0], LENGTHS[:0], q_offsets=[0], return_lse=True
    )
    np.testing.assert_array_equal(out, np.zeros_like(q), strict=True)
    np.testing.assert_array_equal(lse, np.full((3, 2), -np.inf, np.float32), strict=True)
