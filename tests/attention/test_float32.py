"""float32 on the kernels is as exact as TF32, over all of float32's range."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilemax
from tests.attention.test_serving import served
from tests.helpers.attention import normal, qkv, quick_jit
from tests.helpers.chips import as_on
from tilemax import masks, reference, scores
from tilemax.kernels.attention.plan import policy
from tilemax.kernels.mosaic import terms

BOUND, IN_TERMS = 1.2e-3, 1e-4
f32 = np.float32


@pytest.fixture(autouse=True)
def default_precision():
    with jax.default_matmul_precision("default"):
        yield


@pytest.fixture
def in_terms(monkeypatch):
    """At any length. JAX may remember a trace, so its users have lengths of their own."""
    monkeypatch.setattr(policy, "TERMS_FROM", dict.fromkeys(policy.TERMS_FROM, 65))


def with_gradients(attention, **options):
    @quick_jit
    def run(q, k, v, d_out, scale):
        out, pull = jax.vjp(lambda *x: attention(*x, scale=scale, **options), q, k, v)
        return out, *pull(d_out)

    return run


def errors(ours, exact, axis=None):
    pairs = ((np.float64(x), np.float64(y)) for x, y in zip(ours, exact, strict=True))
    return [np.sqrt(((x - y) ** 2).sum(axis) / (y**2).sum(axis)).max() for x, y in pairs]


def check_any_size(backend, length, least, bound):
    options = {"mask": masks.causal() & (lambda ix: ix.kv % 50 != 7)}
    ours = with_gradients(tilemax.attention, backend=backend, **options)
    exact = with_gradients(reference.attention, **options)
    q, k, v = qkv(f32, length, length, heads=1)
    d_out, features = normal(f32, *q.shape), np.logspace(-12, 12, 64, dtype=f32)

    def worst(q, k, v, d_out, scale=0.125, axis=None):
        arrays = q, k, v, d_out, f32(scale)
        return max(errors(ours(*arrays), exact(*arrays), axis))

    assert least < worst(q, k, v, d_out) < bound
    assert worst(q * 1e-12, k * 1e-12, v * 1e12, d_out * 1e-12, 0.125e24) < bound
    assert worst(q * 1e12, k * 1e12, v * 1e-12, d_out * 1e12, 0.125e-24) < bound
    assert worst(q * features, k / features, v * features, d_out / features, axis=1) < 2 * bound
    rows = np.logspace(-12, 12, length, dtype=f32)[:, None, None]
    assert worst(q, k, v * rows, d_out / rows) < bound
    k[:, 7::50], v[:, 7::50] = 1e30, -1e30
    assert worst(q, k, v, d_out) < bound


@pytest.mark.slow
def test_any_size_of_arrays_rows_and_features(kernel_backend):
    check_any_size(kernel_backend, 130, IN_TERMS, BOUND)


@pytest.mark.slow
def test_any_size_in_terms(in_terms):
    check_any_size("interpret", 131, 1e-6, IN_TERMS)


def test_the_greatest_float32_has_finite_terms():
    x = f32([np.finfo(f32).max, np.finfo(f32).min, 1e-30, np.pi, 0])
    np.testing.assert_allclose(
        sum(map(np.float64, terms.split_array(jnp.asarray(x)))), x, rtol=2**-15
    )


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["sm_90", "sm_100"])
def test_the_backward_pass_finds_huge_logits_again(in_terms, gpu):
    """One key has each row's weight. A logit that is off in its last bit would be off by 100."""
    q, k, v = qkv(f32, 2000, 67, heads=1)
    arrays = q, k, v, normal(f32, *q.shape), f32(1e8)
    with as_on(gpu):
        *_, dv = with_gradients(tilemax.attention, backend="interpret")(*arrays)
    assert errors([dv], with_gradients(reference.attention)(*arrays)[-1:])[0] < IN_TERMS


EVERYTHING = {
    "mask": masks.causal() & masks.valid(q=np.arange(140) < 135, kv=np.arange(140) % 61 < 60),
    "score": scores.alibi([0.02]),
    "soft_cap": 5.0,
    "sinks": [0.5],
    "dropout_rate": 0.2,
}


@pytest.mark.slow
@pytest.mark.other_gpus
@pytest.mark.parametrize(("gpu", "size"), [("sm_80", 128), ("sm_120", 40), ("sm_90", 256)])
def test_features_on_each_gpu(compiled_backend, gpu, size):
    q, k, v = qkv(f32, 140, 140, heads=1, size=size)
    arrays, options = (q, k, v, normal(f32, *q.shape), f32(size**-0.5)), EVERYTHING
    q[:, 135:] = k[:, 60::61] = v[:, 60::61] = np.nan
    options = {"dropout_key": jax.random.key(0), **options}
    with as_on(gpu):
        ours = with_gradients(tilemax.attention, backend=compiled_backend, **options)(*arrays)
    assert max(errors(ours, with_gradients(reference.attention, **options)(*arrays))) < BOUND


@pytest.mark.slow
@pytest.mark.other_gpus
@pytest.mark.parametrize(
    ("gpu", "size", "dropout_rate"),
    [("sm_90", 40, 0), ("sm_100", 40, 0.2), ("sm_100", 80, 0)],
)
def test_features_in_terms(compiled_backend, in_terms, gpu, size, dropout_rate):
    """Without the cap, whose tanh has 11 bits. Each of the blocks takes several items."""
    q, k, v = qkv(f32, 141, 141, heads=2, size=size)
    arrays = q, k, v, normal(f32, *q.shape), f32(size**-0.5)
    q[:, 135:] = k[:, 60::61] = v[:, 60::61] = np.nan
    options = {
        "mask": masks.valid(q=np.arange(141) < 135, kv=np.arange(141) % 61 < 60),
        "score": scores.alibi([0.02, 0.01]),
        "sinks": [0.5, 1.0],
        "dropout_rate": dropout_rate,
        "dropout_key": jax.random.key(0),
    }
    with as_on(gpu, multiprocessors=1), tilemax.deterministic():
        ours = with_gradients(tilemax.attention, backend=compiled_backend, **options)(*arrays)
    assert max(errors(ours, with_gradients(reference.attention, **options)(*arrays))) < IN_TERMS


@pytest.mark.slow
def test_shards_of_a_long_call_take_terms_however_short_they_are(in_terms):
    q, k, v = qkv(f32, 132, 132, heads=2)
    d_out, bias = normal(f32, *q.shape), normal(f32, 1, 1, 132, 132)
    exact = with_gradients(reference.attention, bias=bias)(q, k, v, d_out, f32(0.125))
    with jax.set_mesh(jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))):
        q, d_out = jax.device_put((q, d_out), jax.P(None, "x"))
        call = with_gradients(tilemax.attention, bias=bias, backend="interpret")
        assert max(errors(call(q, k, v, d_out, f32(0.125)), exact)) < IN_TERMS


@pytest.mark.parametrize(
    ("gpu", "queries", "size", "engine"),
    [
        ("sm_90", 1024, 128, "hopper"),
        ("sm_90", 1023, 64, "portable"),
        ("sm_90", 1024, 136, "portable"),
        ("sm_103", 256, 128, "blackwell"),
        ("sm_100", 255, 64, "portable"),
    ],
)
def test_the_engine(gpu, queries, size, engine):
    q, k = (jax.ShapeDtypeStruct((1, n, 1, size), f32) for n in (queries, 1024))
    (record,) = tilemax.explain(lambda q, k: tilemax.attention(q, k, k), q, k, gpu=gpu)
    assert (record.tiles.engine_name, record.tiles.in_terms) == (engine, engine != "portable")


def test_ragged_pages(kernel_backend):
    case = served([530, 70], [1, 20], dtype=f32, mask=masks.causal())
    assert errors(case.run(kernel_backend)[:1], case.oracle[0][:1])[0] < BOUND


@pytest.mark.parametrize(
    ("argument", "setting", "backend"),
    [
        (None, "default", "pallas"),
        ("high", "highest", "pallas"),
        (None, "tensorfloat32", "pallas"),
        (jax.lax.Precision.DEFAULT, "highest", "pallas"),
        ("bfloat16", "highest", "pallas"),
        ("highest", "default", "xla"),
        (None, "float32", "xla"),
        (("default", "highest"), "default", "xla"),
        (jax.lax.DotAlgorithmPreset.TF32_TF32_F32_X3, "default", "xla"),
    ],
)
def test_the_precision_decides(argument, setting, backend):
    call, q = functools.partial(tilemax.attention, precision=argument), jnp.zeros((1, 128, 1, 64))
    with jax.default_matmul_precision(setting):
        (record,) = tilemax.explain(call, *[jax.ShapeDtypeStruct(q.shape, f32)] * 3, gpu="sm_90")
    assert record.backend == backend
