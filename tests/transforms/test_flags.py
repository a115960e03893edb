"""Each function under JAX's debugging and strictness flags, and exported with a symbolic batch."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilemax
from tests.helpers.attention import bf16, normal, quick_jit
from tilemax import masks

X, WEIGHT, GATE = (jnp.asarray(normal("f", *shape)) for shape in [(2, 40), (40, 50), (40,)])
Q, PAGES = jnp.asarray(normal(bf16, 2, 6, 2, 16)), jnp.asarray(normal(bf16, 4, 8, 2, 16))
LENGTHS, TABLE, KEY = jnp.array([2, 0]), jnp.array([[0, -1], [2, 3]]), jax.random.key(0)
WHERE = (GATE > 0)[None] & jnp.array([[True], [False]])


def undefined_where_hidden(s, ix):
    return s * jnp.log1p((ix.q - ix.kv).astype(s.dtype))


# The arrays start with the batch. Some rows are hidden altogether.
CALLS = {
    "softmax": (
        lambda x, w: tilemax.softmax(x, where=w, prologue=lambda x, i: x + jnp.log(GATE[i[1]])),
        X,
        WHERE,
    ),
    "logsumexp": (lambda x: tilemax.logsumexp(x, 1, b=x, return_sign=True)[0], X),
    "reductions": (
        lambda x: [f(x) for f in (tilemax.sum, tilemax.prod, tilemax.max, tilemax.argmin)],
        X,
    ),
    "for_each": (
        lambda x: tilemax.for_each(lambda x, i: x * GATE[i[1]], tilemax.log_softmax(x)),
        X,
    ),
    "cross_entropy": (
        lambda x, labels: tilemax.cross_entropy(x, labels, soft_cap=3.0, z_loss=0.1),
        X,
        LENGTHS,
    ),
    "linear": (lambda x, labels: tilemax.linear_cross_entropy(x, WEIGHT, labels), X, LENGTHS),
    "score": (
        lambda q: tilemax.attention(q, q, q, mask=masks.causal(), score=undefined_where_hidden),
        Q,
    ),
    "documents": (
        lambda q, ids: tilemax.attention(
            q,
            q,
            q,
            mask=masks.segments(ids, pad_id=0),
            dropout_rate=0.1,
            dropout_key=jax.random.clone(KEY),
        ),
        Q,
        jnp.array([[1, 1, 2, 2, 2, 0]] * 2),
    ),
    "drop_in": (
        lambda q, n: tilemax.dot_product_attention(q, q, q, key_value_seq_lengths=n),
        Q,
        LENGTHS,
    ),
    "merge": (lambda q, lse: tilemax.merge_attention([q, q], [lse, lse]), Q, Q[..., 0].astype("f")),
    "paged": (
        lambda table, q, n: tilemax.paged_attention(q, PAGES, PAGES, table, n),
        TABLE,
        Q,
        LENGTHS,
    ),
    "append": (
        lambda table, q, n: tilemax.append_to_pages(PAGES, PAGES, table, n, q, q),
        TABLE,
        Q,
        LENGTHS,
    ),
}


@contextlib.contextmanager
def all_flags():
    with (
        jax.debug_nans(True),
        jax.debug_infs(True),
        jax.debug_key_reuse(True),
        jax.checking_leaks(),
        jax.enable_checks(True),
        jax.numpy_dtype_promotion("strict"),
    ):
        yield


def with_gradient(fn):
    def both(x, *rest):
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return fn(x, *rest)
        result, pull = jax.vjp(lambda x: jax.tree.leaves(fn(x, *rest))[0], x)
        return result, pull(result)

    return both


@pytest.mark.parametrize("name", CALLS)
def test_clean_input_raises_under_no_flag(name):
    fn, *arrays = CALLS[name]
    with all_flags(), jax.disable_jit():
        with jax.transfer_guard("disallow"):
            fn(*arrays)
        results = with_gradient(fn)(*arrays)
    assert all(np.isfinite(np.float32(x)).all() for x in jax.tree.leaves(results))


def test_a_kernel_runs_under_them_too(kernel_backend):
    def loss(q):
        out = tilemax.attention(q, q, q, mask=masks.prefix(LENGTHS), backend=kernel_backend)
        return out.astype(jnp.float32).sum()

    with all_flags():  # Outside `jit`, `grad` shows the flags what the forward pass saves.
        assert np.isfinite(np.float32(jax.grad(jax.jit(loss))(Q))).all()


def test_a_real_nan_is_reported_with_the_function_that_gave_it():
    x = X.at[0, 0].set(jnp.nan)
    pull = jax.vjp(tilemax.softmax, X)[1]
    with jax.debug_nans(True):
        with pytest.raises(FloatingPointError, match="result of softmax"):
            tilemax.softmax(x)
        with pytest.raises(FloatingPointError, match=r"result of Softmax\.backward"):
            pull(x)


def exported(fn, *arrays):
    (batch,) = jax.export.symbolic_shape("b")
    types = (jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype) for x in arrays)
    return jax.export.export(jax.jit(fn))(*types)


LONG = jnp.asarray(normal(bf16, 2, 600, 1, 8)), jnp.arange(600)[None] // jnp.array([[100], [250]])
EXPORTED = CALLS | {
    "long": (lambda q, ids: tilemax.attention(q, q, q, mask=masks.segments(ids)), *LONG),
    "weighted": (
        lambda x, n: tilemax.cross_entropy(
            x, n[:, None] - jnp.arange(2)[None], label_weights=x[:, :2]
        ),
        X,
        LENGTHS,
    ),
    "ragged": (
        lambda table, n: tilemax.paged_attention(
            Q[0], PAGES, PAGES, table, n, q_offsets=jnp.arange(n.shape[0] + 1), mask=masks.causal()
        ),
        TABLE,
        LENGTHS,
    ),
}


@pytest.mark.parametrize("name", EXPORTED)
def test_export_with_a_symbolic_batch(name):
    fn, *arrays = EXPORTED[name]
    with tilemax.use_backend("xla"):
        program = exported(with_gradient(fn), *arrays)
        both = quick_jit(lambda *arrays: (program.call(*arrays), with_gradient(fn)(*arrays)))
        results, expected = both(*arrays)
    for x, y in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(np.float32(x), np.float32(y), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", ["softmax", "score"])
def test_no_kernel_takes_a_symbolic_shape(name):
    with (
        tilemax.use_backend("pallas"),
        pytest.raises(ValueError, match=r"shape \(b, .*\) is symbolic"),
    ):
        exported(*CALLS[name])
