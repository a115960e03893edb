"""A toolkit's ptxas that cannot assemble the kernels gives way to JAX's, or is named."""

import pathlib
import shutil

import jax
import jax.numpy as jnp
import pytest

import tilemax
from tilemax.kernels.dispatch import backends, gpus, ptxas
from tilemax.kernels.jax_internals import mosaic


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Returns a function that puts stand-ins of these releases on PATH, in a toolkit and in JAX."""

    def install(**releases):
        for place, release in releases.items():
            (tool := tmp_path / place / "bin/ptxas").parent.mkdir(parents=True)
            tool.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V0'\n")
            tool.chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path / "path/bin"))
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.setattr(ptxas, "_DEFAULT_TOOLKIT", str(tmp_path / "toolkit"))
    monkeypatch.setattr(mosaic, "cuda_path", str(tmp_path / "jax"))
    ptxas.in_use.cache_clear()
    yield install
    ptxas.in_use.cache_clear()


@pytest.mark.parametrize(
    ("gpu", "releases", "used", "first_on_path"),
    [
        ("sm_90", {"path": "12.4", "jax": "13.5"}, "jax", "jax"),
        ("sm_90", {"toolkit": "12.6", "jax": "12.9"}, "jax", "jax"),
        ("sm_90", {"path": "13.0", "jax": "12.9"}, "jax", "jax"),
        ("sm_103", {"path": "12.8", "jax": "13.5"}, "jax", "jax"),
        ("sm_90", {"path": "12.8", "toolkit": "11.8", "jax": "13.5"}, "path", "path"),
        ("sm_90", {"path": "13.0", "jax": "12.6"}, "path", "path"),
        ("sm_90", {"path": "unknown", "toolkit": "12.10"}, "toolkit", "path"),
    ],
)
def test_a_working_ptxas_is_used(machine, gpu, releases, used, first_on_path):
    machine(**releases)
    found = ptxas.in_use(gpus.named(gpu))
    assert found.path.parts[-3] == used and str(found).startswith(releases[used])
    assert pathlib.Path(shutil.which("ptxas")).parts[-3] == first_on_path
    assert ptxas.obstacle(gpus.named(gpu)) is None


def test_with_only_an_old_one_a_call_says_so(machine, monkeypatch):
    def trace(backend):
        x = jax.ShapeDtypeStruct((2, 8), jnp.float32)
        return jax.eval_shape(lambda x: tilemax.softmax(x, backend=backend), x)

    machine(path="12.4")
    monkeypatch.setattr(gpus, "present", lambda: gpus.HOPPER)
    monkeypatch.setattr(backends, "_warned", set())
    message = r"need ptxas 12\.8 or later on sm_90, and this is 12\.4 \(.*path/bin/ptxas\); install"
    with pytest.warns(tilemax.FallbackWarning, match=message):
        trace(None)
    with pytest.raises(ValueError, match=message):
        trace("pallas")
    assert trace("interpret").shape == (2, 8)
