import functools

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from tests.helpers import meshes
from tests.helpers.losses import EVERY_OPTION, labels_for, weighted_labels
from tests.helpers.rows import coins, normal
from tests.helpers.sharded_rows import agree_when_sharded
from tilemax import reference

TOKENS, FEATURES, CLASSES = 8, 6, 600
LABELS, WHERE = labels_for((TOKENS, 590)), coins(TOKENS)
HIDDEN, WEIGHT = normal((TOKENS, FEATURES)), normal((FEATURES, CLASSES), seed=1)
on_both = pytest.mark.parametrize("backend", ["xla", "interpret"])


@pytest.mark.parametrize("classes", [None, "model"])
@on_both
def test_cross_entropy_exchanges_only_statistics(classes, backend):
    def call(library, logits, labels, where):
        return library.cross_entropy(logits, labels, where=where, **EVERY_OPTION)

    args = [normal((TOKENS, CLASSES)), LABELS, WHERE]
    sizes = agree_when_sharded(call, backend, args, [P("data", classes), P("data"), P("data")])
    assert set(sizes) == ({TOKENS} if classes else set())


@pytest.mark.parametrize("vocab_axis", [0, 1])
@on_both
def test_linear_cross_entropy_never_moves_logits(vocab_axis, backend, small_pieces):
    def call(library, hidden, weight, bias, labels):
        options = dict(
            bias=bias, vocab_axis=vocab_axis, vocab_size=590, where=WHERE, **EVERY_OPTION
        )
        return library.linear_cross_entropy(hidden, weight, labels, **options)

    weight = np.moveaxis(WEIGHT, 1, vocab_axis)
    specs = [
        P("data", None),
        P(None, "model") if vocab_axis else P("model", None),
        P("model"),
        P("data"),
    ]
    sizes = agree_when_sharded(call, backend, [HIDDEN, weight, normal(CLASSES), LABELS], specs)
    # Statistics, and the sums of each shard of the gradients of hidden, weight and bias.
    assert set(sizes) == {TOKENS, TOKENS // 2 * FEATURES, FEATURES * CLASSES // 2, CLASSES // 2}


@on_both
def test_inside_shard_map_with_its_checks_on(backend):
    def call(library, hidden, weight, labels):
        return library.linear_cross_entropy(hidden, weight, labels), library.cross_entropy(
            hidden, labels % FEATURES
        )

    specs = [P("data", None), P(), P("data")]
    args = [HIDDEN, WEIGHT, LABELS]
    agree_when_sharded(
        call, backend, args, specs, wrap=lambda f: jax.shard_map(f, out_specs=P("data"))
    )


@pytest.mark.parametrize(("kind", "backend"), [("explicit", "interpret"), ("auto", "xla")])
def test_a_reduced_loss_sums_each_gradient_once(kind, backend, small_pieces):
    (labels, weights), where = weighted_labels((2, 20, 590), 3), coins((2, 20))

    def call(library, hidden, weight, bias, weights, labels):
        options = dict(bias=bias, label_weights=weights, vocab_size=590, where=where, z_loss=0.1)
        loss, found = library.linear_cross_entropy(
            hidden, weight, labels, aux=["argmax"], reduction="mean", **options
        )
        return loss[None] + found["argmax"].sum().astype(np.float32) / 2**14

    arrays = normal((2, 20, FEATURES)), WEIGHT, normal(CLASSES), weights, labels
    specs = [P("data"), P(None, "model"), P("model"), P("data"), P("data")]
    moved = meshes.agree(call, backend, arrays, specs, kind)
    assert meshes.kinds(moved) == {"all-reduce"}
    # Those of the bias and the weight. Statistics and a shard of hidden are smaller.
    assert sorted(size for _, size in moved if size > 120) == [CLASSES // 2, WEIGHT.size // 2]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("kind", "classes", "reduction"),
    [
        ("explicit", "model", "sum"),
        ("auto", None, None),
        ("explicit", None, None),
        ("auto", "model", "mean"),
    ],
)
def test_a_weight_sharded_along_its_features_is_gathered_once_a_pass(
    kind, classes, reduction, small_pieces
):
    def call(library, hidden, weight, labels):
        return library.linear_cross_entropy(hidden, weight, labels, reduction=reduction).ravel()

    specs = [P("data"), P("data", classes), P("data")]
    moved = meshes.agree(call, "xla", (HIDDEN, WEIGHT, LABELS), specs, kind)
    gathered = [size for name, size in moved if name != "all-reduce"]
    assert set(gathered) == {WEIGHT.size // (2 if classes else 1)}
    assert len(gathered) <= (1 if reduction else 2)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("kind", "backend", "reduction"), [("explicit", "interpret", None), ("auto", "xla", "mean")]
)
def test_distilling_never_moves_logits(kind, backend, reduction, small_pieces):
    def call(library, *models):
        options = dict(vocab_size=590, where=WHERE, temperature=2.0, reduction=reduction)
        return library.linear_kl_divergence(*models, **options).ravel()

    teacher = normal((TOKENS, 10), seed=2), normal((10, CLASSES), seed=3)
    specs = [P("data"), P(None, "model"), P("data"), P("data", "model")]
    moved = meshes.agree(call, backend, (HIDDEN, WEIGHT, *teacher), specs, kind)
    assert {size for name, size in moved if name != "all-reduce"} == {teacher[1].size // 2}
    assert {size for _, size in moved if size > 24} == {teacher[1].size // 2, WEIGHT.size // 2}


@pytest.mark.parametrize(
    ("kind", "stored", "reduction"),
    [("unseen", 640, None), ("explicit", 592, "sum"), ("auto", 640, None), ("unseen", 592, "sum")],
)
def test_a_teacher_whose_shards_hold_other_classes(kind, stored, reduction, small_pieces):
    def call(library, *models):
        return library.linear_kl_divergence(*models, vocab_size=590, reduction=reduction).ravel()

    teacher = normal((TOKENS, 10), seed=2), normal((10, stored), seed=3)
    meshes.agree(call, "xla", (HIDDEN, WEIGHT, *teacher), [P("data"), P(None, "model")] * 2, kind)


@pytest.mark.parametrize("how", ["shard_map", "vmap", "vmap of grad"])
def test_a_reduced_loss_for_each_shard(how):
    def one(library, hidden, weight, labels):
        return library.linear_cross_entropy(hidden, weight, labels, reduction="mean")

    def call(library, *arrays):
        each = functools.partial(one, library)
        if how == "shard_map" and library is not reference:
            return jax.shard_map(lambda *xs: each(*xs)[None], out_specs=P("data"))(*arrays)
        return jax.vmap(jax.grad(each) if how == "vmap of grad" else each, (0, None, 0))(*arrays)

    arrays = HIDDEN.reshape(2, 4, -1), WEIGHT, LABELS.reshape(2, 4)
    specs = [P("data"), P(), P("data")]
    meshes.agree(call, "xla", arrays, specs, "explicit", gradients=how != "vmap of grad")
