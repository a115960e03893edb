"""Inputs and comparisons that the attention tests share."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import tilemax
from tilemax import reference

bf16 = jnp.bfloat16
# The arrays are small, so LLVM's optimizer costs more than it saves. XLA's own passes still run.
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def normal(dtype, *shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def qkv(dtype, q_len, kv_len, *, heads=2, kv_heads=1, size=64, value_size=None, batch=(1,)):
    return (
        normal(dtype, *batch, q_len, heads, size, seed=1),
        normal(dtype, *batch, kv_len, kv_heads, size, seed=2),
        normal(dtype, *batch, kv_len, kv_heads, value_size or size, seed=3),
    )


HEADS = "plain", "peaked", "sink token", "offset values", "offset keys and values"


def trained_heads(dtype, length, size=64):
    """q, k and v with each of `HEADS`, as trained models have them. They are for a causal mask."""
    q, k, v = qkv(float, length, length, heads=len(HEADS), kv_heads=len(HEADS), size=size)
    q[:, :, 1] = 12.8 / size**0.5 * np.roll(k[:, :, 1], 1, 1)  # It attends to the token before.
    q[:, :, 2, 0], k[:, :, 2, 0], k[:, 0, 2, 0] = size**0.5, 0, 12
    v[:, :, 3:] += 8
    k[:, :, 4] += 8
    return q.astype(dtype), k.astype(dtype), v.astype(dtype)


def errors_by_head(ours, exact, axis=-2):
    """Relative ones. In a whole array's norm, a head with small gradients would be lost."""
    ours, exact = (np.moveaxis(np.float64(x), axis, 0) for x in (ours, exact))
    pairs = zip(ours, exact, strict=True)
    return np.array([np.linalg.norm(x - y) / np.linalg.norm(y) for x, y in pairs])


def pull_back(fn, *arrays):
    """`fn(*arrays)`, and its pullback of random cotangents that every dtype holds exactly."""
    results, vjp = jax.vjp(fn, *arrays)
    sixteenths = jax.tree.map(lambda x: np.round(normal(float, *x.shape) * 16) / 16, results)
    return results, vjp(jax.tree.map(lambda x, like: x.astype(like.dtype), sixteenths, results))


def value_and_cotangents(fn, *arrays):
    # The CPU reads NumPy arrays in place, and some tests go on to change them.
    return jax.block_until_ready(quick_jit(functools.partial(pull_back, fn))(*arrays))


def typical_size(x, spread):
    """The largest element, or `spread` times the median if a few dwarf the rest.

    Zeros and sentinels do not count.
    """
    sizes = np.abs(x[(x != 0) & (np.abs(x) < 1e30)])
    return min(sizes.max(), spread * np.median(sizes)) if sizes.size else 0


def assert_close(ours, expected, tolerance=2e-5):
    """For float32: relative to each element, and to the terms that a typical one sums."""
    leaves = zip(jax.tree.leaves_with_path(ours), jax.tree.leaves(expected), strict=True)
    for (path, x), y in leaves:
        assert (x.shape, x.dtype) == (y.shape, y.dtype), jax.tree_util.keystr(path)
        x, y = np.asarray(x, float), np.asarray(y, float)
        floor = tolerance * typical_size(y, spread=32)
        name = jax.tree_util.keystr(path)
        np.testing.assert_allclose(x, y, tolerance, floor, equal_nan=False, err_msg=name)


# A few large elements decide the first two. The last sees the many small ones.
_NORMS = np.linalg.norm, lambda z: np.abs(z).max(initial=0), lambda z: np.abs(z).sum()


def assert_as_accurate(ours, plain, exact, dtype):
    """Our mean and worst errors are at most three times a plain implementation's in `dtype`."""
    others = map(jax.tree.leaves, (plain, exact))
    leaves = zip(jax.tree.leaves_with_path(ours), *others, strict=True)
    for (path, x), y, truth in leaves:
        name = jax.tree_util.keystr(path)
        assert x.shape == truth.shape, name
        y = np.asarray(y).astype(x.dtype)
        x, y, truth = (np.asarray(z, float).ravel() for z in (x, y, truth))
        assert not np.isnan(truth).any(), f"the oracle's {name} holds NaN"
        special = np.abs(truth) > 1e30
        np.testing.assert_allclose(x[special], y[special], rtol=1e-2, err_msg=name)
        x, y, truth = x[~special], y[~special], truth[~special]
        # Among a handful of numbers, the plain error may be near zero by luck.
        luck = float(jnp.finfo(dtype).eps) * (4 if truth.size < 64 else 0.25)
        for norm in _NORMS:
            # However poor the plain result is, a missing term must not pass. Exact zeros allow for
            # float32's sums.
            allowed = min(3 * norm(y - truth) + luck * norm(truth), 0.1 * norm(truth))
            allowed += 1e-5 * norm(np.ones_like(x))
            assert norm(x - truth) <= allowed, (
                f"{name} is off by {norm(x - truth):.3g}, "
                f"the plain one by {norm(y - truth):.3g}, of {norm(truth):.3g}"
            )


class Case:
    """`call(attention, *arrays)`, to compare with the reference in results and in gradients."""

    def __init__(self, call, *arrays, op="attention", gradients=True):
        self.call, self.arrays, self.op, self.gradients = call, arrays, op, gradients
        self.dtype = arrays[0].dtype

    def evaluate(self, op, *arrays):
        call = functools.partial(self.call, op)
        return pull_back(call, *arrays) if self.gradients else call(*arrays)

    def run(self, backend):
        op = functools.partial(getattr(tilemax, self.op), backend=backend)
        return quick_jit(functools.partial(self.evaluate, op))(*self.arrays)

    @functools.cached_property
    def oracle(self):
        """The reference's results: exact, and with logits and gradients in the inputs' dtype."""
        info = jnp.finfo(self.dtype)

        @quick_jit
        def evaluate(rounds, *arrays):
            def op(*args, score=None, **options):
                def rounded(s, ix):
                    s = s if score is None else score(s, ix)
                    return jnp.where(rounds, jax.lax.reduce_precision(s, 8, info.nmant), s)

                return getattr(reference, self.op)(*args, score=rounded, **options)

            return self.evaluate(op, *arrays)

        arrays, tree = jax.tree.flatten(self.arrays)
        wide = [x.astype(np.float32) if x.dtype in (bf16, np.float16) else x for x in arrays]
        wide = tree.unflatten(wide)
        return jax.block_until_ready((evaluate(False, *wide), evaluate(True, *wide)))

    def check(self, backend):
        ours, (exact, plain) = self.run(backend), self.oracle
        formula = functools.partial(self.call, getattr(reference, self.op))
        expected = jax.eval_shape(formula, *self.arrays)
        results = ours[0] if self.gradients else ours
        assert jax.tree.map(lambda x: x.dtype, results) == jax.tree.map(lambda x: x.dtype, expected)
        if self.dtype.itemsize == 2:
            assert_as_accurate(ours, plain, exact, self.dtype)
        else:
            assert_close(ours, exact)
        return ours


def check(backend, call, *arrays, **options):
    return Case(call, *arrays, **options).check(backend)


def _jax_nn_call(q_len, kv_len, *, batch=(2,), bias=None, **options):
    def make(dtype):
        arrays = qkv(dtype, q_len, kv_len, heads=4, kv_heads=2, size=16, batch=batch)
        return arrays if bias is None else (*arrays, normal(dtype, *bias)), options

    return make


_SPARSE = normal(float, 2, 1, 20, 9) > 1  # About a fifth of its rows are empty.

# Each habit of jax.nn.dot_product_attention: name -> dtype -> (arrays, options).
JAX_NN_CALLS = {
    "plain": _jax_nn_call(20, 9, scale=0.5, return_residual=True),
    "causal from the top left": _jax_nn_call(9, 20, is_causal=True, bias=(1, 4, 9, 20)),
    "rows that see nothing": _jax_nn_call(20, 9, mask=_SPARSE, return_residual=True),
    "lengths": _jax_nn_call(
        20,
        20,
        batch=(3,),
        is_causal=True,
        local_window_size=(3, 2),
        query_seq_lengths=np.int32([20, 7, 15]),
        key_value_seq_lengths=np.int32([9, 20, 0]),
        return_residual=True,
    ),
    "query lengths alone": _jax_nn_call(
        20, 9, query_seq_lengths=np.int32([0, 7]), return_residual=True
    ),
    "a window that runs off the keys": _jax_nn_call(20, 9, local_window_size=2),
    "a window that leaves out the token itself": _jax_nn_call(9, 9, local_window_size=(3, -1)),
    "lower ranks": _jax_nn_call(
        9, 20, batch=(), bias=(9, 20), mask=np.arange(20) % 3 > 0, return_residual=True
    ),
}
