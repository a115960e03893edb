"""The masks' meanings again in NumPy, as the reference evaluates the kernels' own objects."""

import jax
import numpy as np
import pytest

from tests.helpers.attention import normal
from tilemax import Variant, masks, scores
from tilemax.reference.attention import masked_logits

Q_POS, KV_POS = (
    np.array([[7, -3, 0, 4, 5], [1, 2, 3, 9, -1]]),
    np.array([[3, 4, 5, -4, -1, 0], [9, 8, 2, 1, 0, 3]]),
)
Q_IDS, KV_IDS = (
    np.array([[0, 1, 2, 1, 0], [2, 2, 0, 1, 1]]),
    np.array([[1, 0, 2, 2, 1, 0], [0, 0, 1, 2, 2, 1]]),
)
DENSE = normal(float, 1, 2, 5, 6) > 0


def by_query(x):
    return x[:, None, :, None]


def by_key(x):
    return x[:, None, None, :]


q, kv = by_query(Q_POS), by_key(KV_POS)


def logits(**options):
    arrays = np.zeros((2, 5, 2, 1), np.float32), np.zeros((2, 6, 1, 1), np.float32)
    return jax.jit(
        lambda options: masked_logits(*arrays, q_positions=Q_POS, kv_positions=KV_POS, **options)
    )(options)


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (masks.causal(), kv <= q),
        (masks.causal(window_size=3), (q - 3 < kv) & (kv <= q)),
        (masks.window(left=2, right=1), (q - 2 <= kv) & (kv <= q + 1)),
        (masks.window(left=0), q <= kv),
        (masks.window(right=2), kv <= q + 2),
        (masks.window(), True),
        (masks.chunked(4), q // 4 == kv // 4),
        (masks.prefix(3), kv < 3),
        (masks.prefix([0, 9]), kv < np.reshape([0, 9], (2, 1, 1, 1))),
        (masks.segments(Q_IDS, KV_IDS), by_query(Q_IDS) == by_key(KV_IDS)),
        (
            masks.segments(Q_IDS, KV_IDS, pad_id=0),
            (by_query(Q_IDS) == by_key(KV_IDS)) & (by_key(KV_IDS) != 0),
        ),
        (masks.valid(q=Q_IDS > 0, kv=KV_IDS > 0), by_query(Q_IDS > 0) & by_key(KV_IDS > 0)),
        (masks.valid(), True),
        (masks.dense(DENSE), DENSE),
        (
            ~masks.causal() & masks.chunked(4) | masks.prefix(0),
            (kv > q) & (q // 4 == kv // 4) | (kv < 0),
        ),
        (DENSE & masks.causal(), DENSE & (kv <= q)),
    ],
    ids=lambda x: repr(x) if callable(x) else "",
)
def test_meaning_as_an_argument_of_jit(mask, expected):
    _, visible = logits(mask=mask)
    np.testing.assert_array_equal(visible, np.broadcast_to(expected, visible.shape))


def test_alibi():
    s, _ = logits(score=scores.alibi([0.5, 2.0]))
    np.testing.assert_array_equal(s, -np.reshape([0.5, 2], (2, 1, 1)) * np.abs(q - kv))


def test_variants_chain_left_to_right():
    first = Variant(
        query_transform=lambda q: q + 1,
        logits_transform=lambda s, ix: s + 1,
        logits_mask=masks.causal(),
    )
    second = Variant(
        query_transform=lambda q: q * 3,
        logits_transform=lambda s, ix: s * 5,
        logits_mask=masks.prefix(4),
    )
    s, _ = logits(variant=first & second)
    np.testing.assert_array_equal(
        s, np.broadcast_to(np.where((kv <= q) & (kv < 4), 5, -np.inf), s.shape)
    )
    assert (first & second).query_transform(1) == 6


def test_new_ids_do_not_trace_again():
    traces = []
    step = jax.jit(lambda variant: traces.append(variant))
    for ids in Q_IDS:
        step(Variant(logits_mask=masks.causal(window_size=4) & masks.segments(ids), soft_cap=30.0))
    assert len(traces) == 1
