"""A number that would raise makes the loss and its gradient NaN, if it is traced."""

import jax
import numpy as np
import pytest

import tilemax
from tests.helpers.attention import normal, quick_jit

HIDDEN, WEIGHT, TEACHER = normal(np.float32, 3, 16, 16)
LABELS = np.arange(16)
LOSSES = {
    "cross_entropy": lambda x, **options: tilemax.cross_entropy(x, LABELS, **options),
    "linear": lambda x, **options: tilemax.linear_cross_entropy(x, WEIGHT, LABELS, **options),
    "kl": lambda x, **options: tilemax.linear_kl_divergence(x, WEIGHT, x, TEACHER, **options),
}
IMPOSSIBLE = {
    "temperature": [0.0, -1.0, np.inf],
    "soft_cap": [0.0, -1.0, np.inf],
    "label_smoothing": [-0.1, 1.1],
    "z_loss": [np.inf],
}


@pytest.mark.parametrize("backend", ["xla", "interpret"])
@pytest.mark.parametrize("loss", LOSSES)
def test_an_impossible_traced_number(backend, loss):
    good = dict.fromkeys(list(IMPOSSIBLE)[: 2 if loss == "kl" else None], 0.5)

    @quick_jit
    @jax.value_and_grad
    def step(x, numbers):
        return LOSSES[loss](x, **numbers, reduction="mean", backend=backend)

    assert all(np.isfinite(x).all() for x in step(HIDDEN, good))
    for name in good:
        for bad in IMPOSSIBLE[name]:
            assert all(np.isnan(x).any() for x in step(HIDDEN, good | {name: bad})), (name, bad)
