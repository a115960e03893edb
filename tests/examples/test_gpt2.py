"""Pretrained GPT-2's training step, through the compiled kernels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilemax
from examples import gpt2
from tests.helpers.attention import errors_by_head
from tilemax import masks, reference

pytestmark = [pytest.mark.model, pytest.mark.slow]

# The opening of Jane Austen's Pride and Prejudice.
TEXT = (
    "It is a truth universally acknowledged, that a single man in possession of a good fortune, "
    "must be in want of a wife. However little known the feelings or views of such a man may be on "
    "his first entering a neighbourhood, this truth is so well fixed in the minds of the "
    "surrounding families, that he is considered as the rightful property of some one or other of "
    'their daughters. "My dear Mr. Bennet," said his lady to him one day, "have you heard that '
    'Netherfield Park is let at last?" Mr. Bennet replied that he had not. "But it is," returned '
    'she; "for Mrs. Long has just been here, and she told me all about it."'
)


def watched(layers):
    """Attention whose backward pass appends its operands and gradients to `layers`."""

    def backward(saved, d_out):
        arrays, pull = saved
        gradients = pull(d_out)
        jax.debug.callback(lambda *x: layers.append(jax.device_get(x)), arrays, d_out, gradients)
        return gradients

    def forward(*arrays):
        out, pull = jax.vjp(gpt2.causal_attention, *arrays)
        return out, (arrays, pull)

    attention = jax.custom_vjp(lambda q, k, v: gpt2.causal_attention(q, k, v))
    attention.defvjp(forward, backward)
    return attention


@jax.jit
def exact_gradients(arrays, d_out):
    dense = functools.partial(reference.attention, mask=masks.causal())
    return jax.vjp(dense, *(x.astype(jnp.float32) for x in arrays))[1](d_out.astype(jnp.float32))


def test_each_heads_gradients_in_a_training_step(compiled_backend):
    tokens, layers = jnp.asarray([gpt2.load_tokenizer().encode(TEXT).ids[:129]]), []
    assert tokens.shape == (1, 129)
    losses = []

    def step(weights, tokens):
        loss, gradients = jax.value_and_grad(gpt2.loss)(weights, tokens, watched(layers))
        jax.debug.callback(lambda x: losses.append(float(x)), loss)
        return gradients

    with tilemax.use_backend(compiled_backend):
        report = tilemax.check(step, gpt2.load_weights(jnp.bfloat16), tokens)
    assert report.ok and [x.backend for x in report] == [compiled_backend] * 4, report
    assert 2 < losses[0] < 4.5  # Guessing costs 10.8.

    errors = np.array(
        [[*map(errors_by_head, ours, exact_gradients(*given))] for *given, ours in layers]
    ).max(1)
    assert errors.shape == (gpt2.LAYERS, gpt2.HEADS)
    assert errors.max() < 0.03 and (errors > 0.01).sum() <= 3, np.sort(errors, None)[-8:]
