"""The kernels' own machinery: blocks that take many items, other GPUs' policies, skipping, and the barriers."""

import collections
import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilemax
from tests.attention import test_decoding, test_edge_cases, test_features
from tests.attention.checks import bf16, check, normal, qkv, value_and_cotangents
from tilemax import masks
from tilemax.kernels.attention import backward_steps, frames, policy
from tilemax.kernels.runtime import backends, barriers, engines, gpus, pipelines
from tilemax.kernels.runtime.interpreter import accesses, evaluator
from tilemax.kernels.runtime.interpreter.machine import KernelFault


def with_multiprocessors(count, gpu=gpus.HOPPER):
    return backends.assumed_gpu(dataclasses.replace(gpu, multiprocessors=count))


GAPS = np.arange(390) // 128 % 2 == 0  # Every other row of tiles is empty.
CROWDED = {
    "in turn": ({}, 128),
    "in turn, three warpgroups": ({}, 64),
    "by ticket": ({"mask": masks.causal() & masks.valid(q=GAPS, kv=GAPS)}, 128),
    "one slot for queries": ({"mask": masks.causal()}, 256),
}


@pytest.mark.slow
@pytest.mark.parametrize(("options", "size"), CROWDED.values(), ids=CROWDED)
def test_a_block_takes_many_items(kernel_backend, options, size):
    with with_multiprocessors(2), tilemax.deterministic():
        check(kernel_backend, lambda attention, *x: attention(*x, **options), *qkv(bf16, 390, 390, size=size))


@pytest.mark.slow
def test_heads_are_taken_in_sections_that_do_not_divide_them(kernel_backend, monkeypatch):
    monkeypatch.setattr("tilemax.kernels.attention.work.heads_in_cache", lambda size: 2)
    arrays = qkv(bf16, 131, 131, heads=1, batch=(3,))
    check(kernel_backend, lambda attention, *x: attention(*x, mask=masks.causal()), *arrays)


@pytest.mark.parametrize("gpu", policy.table())
def test_every_entry_of_the_table_fits(gpu):
    passes, widths = ("forward", "decode", "backward"), (64, 128, 256)
    keys = {" ".join(map(str, key)) for key in itertools.product(passes, widths, policy.LOADS)}
    assert set(policy.table()[gpu]) == keys
    for key, fields in policy.table()[gpu].items():
        which, width, load = key.split()
        entry = policy.from_entry(which, fields)
        assert policy.fits(entry, int(width), int(width), gpus.named(gpu)), key
        assert entry in policy.candidates(which, int(width), gpus.named(gpu), load), key
        assert entry.wgmma == (gpu == "sm_90")


def test_a_policy_whose_halves_would_overlap_is_refused(kernel_backend):
    overlapping = policy.BackwardPolicy(2, 1, wgmma=False, queries=64, queries_at_once=64, split_columns=True)
    with policy.force("backward", overlapping), pytest.raises(ValueError, match="backward kernel cannot divide"):
        jax.eval_shape(
            jax.grad(lambda q: tilemax.attention(q, q, q, backend=kernel_backend).sum()), normal(bf16, 1, 128, 1, 64)
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "name"),
    [
        ("sm_80", "unmasked"),
        ("sm_80", "float16_causal_grouped_heads"),
        ("sm_80", "dropout_with_sinks_and_bias"),
        ("sm_89", "three_batch_axes_with_ids_and_lengths"),
        ("sm_89", "a_forgetting_gate"),
    ],
)
def test_features_on_other_gpus(kernel_backend, gpu, name):
    """`pytest --policies sm_80` runs the whole suite so."""
    with backends.assumed_gpu(gpus.named(gpu)):
        test_features.CASES[name]().check(kernel_backend)


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "size"), [("sm_80", 128), ("sm_80", 256), ("sm_120", 128), ("sm_120", 256)])
def test_wide_heads_on_other_gpus(kernel_backend, gpu, size):
    with with_multiprocessors(1, gpus.named(gpu)), tilemax.deterministic():
        check(kernel_backend, lambda attention, *x: attention(*x, mask=masks.causal()), *qkv(bf16, 200, 200, size=size))


@pytest.mark.slow
def test_garbage_and_pages_on_other_gpus(kernel_backend):
    with backends.assumed_gpu(gpus.named("sm_120")):
        test_edge_cases.test_garbage_in_scattered_slots_and_padded_queries(kernel_backend)
        test_decoding.test_pages_with_every_feature(kernel_backend)


def sharing_keys(gpu):
    """Has heads of any size take the backward kernel that a GPU has for the widest."""
    return policy.force("backward", policy.from_entry("backward", policy.table()[gpu]["backward 256 heavy"]))


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["sm_90", "sm_120"])
def test_features_where_warpgroups_share_keys(kernel_backend, gpu):
    with backends.assumed_gpu(gpus.named(gpu)), sharing_keys(gpu):
        test_features.CASES["dropout_with_sinks_and_bias"]().check(kernel_backend)
        test_edge_cases.test_garbage_in_scattered_slots_and_padded_queries(kernel_backend)


@pytest.mark.slow
@pytest.mark.parametrize("size", [64, 256])
def test_in_deterministic_mode_one_warpgroup_adds_to_each_sum(monkeypatch, size):
    adders, add = collections.defaultdict(set), evaluator._EFFECTS["tilemax_scatter_add"]

    def recording(warpgroup, buffer, where, values, *indices, strides, uniform):
        places, chosen, _ = accesses.addresses(indices, strides, where, values)
        for place in np.unique(places[chosen]):
            adders[buffer.array.shape, place].add(warpgroup)
        add(warpgroup, buffer, where, values, *indices, strides=strides, uniform=uniform)

    def call(q, k, v, by_key, by_query, by_both):
        def score(s, ix):
            return s * by_key[ix.kv] + by_query[ix.q] * s * s

        return tilemax.attention(q, k, v, score=score, bias=by_both, backend="interpret")

    monkeypatch.setitem(evaluator._EFFECTS, "tilemax_scatter_add", recording)
    trained = [normal(np.float32, *shape) for shape in [(140,), (70,), (1, 1, 70, 140)]]
    with backends.assumed_gpu(gpus.named("sm_120")), tilemax.deterministic():
        value_and_cotangents(call, *qkv(bf16, 70, 140, heads=1, size=size), *trained)
    assert len({shape for shape, _ in adders}) == 4
    assert {len(warpgroups) for warpgroups in adders.values()} == {1}


def test_empty_tiles_are_not_read_and_full_ones_not_masked(kernel_backend, monkeypatch):
    """Both would give NaN."""
    monkeypatch.setattr(frames.Frame, "hide", lambda self, scores, mask, sides: scores * np.nan)
    q, k, v = qkv(bf16, 128, 384, heads=1)
    k[:, 128:256] = v[:, 128:256] = np.nan

    def call(*arrays):
        mask = masks.from_function(lambda ix: jnp.array([True, False, True])[ix.kv // 128])
        return tilemax.attention(*arrays, mask=mask, scale=0.123, backend=kernel_backend)

    out, (dq, dk, dv) = value_and_cotangents(call, q, k, v)
    assert all(np.isfinite(x).all() and x.any() for x in (out, dq, dk, dv))
    assert not dk[:, 128:256].any()


def nothing(*args, **options):
    return None


def without_waiting(ring, n):
    return pipelines.Matrix.of(ring.buffer, ring.slot(n))


def skipping_meetings(name, *args, meet=barriers.meet, **options):
    return None if isinstance(name, int) and name == 0 else meet(name, *args, **options)


# name -> (GPU, what is replaced, by what)
FAULTS = {
    "reading a slot before it is filled": ("sm_90", (pipelines.Ring, "wait"), without_waiting),
    "filling a slot that is being read": ("sm_90", (pipelines.Ring, "claim"), without_waiting),
    "never freeing a slot": ("sm_90", (pipelines.Ring, "release"), nothing),
    "never handing on the turn": ("sm_90", (pipelines.Turns, "hand_on"), nothing),
    "sharing dS without a barrier": ("sm_90", (barriers, "meet"), skipping_meetings),
    "exchanging halves without a barrier": ("sm_90", (backward_steps.OwnColumns, "meet"), nothing),
    "sharing dS without a proxy fence": ("sm_90", (engines.Hopper, "commit"), nothing),
    "staging over a store in flight": ("sm_90", (engines.plgpu, "wait_smem_to_gmem"), nothing),
    "refilling without a barrier": ("sm_80", (pipelines.SelfServedRing, "claim"), without_waiting),
}
FINDINGS = {
    "reading a slot before it is filled": "RACE DETECTED|no threads observed phase",
    "never freeing a slot": "DEADLOCK",
    "never handing on the turn": "DEADLOCK",
    "staging over a store in flight": "RACE DETECTED|Not all copy_smem_to_gmem",
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_the_interpreter_catches(monkeypatch, fault):
    gpu, target, replacement = FAULTS[fault]
    monkeypatch.setattr(*target, replacement)
    scale = 0.1 + list(FAULTS).index(fault) / 1000  # So that no other test shares the faulty trace.
    size = 256 if "halves" in fault else 128
    q, k = normal(bf16, 1, 192, 1, size), normal(bf16, 1, 384, 1, size)
    expected = pytest.raises((KernelFault, jax.errors.JaxRuntimeError), match=FINDINGS.get(fault, "RACE DETECTED"))
    with backends.assumed_gpu(gpus.named(gpu)), expected:
        jax.block_until_ready(
            value_and_cotangents(lambda *x: tilemax.attention(*x, scale=scale, backend="interpret"), q, k, k)
        )
