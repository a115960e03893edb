"""64-bit values keep all their bits on the way through each operation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilemax
from tests.helpers.attention import bf16, check, qkv, quick_jit
from tilemax import masks

T = 24
# They differ in their upper halves alone, and cross a multiple of 2**32.
IDS, NANOSECONDS = np.arange(T) // 7 << 32, 2**60 - 5 * 10**9 + np.arange(T) * 10**9


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64():
        yield


def test_ids_timestamps_and_lengths(backend):
    def call(attention, q, k, v):
        times = jnp.asarray(NANOSECONDS)

        def score(s, ix):
            return s + jnp.sin((times[ix.q] - times[ix.kv]) / 1e9).astype(s.dtype)

        is_recent = masks.from_function(lambda ix: times[ix.q] - times[ix.kv] < 5 * 10**9)
        return attention(
            q, k, v, mask=masks.segments(IDS) & is_recent & masks.prefix(2**32 + 1), score=score
        )

    check(backend, call, *qkv(bf16, T, T, heads=1), gradients=False)


def test_a_length_beyond_int32_hides_nothing():
    def attend(length):
        return tilemax.attention(*qkv("f", T, T), mask=masks.prefix(length), backend="xla")

    np.testing.assert_array_equal(*map(quick_jit(attend), (np.int64(2**32 + 1), np.int64(T))))


def test_traced_positions_beyond_int32_give_nan():
    def attend(positions):
        options = dict(mask=masks.causal(), q_positions=positions, kv_positions=np.arange(T))
        return tilemax.attention(*qkv("f", T, T, batch=(2,)), **options, backend="xla")

    first, second = quick_jit(attend)(np.arange(T) + np.int64([[0], [2**32]]))
    assert np.isfinite(first).all() and np.isnan(second).all()


def test_a_hash(backend):
    def mixed(x, ix):
        word = (x.astype(jnp.uint64) + ix[0].astype(jnp.uint64)) * jnp.uint64(0x9E3779B97F4A7C15)
        return word ^ word >> 31

    x = np.arange(T, dtype=np.int32)
    np.testing.assert_array_equal(
        tilemax.for_each(mixed, x, backend=backend), mixed(x, [x]), strict=True
    )
