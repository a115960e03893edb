"""A split callback gives the callback's own values and gradients, in XLA and inside a kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from tilemax.kernels import callbacks
from tilemax.kernels.runtime import launch, memory, registers
from tilemax.kernels.runtime.backends import Choice

pytestmark = pytest.mark.compile_each

SIZES = (2, 64, 16)
RNG = np.random.default_rng(0)
X = jnp.asarray(RNG.normal(size=SIZES) * 2, jnp.float32)
PER_ROW, SMALL, SQUARE, FULL = (
    jnp.asarray(RNG.normal(size=shape), jnp.float32) for shape in [(2, 64), (8, 2), (8, 8), (16, 64)]
)


def split(fn, **options):
    return callbacks.split(fn, [jnp.float32], SIZES, native=(1, 2), sides=([1], [2]), **options)


def dense(fn, x):
    return jax.vmap(fn)(x.ravel(), tuple(jnp.indices(SIZES).reshape(3, -1))).reshape(SIZES)


def on_arrays(fn, x, **options):
    program, operands = split(fn, **options)
    return program.on_arrays([x], dict(enumerate(jnp.indices(SIZES, sparse=True))), operands)[0]


def in_kernel(program, operands, values, backend):
    def body(inputs, outputs, _, __):
        like = plgpu.layout_cast(jnp.zeros(SIZES[1:], jnp.float32), plgpu.Layout.WGMMA)
        index = (launch.block_index(), registers.iota(like, 0), registers.iota(like, 1))

        def address(ref):
            return [(i, np.prod(ref.shape[axis + 1 :])) for axis, i in enumerate(index) if ref.shape[axis] > 1]

        def load(ref):
            if ref.ndim == 3:
                return memory.gather(ref, address(ref))
            return lambda place: memory.gather(ref, [*address(ref), (place, 1)])

        tiles = program.in_kernel(like, [*map(load, inputs[0])], dict(enumerate(index)), [*map(load, inputs[1])])
        for ref, tile in zip(outputs, tiles, strict=True):
            memory.scatter(ref, address(ref), tile)

    outputs = [jax.ShapeDtypeStruct(SIZES, dtype) for dtype in program.dtypes]
    return launch.launch(body, Choice(backend), name="test", inputs=(values, operands), outputs=outputs, blocks=2)[0]


ARITHMETIC = {
    "gelu": lambda x, i: jax.nn.gelu(x, approximate=False) + jax.nn.gelu(x),
    "erfc tail": lambda x, i: jnp.log(lax.erfc(x)),
    "softplus": lambda x, i: jax.nn.softplus(x) + jax.nn.relu(x) + jax.nn.silu(x) + jax.nn.elu(x),
    "near zero": lambda x, i: (jnp.expm1(x * 1e-6) + jnp.log1p(x * 1e-6)) * 1e6,
    "powers": lambda x, i: jnp.abs(x) ** 1.5 + x**3 + (x * x + 1) ** -2 + 2.0**x + jnp.power(x, 2.0),
    "rounding": lambda x, i: jnp.floor(x) + jnp.ceil(x) * x + jnp.round(x) + jnp.trunc(x) + x % 0.75,
    "roots": lambda x, i: jnp.sqrt(x * x + 1) + lax.rsqrt(x * x + 1) + jnp.log2(x * x + 1),
    "waves": lambda x, i: jnp.sin(x) * jnp.cos(x) + jnp.arctan(x) + jnp.sinh(x) / jnp.cosh(x) + jnp.tan(x / 8),
    "logic": lambda x, i: jnp.where(~((i[1] > i[2]) == (x > 0)) & jnp.isfinite(x), x, jnp.sign(x)),
    "integers": lambda x, i: x * ((i[1] - i[2]) // 3 % 5 + (i[1] >> 2 ^ ~i[2])).astype(jnp.float32),
    "narrow": lambda x, i: x + lax.stop_gradient(x).astype(jnp.bfloat16).astype(x.dtype) + (i[1] * 9).astype(jnp.int8),
    "signedness": lambda x, i: x + (lax.bitcast_convert_type(x.astype(jnp.int32), jnp.uint32) > 9),
    "branches": lambda x, i: lax.cond(x > 0, jnp.sqrt, jnp.exp, x) + lax.switch(i[2], [jnp.sin, jnp.cos, jnp.abs], x),
    "constant": lambda x, i: jnp.float32(3),
}
LOOKUPS = {
    "gate": lambda x, i: x + PER_ROW[i[0], i[1]] - PER_ROW[i[0]][i[2]],
    "buckets": lambda x, i: x * SMALL[jnp.log2(jnp.abs(i[1] - i[2]) + 1.0).astype(jnp.int32), i[0]],
    "blocks": lambda x, i: x + SQUARE[i[1] // 8, i[2] // 2],
    "chained": lambda x, i: x + SQUARE[i[1] * i[2] % 8][i[0]],
    "transposed": lambda x, i: x * FULL[i[2], i[1]],
    "take": lambda x, i: x + jnp.take(SMALL[:, 0], i[1] + i[2], mode="fill", fill_value=5.0),
    "by value": lambda x, i: x * SQUARE[3, jnp.abs(x).astype(jnp.int32)],
    "one-sided sort": lambda x, i: x + jnp.sort(FULL[i[2]])[3],
}
CALLBACKS = ARITHMETIC | LOOKUPS


@pytest.mark.parametrize("name", CALLBACKS)
def test_values_and_derivatives(name, kernel_backend):
    fn = CALLBACKS[name]
    program, operands = split(fn)
    assert program.obstacle is None
    expected, pull = jax.vjp(lambda x: dense(fn, x), X)
    close = dict(rtol=2e-5, atol=2e-5)
    np.testing.assert_allclose(on_arrays(fn, X), expected, **close)
    np.testing.assert_allclose(in_kernel(program, operands, [X], kernel_backend)[0], expected, **close)
    (gradient,) = in_kernel(program.pullback((0,)), operands, [X, X], kernel_backend)
    np.testing.assert_allclose(gradient, pull(X)[0], **close)


@pytest.mark.parametrize("name", ["gate", "buckets", "blocks", "chained", "take", "by value"])
def test_operands_are_linear_in_the_lengths(name):
    assert max(operand.size for operand in split(LOOKUPS[name])[1]) <= 2 * (64 + 16)


@pytest.mark.parametrize("name", sorted(set(LOOKUPS) - {"by value"}))
def test_without_tables(name):
    assert not any(split(LOOKUPS[name], tables=False)[0].tables)
    np.testing.assert_allclose(on_arrays(LOOKUPS[name], X, tables=False), dense(LOOKUPS[name], X), atol=1e-6)


def test_refusal_names_the_operation_and_xla_still_runs_it():
    def fn(x, i):
        return x + jnp.dot(FULL[i[2], :8], SQUARE[i[1] % 8])

    assert "`dot_general`" in split(fn)[0].obstacle
    np.testing.assert_allclose(on_arrays(fn, X), dense(fn, X), atol=1e-5)


def test_programs_compare_by_meaning():
    def with_slope(slope):
        function = jax.custom_jvp(lambda x: x)
        function.defjvps(lambda tangent, _, x: slope * tangent)
        return split(lambda x, i: function(x))[0]

    assert split(lambda x, i: x * 2)[0] == split(lambda x, i: x * 2)[0] != split(lambda x, i: x * 2.000001)[0]
    assert with_slope(2.0) == with_slope(2.0) != with_slope(3.0)


def test_constants_in_nested_functions_tell_programs_apart(kernel_backend):
    def with_gain(gain):
        helper = jax.jit(lambda x: x * gain)
        return lambda x, i: lax.cond(i[1] >= 0, helper, jnp.sin, x)

    gains = jnp.float32(2), jnp.float32(3)
    assert split(with_gain(gains[0]))[0] == split(with_gain(jnp.float32(2)))[0] != split(with_gain(gains[1]))[0]
    for gain in gains:
        np.testing.assert_array_equal(in_kernel(*split(with_gain(gain)), [X], kernel_backend)[0], X * gain)


def test_a_result_that_is_not_a_scalar_is_refused():
    with pytest.raises(ValueError, match=r"score must be elementwise.*\(2,\)"):
        split(lambda x, i: x + SMALL[0], name="score")
