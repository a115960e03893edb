import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import tilemax
from tests.helpers.losses import EVERY_OPTION, labels_for
from tests.helpers.rows import coins, normal
from tests.helpers.sharded_rows import agree_when_sharded, mesh
from tilemax.kernels.losses import linear

TOKENS, FEATURES, CLASSES = 8, 6, 600
LABELS, WHERE = labels_for((TOKENS, 590)), coins(TOKENS)
pytestmark = pytest.mark.parametrize("backend", ["xla", "interpret"])


@pytest.mark.parametrize("classes", [None, "model"])
def test_cross_entropy_exchanges_only_statistics(classes, backend):
    def call(library, logits, labels, where):
        return library.cross_entropy(logits, labels, where=where, **EVERY_OPTION)

    args = [normal((TOKENS, CLASSES)), LABELS, WHERE]
    sizes = agree_when_sharded(call, backend, args, [P("data", classes), P("data"), P("data")])
    assert set(sizes) == ({TOKENS} if classes else set())


@pytest.mark.parametrize("vocab_axis", [0, 1])
def test_linear_cross_entropy_never_moves_logits(vocab_axis, backend, monkeypatch):
    monkeypatch.setattr(linear, "block_size", lambda tokens, classes: 128)

    def call(library, hidden, weight, bias, labels):
        options = dict(
            bias=bias, vocab_axis=vocab_axis, vocab_size=590, where=WHERE, **EVERY_OPTION
        )
        return library.linear_cross_entropy(hidden, weight, labels, **options)

    weight = np.moveaxis(normal((FEATURES, CLASSES), seed=1), 1, vocab_axis)
    specs = [
        P("data", None),
        P(None, "model") if vocab_axis else P("model", None),
        P("model"),
        P("data"),
    ]
    sizes = agree_when_sharded(
        call, backend, [normal((TOKENS, FEATURES)), weight, normal(CLASSES), LABELS], specs
    )
    # Statistics, and the sums of each shard of the gradients of hidden, weight and bias.
    assert set(sizes) == {TOKENS, TOKENS // 2 * FEATURES, FEATURES * CLASSES // 2, CLASSES // 2}


def test_inside_shard_map_with_its_checks_on(backend):
    def call(library, hidden, weight, labels):
        return library.linear_cross_entropy(hidden, weight, labels), library.cross_entropy(
            hidden, labels % FEATURES
        )

    specs = [P("data", None), P(), P("data")]
    args = [normal((TOKENS, FEATURES)), normal((FEATURES, CLASSES)), LABELS]
    agree_when_sharded(
        call, backend, args, specs, wrap=lambda f: jax.shard_map(f, out_specs=P("data"))
    )


def test_sharded_features_are_refused(backend):
    weight = jax.device_put(normal((FEATURES, CLASSES)), NamedSharding(mesh(), P("data", None)))
    with (
        jax.set_mesh(mesh()),
        pytest.raises(ValueError, match=r"features axis is sharded over mesh axis 'data'.*reshard"),
    ):
        tilemax.linear_cross_entropy(normal((TOKENS, FEATURES)), weight, LABELS, backend=backend)
