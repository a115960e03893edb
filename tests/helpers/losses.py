"""Inputs that the tests of the losses share."""

import numpy as np

EVERY_OPTION = dict(
    soft_cap=3.0,
    temperature=0.7,
    label_smoothing=0.1,
    z_loss=0.01,
    aux=("lse", "entropy", "argmax"),
)


def labels_for(shape):
    return np.random.default_rng(1).integers(shape[-1], size=shape[:-1])


def weighted_labels(shape, count):
    """`count` labels for each row, of which the first two are the same, and their weights."""
    random = np.random.default_rng(2)
    labels = random.integers(shape[-1], size=(*shape[:-1], count))
    labels[..., 0] = labels[..., 1 % count]
    return labels, random.dirichlet(np.ones(count), shape[:-1]).astype(np.float32)
