"""Masks for `attention`. They are pytrees, and combine with `&`, `|` and `~`."""

from tilemax.kernels.attention.masking.masks import (
    causal,
    chunked,
    dense,
    from_function,
    prefix,
    segments,
    valid,
    window,
)
from tilemax.kernels.attention.masking.pictures import show

__all__ = [
    "causal",
    "chunked",
    "dense",
    "from_function",
    "prefix",
    "segments",
    "show",
    "valid",
    "window",
]
