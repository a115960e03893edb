"""Pallas GPU kernels for JAX: softmax, reductions, losses and flash attention."""

from tilemax import masks, scores
from tilemax.kernels.attention.api import attention
from tilemax.kernels.attention.jax_nn import dot_product_attention
from tilemax.kernels.attention.masking.variants import Variant
from tilemax.kernels.attention.merge import merge_attention
from tilemax.kernels.attention.paged import paged_attention
from tilemax.kernels.attention.pages import append_to_pages
from tilemax.kernels.attention.ring import ring_attention
from tilemax.kernels.dispatch.backends import FallbackWarning, deterministic, use_backend
from tilemax.kernels.dispatch.explain import explain
from tilemax.kernels.losses.api import cross_entropy, linear_cross_entropy
from tilemax.kernels.rows.extrema import argmax, argmin, max, min
from tilemax.kernels.rows.folds import prod, sum
from tilemax.kernels.rows.for_each import for_each
from tilemax.kernels.rows.logsumexp import logsumexp
from tilemax.kernels.rows.softmax import log_softmax, softmax

__all__ = [
    "FallbackWarning",
    "Variant",
    "append_to_pages",
    "argmax",
    "argmin",
    "attention",
    "cross_entropy",
    "deterministic",
    "dot_product_attention",
    "explain",
    "for_each",
    "linear_cross_entropy",
    "log_softmax",
    "logsumexp",
    "masks",
    "max",
    "merge_attention",
    "min",
    "paged_attention",
    "prod",
    "ring_attention",
    "scores",
    "softmax",
    "sum",
    "use_backend",
]
