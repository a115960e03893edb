import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilemax

X = np.ones((2, 3), np.float32)
HUGE = jax.ShapeDtypeStruct((2**16, 2**16), jnp.bfloat16)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: tilemax.softmax(X, 2),
            ValueError,
            "axis 2 is out of range for an array with 2 axes",
        ),
        (lambda: tilemax.sum(X, (0, -2)), ValueError, "axis must name each axis once"),
        (lambda: tilemax.sum(X, 1.0), TypeError, "axis must be an integer"),
        (lambda: tilemax.softmax("x"), TypeError, "x must be an array"),
        (lambda: tilemax.softmax(X, where=X), TypeError, "where must be boolean, got float32"),
        (
            lambda: tilemax.max(X, where=[True, False]),
            ValueError,
            r"where must broadcast to shape \(2, 3\).*\(2,\)",
        ),
        (
            lambda: tilemax.logsumexp(X, b=X.T),
            ValueError,
            r"a of shape \(2, 3\), b of shape \(3, 2\)",
        ),
        (lambda: tilemax.max(X[:, :0], 1), ValueError, "max needs at least one element"),
        (lambda: tilemax.argmin(X[:0]), ValueError, "argmin needs at least one element"),
        (
            lambda: jax.eval_shape(tilemax.argmax, HUGE),
            ValueError,
            "argmax counts positions in int32",
        ),
        (lambda: tilemax.softmax(X, backend="triton"), ValueError, "backend must be"),
        (
            lambda: tilemax.sum(np.int32([1]), backend="interpret"),
            ValueError,
            "got int32; cast the input",
        ),
        (lambda: tilemax.softmax(X, prologue=2.0), TypeError, "prologue must be a function"),
        (
            lambda: tilemax.softmax(X, prologue=lambda x, ix: x + X[0]),
            ValueError,
            "prologue must be elementwise",
        ),
        (lambda: tilemax.for_each(X, X), TypeError, "fn must be a function"),
        (lambda: tilemax.for_each(lambda ix: 1.0), TypeError, "at least one array"),
        (
            lambda: tilemax.for_each(lambda x, ix: (x, x), X),
            ValueError,
            "fn must return one value, got 2",
        ),
        (
            lambda: tilemax.for_each(lambda x, y, ix: x, X, X.T),
            ValueError,
            r"arrays\[1\] of shape \(3, 2\)",
        ),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_compiled_kernel_never_falls_back():
    with pytest.raises(ValueError, match="needs an NVIDIA GPU"):
        tilemax.softmax(X, backend="pallas")
