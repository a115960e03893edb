"""GPUs that have no policies of their own."""

import types

import jax
import jax.numpy as jnp
import pytest

import tilemax
from tests.helpers import chips
from tilemax.kernels.dispatch import backends, gpus

Q = jax.ShapeDtypeStruct((1, 1024, 2, 128), jnp.bfloat16)


def attend(q):
    return tilemax.attention(q, q, q)


def record_on(gpu):
    with backends.assumed_gpu(gpu):
        return tilemax.explain(attend, Q)[0]


def test_a_gpu_takes_the_nearest_policies_that_it_can_run(monkeypatch):
    assert record_on(gpus.Gpu("sm_107", 200, 300_000)).tiles.engine_name == "blackwell"
    assert record_on(gpus.Gpu("sm_109", 20, 110_000)).tiles.engine_name == "portable"
    monkeypatch.setenv("TILEMAX_TCGEN05", "0")
    relatives = {
        gpus.named("sm_87"): "sm_80",
        gpus.named("sm_103"): "sm_100",
        gpus.named("sm_121"): "sm_120",
        gpus.Gpu("sm_107", 200, 300_000): "sm_100",
        gpus.Gpu("sm_109", 20, 110_000): "sm_120",  # Too small for sm_100's tiles.
        gpus.Gpu("sm_130", 200, 232448): "sm_80",  # Nothing promises it wgmma or tcgen05.
    }
    for gpu, relative in relatives.items():
        record, (expected,) = record_on(gpu), tilemax.explain(attend, Q, gpu=relative)
        assert (record.backend, record.tiles) == ("pallas", expected.tiles), gpu


def test_an_old_or_small_gpu_gets_xla():
    for gpu in (gpus.Gpu("sm_75", 40, 166912), gpus.Gpu("sm_130", 8, 65536)):
        record = record_on(gpu)
        assert record.backend == "xla" and f"this GPU is {gpu.name}" in record.reason


@pytest.mark.parametrize(
    ("reported", "shared_bytes"),
    [({"shared_memory_per_block_optin": 200_000}, 200_000), ({}, 101376)],
)
def test_a_new_gpu_is_asked_for_its_shared_memory(monkeypatch, reported, shared_bytes):
    device = types.SimpleNamespace(compute_capability="13.0", core_count=7, **reported)
    monkeypatch.setattr(jax, "local_devices", lambda backend: [device])
    with jax.default_device("cpu"):
        assert gpus.present() == gpus.Gpu("sm_130", 7, shared_bytes)


@pytest.mark.parametrize(("present", "cluster"), [("sm_80", 1), ("sm_90", 8)])
def test_another_gpu_s_kernels_are_tested_with_clusters_that_can_run(monkeypatch, present, cluster):
    monkeypatch.setattr(gpus, "present", lambda: gpus.named(present))
    with chips.as_on("sm_120"):
        (record,) = tilemax.explain(tilemax.softmax, jax.ShapeDtypeStruct((2**17,), jnp.float32))
    assert record.tiles.cluster == cluster
