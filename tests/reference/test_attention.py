"""The oracle, against jax.nn and against values known by other means."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.helpers.attention import JAX_NN_CALLS, assert_close, normal, qkv, value_and_cotangents
from tilemax import reference
from tilemax.reference import dropout


@pytest.mark.parametrize("name", JAX_NN_CALLS)
def test_dot_product_attention_is_jax_nn(name):
    arrays, options = JAX_NN_CALLS[name](np.float32)
    ours, theirs = (
        value_and_cotangents(lambda *arrays, fn=fn: fn(*arrays, **options), *arrays)
        for fn in (reference.dot_product_attention, jax.nn.dot_product_attention)
    )
    assert_close(ours, theirs)


def test_every_step_comes_in_the_documented_order():
    q, k, v = qkv(np.float32, 1, 1, heads=1, kv_heads=1, size=4, batch=())
    sink, bias = np.float32([0.3]), np.float32([[[0.7]]])
    out, lse = reference.attention(
        q,
        k,
        v,
        scale=2.0,
        soft_cap=1.5,
        bias=bias,
        score=lambda s, ix: s * 3,
        sinks=sink,
        return_lse=True,
    )
    logit = 3 * (1.5 * np.tanh(2 * np.vdot(q, k) / 1.5) + 0.7)
    np.testing.assert_allclose(lse, np.logaddexp(logit, 0.3), rtol=1e-5)
    np.testing.assert_allclose(out, v / (1 + np.exp(0.3 - logit)), rtol=1e-5)


def test_callbacks_see_the_indices_of_each_logit():
    q, k, v = qkv(np.float32, 5, 7, heads=4, kv_heads=2, size=8, batch=(2,))
    q_pos, kv_pos = np.arange(10).reshape(2, 5)[::-1], np.arange(7)[::-1]

    def score(s, ix):
        place = ix.batch[0] + 2 * ix.head + 3 * ix.kv_head
        return s + jnp.sin(place * ix.kv + ix.q * ix.kv_pos + ix.q_pos * ix.kv)

    b, h, i, j = np.indices((2, 4, 5, 7))
    bias = np.float32(np.sin((b + 2 * h + 3 * (h // 2)) * j + i * kv_pos[j] + q_pos[b, i] * j))
    ours = jax.jit(
        lambda: reference.attention(
            q,
            k,
            v,
            score=score,
            mask=lambda ix: ix.kv != ix.q,
            q_positions=q_pos,
            kv_positions=kv_pos,
        )
    )()
    assert_close(ours, jax.jit(jax.nn.dot_product_attention)(q, k, v, bias, i != j))


def test_merging_parts_gives_the_whole():
    def in_parts(q, k, v):
        parts = [
            reference.attention(q, k[:, keys], v[:, keys], return_lse=True)
            for keys in np.s_[:3, 3:3, 3:]
        ]
        return reference.merge_attention(*zip(*parts, strict=True))

    arrays = qkv(np.float32, 5, 9, size=8)
    whole = value_and_cotangents(lambda *x: reference.attention(*x, return_lse=True), *arrays)
    assert_close(value_and_cotangents(in_parts, *arrays), whole)


def test_pages_are_read_through_the_table():
    q, k, v = qkv(np.float32, 2, 12, size=8, batch=(2,))
    order = np.array([4, 0, 5, 2, 1, 3])
    k_pages, v_pages = (x.reshape(6, 4, *x.shape[2:])[np.argsort(order)] for x in (k, v))
    lengths = np.int32([11, 6])
    ours = jax.jit(
        lambda: reference.paged_attention(
            q, k_pages, v_pages, order.reshape(2, 3), lengths, mask=lambda ix: ix.kv_pos <= ix.q_pos
        )
    )()
    visible = np.arange(12)[None, None, None] <= np.array([[9, 10], [4, 5]])[:, None, :, None]
    assert_close(ours, jax.jit(jax.nn.dot_product_attention)(q, k, v, mask=visible))


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [  # Random123's known answers.
        ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xA4093822, 0x299F31D0],
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_philox(counter, key, expected):
    words = dropout.philox(jnp.asarray(np.uint32(key)), jnp.asarray(np.uint32(counter)))
    assert list(map(int, words)) == expected


def test_dropout_keeps_its_share_independently():
    kept = np.asarray(jax.jit(lambda: dropout.kept(jax.random.key(0), 0.25, (2, 2, 128, 128)))())
    assert kept.mean() == pytest.approx(0.75, abs=0.01)
    for axis, shift in [(0, 1), (1, 1), (2, 1), (3, 1), (2, 8), (3, 8), ((2, 3), 8)]:
        assert (kept & np.roll(kept, shift, axis)).mean() == pytest.approx(0.75**2, abs=0.01)


def test_dropout_scales_what_it_keeps():
    q, v = normal(np.float32, 16, 2, 4) * 0, np.eye(16, dtype=np.float32)[:, None].repeat(2, axis=1)
    key = jax.random.key(1)
    options = dict(dropout_rate=0.5, dropout_key=key, dropout_broadcast=True)
    out = jax.jit(lambda: reference.attention(q, q, v, **options))()
    kept = jax.jit(lambda: dropout.kept(key, 0.5, (1, 16, 16)))()
    np.testing.assert_allclose(out, np.broadcast_to(kept[0][:, None] / 8, out.shape))


def test_the_maximum_is_of_the_visible_logits_without_the_sink():
    q, k = np.ones((2, 1, 1), np.float32), np.float32([1, 3, 9]).reshape(3, 1, 1)
    options = dict(bias=np.float32([[[0, 2, 0]]]), mask=np.int32([[[1, 1, 0], [0, 0, 0]]]))

    def largest(k):
        results = reference.attention(q, k, k, sinks=[50.0], return_max=True, **options)
        return results[-1][0, 0], results[-1]

    gradient, maximum = jax.jit(jax.grad(largest, has_aux=True))(k)
    assert maximum.tolist() == [[5], [-np.inf]] and not gradient.any()
