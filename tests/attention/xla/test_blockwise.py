"""How the XLA backend divides a problem: into blocks, and on a CPU into parts of a few heads."""

import os

import jax
import numpy as np
import pytest

import tilemax
from tests.helpers.attention import check, normal, qkv
from tilemax import masks
from tilemax.kernels.attention.xla import parts, sizes


@pytest.mark.parametrize(("heads", "divisions"), [(1, (2, 3, 3)), (7, (2, 1, 1))])
def test_parts_keep_their_own_heads_and_examples(monkeypatch, heads, divisions):
    ids, seen, fold = (
        np.sort(np.random.default_rng(0).integers(0, 3, (2, 3, 20))),
        set(),
        parts.fold,
    )
    monkeypatch.setattr(sizes, "heads_at_once", lambda problem, _: heads)
    monkeypatch.setattr(
        parts, "fold", lambda counts, *rest: seen.add(counts) or fold(counts, *rest)
    )

    def call(attention, q, k, v, sinks, bias, table):
        def score(s, ix):
            return s * table[ix.kv_head, (ix.q * ix.kv) % 5] + ix.batch[1] * ix.kv / 20

        # Each number of heads has a rate of its own, and with it a trace.
        dropout = {"dropout_rate": heads / 20, "dropout_key": jax.random.key(0)}
        mask = masks.causal() & masks.segments(ids, pad_id=2)
        return attention(
            q, k, v, sinks=sinks, bias=bias, score=score, mask=mask, return_lse=True, **dropout
        )

    trained = [normal(np.float32, *shape) for shape in [(6,), (2, 1, 6, 1, 20), (3, 5)]]
    check(
        "xla", call, *qkv(np.float32, 20, 20, heads=6, kv_heads=3, size=8, batch=(2, 3)), *trained
    )
    assert seen == {divisions}


def test_unmasked_blocks_that_overlap():
    arrays = qkv(np.float32, 1030, 1100, size=8)
    check(
        "xla",
        lambda attention, *x: attention(*x, score=lambda s, ix: s + ix.kv * ix.q / 1e6),
        *arrays,
    )


def test_unmasked_blocks_repeat_little():
    q = np.zeros((1, 1100, 1, 8), np.float32)
    (record,) = tilemax.explain(lambda q: tilemax.attention(q, q, q, backend="xla"), q)
    queries, keys = (int(word) for word in record.tiles.split() if word.isdigit())
    assert record.tiles_visited * queries * keys < 1.1 * 1100**2


@pytest.mark.parametrize(
    ("length", "window", "size"), [(4096, None, 512), (4096, 512, 256), (2048, None, 256)]
)
def test_masked_blocks_are_large_where_that_adds_little_work(length, window, size):
    q = jax.ShapeDtypeStruct((1, length, 1, 8), np.float32)
    (record,) = tilemax.explain(
        lambda q: tilemax.attention(q, q, q, mask=masks.causal(window_size=window), backend="xla"),
        q,
    )
    assert record.tiles == f"blocks of {size} queries by {size} keys"


def test_parts_are_sized_for_the_cores_that_the_process_may_use(monkeypatch):
    seen, fold = [], parts.fold
    monkeypatch.setattr(parts, "fold", lambda counts, *x: seen.append(counts) or fold(counts, *x))
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1}, raising=False)
    q = jax.ShapeDtypeStruct((512, 6, 8), np.float32)
    jax.jit(lambda q: tilemax.attention(q, q, q, backend="xla")).lower(q)
    assert set(seen) == {(6,)}
