import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilemax
from tests.helpers.attention import assert_close, bf16, normal, value_and_cotangents
from tilemax import reference


@pytest.mark.parametrize("dtype", [np.float32, bf16])
def test_merge_is_the_reference(dtype):
    outs, lses = normal(dtype, 3, 2, 5, 4, 8), 3 * normal(np.float32, 3, 2, 5, 4)
    lses[0, 0] += 1000  # Its exponential would overflow.
    lses[1, 1], outs[1, 1] = -np.inf, np.nan
    with jax.numpy_dtype_promotion("strict"):
        ours = value_and_cotangents(tilemax.merge_attention, list(outs), list(lses))
    expected = value_and_cotangents(reference.merge_attention, list(outs), list(lses))
    assert_close(ours, expected, max(2e-5, float(jnp.finfo(dtype).eps)))


@pytest.mark.parametrize("merge", [tilemax.merge_attention, reference.merge_attention])
def test_merging_empty_parts(merge):
    outs, lses = np.zeros((2, 3, 1, 4), np.float32), np.full((2, 3, 1), -np.inf, np.float32)
    (out, lse), cotangents = value_and_cotangents(merge, outs, lses)
    np.testing.assert_array_equal(out, 0)
    np.testing.assert_array_equal(lse, -np.inf)
    for cotangent in cotangents:
        np.testing.assert_array_equal(cotangent, 0)


def test_a_loop_carries_16_bit_results():
    outs, lses = normal(bf16, 3, 2, 4), normal(bf16, 3, 2)

    def step(state, part):
        return tilemax.merge_attention(*zip(state, part, strict=True)), None

    merged, _ = jax.lax.scan(step, (outs[0], lses[0]), (outs[1:], lses[1:]))
    assert_close(merged, reference.merge_attention(outs, lses), 2**-6)


def test_nan_in_a_part_that_counts_is_not_hidden():
    out, lse = tilemax.merge_attention([[[1.0]], [[2.0]]], [[np.nan], [0.0]])
    assert np.isnan(out).all() and np.isnan(lse).all()


@pytest.mark.parametrize(
    ("outs", "lses", "message"),
    [
        ([], [], "at least one, got 0 and 0"),
        ([(2, 4)] * 2, [(2,)], "got 2 and 1"),
        ([(2, 4), (3, 4)], [(2,), (3,)], r"outs\[1\] must have shape \(2, 4\).*got \(3, 4\)"),
        ([(2, 3, 4)], [(3, 2)], r"lses\[0\] shape \(2, 3\), got \(2, 3, 4\) and \(3, 2\)"),
    ],
)
def test_parts_must_match(outs, lses, message):
    zeros = functools.partial(np.zeros, dtype=np.float32)
    with pytest.raises(ValueError, match=message):
        tilemax.merge_attention(list(map(zeros, outs)), list(map(zeros, lses)))


def test_parts_must_share_a_dtype():
    with pytest.raises(TypeError, match=r"float32 for outs\[0\], bfloat16 for outs\[1\]"):
        tilemax.merge_attention(
            [np.zeros((1, 2), np.float32), np.zeros((1, 2), bf16)], [np.zeros(1)] * 2
        )
