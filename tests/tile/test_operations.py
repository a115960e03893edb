import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.helpers.places import SHAPE
from tests.helpers.rows import assert_close, input_for, normal, with_gradients
from tilemax import tile

pytestmark = pytest.mark.every_jax

KINDS = ["max", "min", "sum", "prod", "argmax", "argmin"]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(("line", "axis"), [("row", 1), ("col", 0)])
def test_reductions(line, axis, dtype, place):
    x = input_for("prod", SHAPE, dtype)  # In bfloat16 it is full of ties.
    results = place(lambda x: {kind: getattr(tile, f"{line}_{kind}")(x) for kind in KINDS})(x)
    wide = x.astype(np.float64)
    assert_close(
        results,
        {
            kind: getattr(np, kind)(wide, axis).astype(np.int32 if "arg" in kind else dtype)
            for kind in KINDS
        },
    )


def test_the_first_nan_is_the_extremum():
    x = np.float32([[1, np.nan, 5, np.nan], [2, 7, 7, 2]])
    np.testing.assert_array_equal([tile.row_argmax(x), tile.row_argmin(x)], [[1, 1], [1, 0]])


def test_softmax(place):
    def both(library):
        return lambda x: [
            getattr(library, op)(x, axis) for op in ("softmax", "log_softmax") for axis in (0, 1)
        ]

    x = normal(SHAPE, scale=3)
    x[3], x[:, 5] = -1e9, -1e9
    x[3, 7] = -np.inf
    actual, expected = place(both(tile))(x), jax.jit(both(jax.nn))(x)
    np.testing.assert_allclose(actual[:2], expected[:2], rtol=1e-5)
    # The logarithms of numbers near 1.
    np.testing.assert_allclose(actual[2:], expected[2:], rtol=1e-5, atol=1e-6)


def test_softmax_of_an_ordinary_array_is_differentiable():
    assert_close(
        *(jax.jit(with_gradients(f))(normal((3, 5))) for f in (tile.softmax, jax.nn.softmax))
    )


def test_expansions(place):
    def expand(x):
        rows, columns = tile.row_max(x), tile.col_max(x)
        spread = tile.row_expand(rows, x), tile.col_expand(columns, x)
        return *spread, tile.row_expand_expdif(x, rows), tile.col_expand_expdif(x, columns)

    x = normal(SHAPE)
    x[3], x[:, 5] = -np.inf, -np.inf
    maxima = [np.broadcast_to(x.max(axis, keepdims=True), SHAPE) for axis in (1, 0)]
    assert_close(
        place(expand)(x), (*maxima, *(np.exp(x - np.where(v == -np.inf, 0, v)) for v in maxima))
    )


def test_partial_tiles(place):
    parts = {
        "add": (np.add, 0),
        "mul": (np.multiply, 1),
        "max": (np.maximum, -np.inf),
        "min": (np.minimum, np.inf),
    }

    def combine(a, b):
        results = {
            name: getattr(tile, f"part_{name}")(a, (40, 9), b, (jnp.int32(7), 50)) for name in parts
        }
        return results | {"fillpad": tile.fillpad(a, (40, 9), -2)}

    a, b = np.full((2, *SHAPE), np.nan, np.float32)
    a[:40, :9], b[:7, :50] = normal((40, 9)), normal((7, 50), seed=1)
    results = place(combine)(a, b)
    np.testing.assert_array_equal(results["fillpad"], np.nan_to_num(a, nan=-2))
    for name, (function, neither) in parts.items():
        expected = np.where(np.isnan(a), b, np.where(np.isnan(b), a, function(a, b)))
        np.testing.assert_array_equal(
            results[name], np.where(np.isnan(expected), neither, expected)
        )


def test_online_softmax(place):
    def stream(a, b, c):
        first, old_weights, _ = tile.OnlineSoftmax.init(a, scale=0.5).update(a)
        second, _, correction = first.update(b)
        third, _, _ = tile.OnlineSoftmax.init(c, scale=0.5).update(c)
        return second.merge(third).finish(), old_weights * tile.row_expand(correction, a)

    a, b, c = tiles = normal((3, *SHAPE), scale=4)
    tiles[:, 0], a[1], tiles[:, 2] = -np.inf, -np.inf, np.finfo(np.float32).min
    lse, weights = place(stream)(a, b, c)
    np.testing.assert_allclose(lse, jax.nn.logsumexp(0.5 * np.concatenate(tiles, 1), 1), rtol=1e-6)
    np.testing.assert_allclose(
        weights[1:], np.exp(0.5 * (a[1:] - tiles[:2, 1:].max((0, 2))[:, None])), rtol=1e-5
    )
    assert not weights[0].any()


# From kat_vectors in Random123, by D. E. Shaw Research: the rounds, then the counter, the key and
# the result.
KNOWN_ANSWERS = {
    10: [
        "00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8",
        "ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd",
        "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1",
    ],
    7: [
        "00000000 00000000 00000000 00000000 00000000 00000000 5f6fb709 0d893f64 4f121f81 4f730a48",
        "ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 5207ddc2 45165e59 4d8ee751 8c52f662",
        "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 4dfccaba 190a87f0 c47362ba b6b5242a",
    ],
}


@pytest.mark.parametrize("rounds", KNOWN_ANSWERS)
def test_philox(rounds, place):
    words = np.uint32([[int(word, 16) for word in line.split()] for line in KNOWN_ANSWERS[rounds]])
    tiles = [np.resize(column, (64, 8)) for column in words.T]
    actual = place(lambda *given: tile.philox(given[4:], given[:4], rounds=rounds))(*tiles[:6])
    np.testing.assert_array_equal(actual, tiles[6:])
    assert tile.philox(words[1, 4:6].tolist(), words[1, :4].tolist(), rounds=rounds) == tuple(
        words[1, 6:]
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tile.row_sum(x[0]), r"x must be a tile with 2 axes, got shape \(3,\)"),
        (lambda x: tile.softmax(x, 2), "axis must be 0 or 1"),
        (lambda x: tile.row_expand(x[0], x), r"v must have shape \(2,\), one value for each row"),
        (
            lambda x: tile.fillpad(x, 2, 0),
            "valid_shape must be a count of rows and a count of columns",
        ),
        (lambda x: tile.part_add(x, (1, 1), x.T, (1, 1)), "a and b must be alike"),
        (lambda x: tile.cast(x, jnp.int8, "nearest"), "mode must be one of"),
        (lambda x: tile.philox([1], [1, 2, 3, 4]), "key must have 2 words"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.ones((2, 3), np.float32))
