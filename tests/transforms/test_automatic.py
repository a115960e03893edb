"""What is particular to automatic mesh axes, and the operations other than attention on them."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import tilemax
from tests.helpers.attention import assert_close, normal, qkv, quick_jit
from tests.helpers.meshes import agree, kinds, mesh
from tilemax import masks, reference
from tilemax.kernels.dispatch import backends
from tilemax.kernels.transforms import tilings

pytestmark = [pytest.mark.filterwarnings("error::tilemax.FallbackWarning"), pytest.mark.every_jax]
ROWS, COLUMNS = 8, 200
BOTH, HEADS = P("data", "model"), P("data", None, "model")


def rows(library, x, scale, shift):
    def prologue(x, ix):
        return x * scale[ix[0]] + shift[ix[1]] + ix[1] / 64

    results = (
        library.softmax(x, prologue=prologue),
        library.logsumexp(x, 1),
        library.argmax(x, 0) * 1.0,
    )
    return *results, library.for_each(lambda x, y, ix: x * y + ix[0], x, shift)


ROW_ARRAYS = normal("f", ROWS, COLUMNS), normal("f", ROWS), normal("f", COLUMNS)
ROW_SPECS = BOTH, P("data"), P("model")


@pytest.mark.parametrize(
    ("kind", "backend"), [("auto", "interpret"), ("plain", "xla"), ("mixed", "xla")]
)
def test_rows_exchange_only_statistics(kind, backend):
    moved = agree(rows, backend, ROW_ARRAYS, ROW_SPECS, kind)
    assert kinds(moved) == {"all-reduce"} and max(size for _, size in moved) <= COLUMNS


@pytest.mark.parametrize("kind", ["explicit", "auto"])
def test_a_prologue_reads_sharded_matrices_where_they_lie(kind):
    def call(library, x, bias, by_kind, ids):
        def prologue(x, ix):
            return x + bias[ix[0], ix[1]] + by_kind[ix[0], ids[ix[1]]]

        return library.softmax(x, prologue=prologue)

    ids = np.arange(16, dtype=np.int32) % 3
    arrays = normal("f", 4, 16), normal("f", 4, 16, seed=1), normal("f", 4, 3), ids
    assert kinds(agree(call, "interpret", arrays, [BOTH, BOTH, P("data"), P("model")], kind)) == {
        "all-reduce"
    }


def test_indices_stay_global_when_tracing_saw_no_mesh(monkeypatch):
    monkeypatch.setattr(backends, "_warned", set())
    with pytest.warns(tilemax.FallbackWarning, match=r"axis is sharded.*gathered.*jax\.set_mesh"):
        agree(rows, "xla", ROW_ARRAYS, ROW_SPECS, "unseen")


def test_a_sharded_vocabulary_beside_a_manual_axis():
    def call(library, x):
        return library.log_softmax(x, prologue=lambda x, ix: x + ix[1] / 64)

    def wrap(f):
        return jax.shard_map(f, in_specs=P("model"), out_specs=P("model"), axis_names={"model"})

    assert set(agree(call, "xla", ROW_ARRAYS[:1], [P("model", "data")], "auto", wrap=wrap)) == {
        ("all-reduce", ROWS)
    }


@pytest.mark.parametrize(("kind", "backend"), [("auto", "xla"), ("unseen", "interpret")])
def test_losses_never_move_logits(kind, backend):
    def call(library, hidden, weight, logits, labels):
        linear = library.linear_cross_entropy(hidden, weight, labels, z_loss=0.1)
        return linear, library.cross_entropy(logits, labels)

    labels = np.arange(ROWS, dtype=np.int32) * 27
    arrays = normal("f", ROWS, 6), normal("f", 6, COLUMNS), ROW_ARRAYS[0], labels
    moved = agree(call, backend, arrays, [P("data"), P(None, "model"), BOTH, P("data")], kind)
    assert set(moved) == {("all-reduce", size) for size in (ROWS, ROWS // 2 * 6, 6 * COLUMNS // 2)}


def test_eager_calls_keep_their_sharding():
    by_heads = NamedSharding(mesh("auto"), HEADS)
    q, k, v = placed = jax.device_put(qkv("f", 8, 8, kv_heads=2, size=8, batch=(2,)), by_heads)
    out = tilemax.attention(q, k, v, backend="xla")
    assert out.sharding.is_equivalent_to(q.sharding, 4)
    assert_close(out, quick_jit(reference.attention)(*jax.device_get(placed)))


def lowered(sharding, **options):
    x = jax.ShapeDtypeStruct((2, 8, 2, 8), jnp.float32, sharding=sharding)
    return jax.jit(lambda x: tilemax.attention(x, x, x, backend="xla", **options)).lower(x)


def test_one_device_gets_no_placeholder():
    on_one_device = lowered(NamedSharding(mesh("auto", (1, 1)), HEADS))
    assert "TilemaxPartitioning" not in on_one_device.as_text()
    assert "TilemaxPartitioning" not in lowered(None).as_text()


def test_the_program_names_its_call_for_the_compilation_cache():
    def key(size):
        text = lowered(NamedSharding(mesh("auto"), HEADS), mask=masks.chunked(size)).as_text()
        jax.clear_caches()
        return re.search(r'TilemaxPartitioning.*backend_config = "(\w+)"', text)[1]

    assert key(2) == key(2) != key(4)


def test_a_shard_is_traced_with_the_callers_settings():
    def call(x):
        with jax.default_matmul_precision("bfloat16"):
            return tilemax.attention(x, x, x, backend="xla")

    x = jax.ShapeDtypeStruct((2, 8, 2, 8), jnp.float32, sharding=NamedSharding(mesh("auto"), HEADS))
    assert "highest" in lowered(x.sharding).compile().as_text()
    assert "highest" not in jax.jit(call).lower(x).compile().as_text()
    with jax.enable_x64():
        wide = jax.device_put(normal(float, 4, 6), NamedSharding(mesh("auto"), BOTH))
        program = jax.jit(lambda x: tilemax.softmax(x, backend="xla")).lower(wide)
    exponentials = np.exp(np.asarray(wide))
    program = program.compile()
    with jax.enable_x64():
        expected = exponentials / exponentials.sum(1, keepdims=True)
        np.testing.assert_allclose(program(wide), expected, rtol=1e-13)


@pytest.mark.parametrize(
    "spec", [P(("b", "a"), "c"), P(None, ("c", "a", "b")), P("b", None), P(("a", "b"), None), P()]
)
def test_tilings_survive_a_mesh_that_shows_none_of_their_axes(spec):
    axes = jax.sharding.AbstractMesh((2, 3, 4), ("a", "b", "c"))
    given = tilings.from_specs(axes, [P(*spec, *[None] * (2 - len(spec)))])
    finer, specs = tilings.to_specs(jax.sharding.AbstractMesh((24,), ("devices",)), given, [2])
    assert tilings.from_specs(finer, specs) == given
