"""Ready-made scores for `attention`. Any `fn(s, ix)` is one too."""

from tilemax.kernels.attention.masking.scores import alibi

__all__ = ["alibi"]
