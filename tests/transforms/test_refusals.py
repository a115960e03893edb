"""A sharding that no kernel can take is never gathered in silence."""

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import tilemax
from tests.helpers.attention import normal, qkv
from tests.helpers.meshes import agree, mesh, run
from tilemax.kernels.dispatch import backends

ARRAYS = qkv("f", 8, 8, kv_heads=2, size=8, batch=(2,))
SHARDINGS = [
    (
        [P(), P(None, "data"), P(None, "data")],
        "key axis is sharded over mesh axis 'data'.*ring_attention",
    ),
    (
        [P(None, None, None, "model")] * 3,
        "feature axis is sharded over mesh axis 'model'.*shard the batch or the heads",
    ),
]


@pytest.fixture(autouse=True)
def nothing_warned_of(monkeypatch):
    monkeypatch.setattr(backends, "_warned", set())


def attend(library, q, k, v, bias=None):
    return library.attention(q, k, v, bias=bias)


@pytest.mark.parametrize(("specs", "message"), SHARDINGS)
def test_explicit_axes_raise(specs, message):
    with pytest.raises(ValueError, match=message):
        run(tilemax.attention, ARRAYS, specs, "explicit")


@pytest.mark.parametrize(("specs", "message"), SHARDINGS)
def test_automatic_axes_warn_once_and_stay_right(specs, message):
    with pytest.warns(tilemax.FallbackWarning, match=message) as warnings:
        agree(attend, "xla", ARRAYS, specs, "auto")
    assert len(warnings) == 1


def test_a_bias_that_is_sharded_along_the_keys():
    arrays = *ARRAYS, normal("f", 1, 1, 8, 8)
    message = "key axis of a mask, bias or captured array.*'model'.*gathered"
    with pytest.warns(tilemax.FallbackWarning, match=message):
        agree(attend, "xla", arrays, [*[P()] * 3, P(None, None, None, "model")], "explicit")


def test_heads_that_the_devices_do_not_divide():
    def call(library, *arrays):
        heads = NamedSharding(mesh("auto"), P(None, None, ("data", "model")))

        def place(x):
            return jax.lax.with_sharding_constraint(x, heads) if library is tilemax else x

        return library.attention(*map(place, arrays))

    with pytest.warns(tilemax.FallbackWarning, match="head axis is unevenly sharded.*pad it"):
        arrays = qkv("f", 8, 8, heads=5, kv_heads=5, size=8)
        agree(call, "xla", arrays, [P()] * 3, "auto", gradients=False)


def test_a_pool_of_pages_that_is_sharded():
    arrays = *ARRAYS, np.int32([[0], [1]]), np.int32([8, 8])
    message = r"page axis is sharded over mesh axis 'data'.*its own pages in shard_map"
    with pytest.raises(ValueError, match=message):
        run(tilemax.paged_attention, arrays, [P("data")] * 5, "explicit")


def test_export_on_automatic_axes():
    x = jax.ShapeDtypeStruct((4, 8), np.float32, sharding=NamedSharding(mesh("auto"), P("data")))
    with pytest.warns(tilemax.FallbackWarning, match="exported program.*make the axes explicit"):
        jax.export.export(jax.jit(lambda x: tilemax.softmax(x, backend="xla")))(x)
