import pytest

from tilemax.kernels.losses import api, linear
from tilemax.kernels.losses.totals import Budget


@pytest.fixture
def small_pieces(monkeypatch):
    """Blocks of 128 classes, and chunks of 16 tokens."""
    monkeypatch.setattr(linear, "block_size", lambda tokens, classes: 128)
    for name in ("CROSS_ENTROPY_BUDGET", "DIVERGENCE_BUDGET"):
        monkeypatch.setattr(api, name, Budget(logits=1))
