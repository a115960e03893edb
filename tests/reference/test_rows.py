"""The oracle of the other tests, against `jax.nn` and `jnp`."""

import jax
import jax.numpy as jnp
import pytest

from tests.helpers.rows import REDUCTIONS, SOFTMAXES, assert_close, coins, normal, with_gradients
from tilemax import reference

X = normal((3, 4, 5))
WHERE = coins(X.shape) | (jnp.arange(5) == 0).reshape(1, 1, 5)


def same(ours, theirs, *args):
    assert_close(*jax.jit(lambda *args: [with_gradients(f)(*args) for f in (ours, theirs)])(*args))


@pytest.mark.parametrize("op", SOFTMAXES + REDUCTIONS)
def test_plain_and_masked(op):
    ours, theirs = getattr(reference, op), getattr(jax.nn, op, None) or getattr(jnp, op)
    hidden = {"sum": 0, "prod": 1, "min": jnp.inf, "argmin": jnp.inf}.get(op, -jnp.inf)

    def masked(x):
        if op in SOFTMAXES:
            return theirs(x, 2, where=WHERE)
        return theirs(jnp.where(WHERE, x, hidden), 2)

    same(
        lambda x: (ours(x), ours(x, 1), ours(x, 2, where=WHERE)),
        lambda x: (theirs(x), theirs(x, 1), masked(x)),
        X,
    )


def test_weights_and_sign():
    def call(logsumexp):
        return lambda a, b: logsumexp(a, (0, 2), b, keepdims=True, return_sign=True)

    weights = normal((1, 4, 5), seed=1) * coins((1, 4, 5))
    same(call(reference.logsumexp), call(jax.nn.logsumexp), X, weights)


def test_positions_count_through_several_axes():
    same(
        lambda x: reference.argmax(x, (2, 0)),
        lambda x: x.transpose(1, 0, 2).reshape(4, 15).argmax(1),
        X,
    )


def test_callbacks_see_each_element_and_its_indices():
    def ours(x, w):
        total = reference.sum(x, 0, prologue=lambda x, ix: x * w[ix[2]])
        return total, reference.for_each(lambda x, ix: x + ix[1], x)

    same(
        ours,
        lambda x, w: ((x * w[None, None]).sum(0), x + jnp.arange(4)[None, :, None]),
        X,
        normal(5),
    )
