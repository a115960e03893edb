import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilemax
from bench import launches
from tests.helpers.rows import SOFTMAXES, agree, assert_close, coins, normal, with_gradients


@pytest.mark.parametrize(
    ("op", "shape", "dtype"),
    [
        ("softmax", (3, 1), jnp.float32),
        ("log_softmax", (70, 7), jnp.bfloat16),
        ("softmax", (5, 192), jnp.float16),
        ("log_softmax", (9, 197), jnp.float32),
        ("softmax", (9, 1001), jnp.bfloat16),
        ("log_softmax", (3, 4092), jnp.float16),
        ("softmax", (3, 50257), jnp.float32),
        ("log_softmax", (2, 50257), jnp.bfloat16),
        ("softmax", (1, 262144), jnp.bfloat16),
        pytest.param("log_softmax", (1, 600001), jnp.float32, marks=pytest.mark.slow),
    ],
)
def test_any_length(op, shape, dtype, backend):
    agree(lambda library, x: getattr(library, op)(x), backend, normal(shape, dtype, scale=2))


@pytest.mark.parametrize(
    ("shape", "axis"), [((100, 24), 0), ((2, 700, 5), 1), ((3, 7, 8), (0, 2)), ((4, 6), None)]
)
def test_any_axis_with_a_mask(shape, axis, backend):
    where = coins(shape)
    agree(
        lambda library, x: [getattr(library, op)(x, axis, where) for op in SOFTMAXES],
        backend,
        normal(shape),
    )


def test_parts_of_a_row_that_see_only_minus_infinity(backend):
    x = np.full(131072, -np.inf, np.float32)
    x[-2:] = 0
    np.testing.assert_array_equal(tilemax.softmax(x, backend=backend), np.where(x == 0, 0.5, 0))


@pytest.mark.parametrize("hidden", [500, np.nan, np.inf])
def test_an_excluded_entry_does_not_leak(hidden, backend):
    x, where = jnp.array([0, 0, hidden], jnp.float32), np.array([True, True, False])

    @jax.jit
    def run(x):
        y, pull = jax.vjp(lambda x: tilemax.softmax(x, where=where, backend=backend), x)
        log_y, log_pull = jax.vjp(lambda x: tilemax.log_softmax(x, where=where, backend=backend), x)
        return y, log_y, *pull(jnp.array([1.0, 2, 3])), *log_pull(jnp.array([1.0, 2, 3]))

    expected = [[0.5, 0.5, 0], [-np.log(2), -np.log(2), -np.inf], [-0.25, 0.25, 0], [-0.5, 0.5, 0]]
    np.testing.assert_allclose(run(x), expected, rtol=1e-6)


@pytest.mark.parametrize(("op", "value"), [("softmax", 0), ("log_softmax", -np.inf)])
def test_a_row_that_where_empties(op, value, backend):
    where = np.array([[False], [True]])
    run = with_gradients(lambda x: getattr(tilemax, op)(x, where=where, backend=backend))
    y, (gradient,) = jax.jit(run)(normal((2, 40)))
    assert (y[0] == value).all() and not gradient[0].any() and gradient[1].all()


@pytest.mark.parametrize("value", [-1e9, np.finfo(np.float32).min, np.finfo(np.float32).max])
def test_huge_equal_logits_are_uniform(value, backend):
    both = jax.jit(
        with_gradients(lambda x: [getattr(tilemax, op)(x, backend=backend) for op in SOFTMAXES])
    )
    huge, zero = both(np.full((2, 128), value, np.float32)), both(np.zeros((2, 128), np.float32))
    assert_close(huge, zero)
    np.testing.assert_allclose(huge[0][0], 1 / 128, rtol=1e-6)


@pytest.mark.parametrize("op", SOFTMAXES)
def test_nan_and_infinities_as_in_jax(op, backend):
    x = normal((5, 5000))
    x[0, 77], x[1, 4999], x[2], x[3, ::2] = np.nan, np.inf, -np.inf, -np.inf
    assert_close(getattr(tilemax, op)(x, backend=backend), getattr(jax.nn, op)(x))


def test_ordinary_inputs(backend):
    def softmax(*args):
        return tilemax.softmax(*args, backend=backend)

    np.testing.assert_allclose(softmax([1, 1], np.int64(0), [True, True]), [0.5, 0.5])
    np.testing.assert_allclose(softmax(np.array([-128, 127], np.int8)), [0, 1])
    assert softmax(3.0, None) == 1
    assert softmax(np.zeros((0, 4))).shape == (0, 4) and softmax(np.zeros((4, 0))).shape == (4, 0)


@pytest.mark.parametrize("op", SOFTMAXES)
def test_a_cpu_makes_no_more_loops_than_for_jax(op):
    def loops(function):
        program = jax.jit(function).lower(jax.ShapeDtypeStruct((64, 50257), jnp.float32)).compile()
        return len(launches.traffic(program.as_text()))

    assert 0 < loops(lambda x: getattr(tilemax, op)(x, backend="xla")) <= loops(getattr(jax.nn, op))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_comparison_sees_the_small_probabilities(dtype):
    right = np.asarray(jax.nn.softmax(normal((2, 8192), scale=4))).astype(dtype)
    with pytest.raises(AssertionError, match="Not equal"):
        assert_close(
            np.where(right < np.quantile(np.float32(right), 0.25), 0, right).astype(dtype), right
        )
