"""Launches, matmuls and memory of the linear losses, at the sizes of large models."""

import functools
import math

import jax
import jax.numpy as jnp
import pytest
from jax.extend import core

import tilemax
from bench import launches, sass

TOKENS, FEATURES, CLASSES = 16384, 4096, 128256
LABELS = jax.ShapeDtypeStruct((TOKENS,), jnp.int32)
CHUNKS = 8


def model(tokens=TOKENS, features=FEATURES, classes=CLASSES):
    shapes = (tokens, features), (features, classes)
    return [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]


def step(loss, wanted=(0, 1), **options):
    return jax.value_and_grad(lambda *args: loss(*args, **options).mean(), wanted)


def on_an_h100(fn, *args):
    """The counts, and the bytes of temporaries."""
    program = sass.compile_for("sm_90", fn, *args, disassemble=False)
    assert program.kernels and not any(kernel.spill_bytes for kernel in program.kernels)
    return launches.count(program.whole.hlo), program.whole.temporary_bytes


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize("extras", [False, True], ids=["alone", "with extras"])
def test_a_reduced_loss_takes_three_matmuls_100_launches_and_3500_mb(extras):
    def loss(hidden, weight, labels):
        options = dict(where=labels >= 0, z_loss=1e-4, aux=["lse", "argmax"]) if extras else {}
        return tilemax.linear_cross_entropy(hidden, weight, labels, reduction="mean", **options)

    counts, temporaries = on_an_h100(
        jax.value_and_grad(loss, (0, 1), has_aux=extras), *model(), LABELS
    )
    assert counts["matmuls"] == 3 * CHUNKS and not counts["host_waits"]
    assert counts["launches"] <= 100 and temporaries <= 3500e6


@pytest.mark.slow
@pytest.mark.compiles
def test_an_unreduced_loss_takes_210_launches_and_under_a_sixth_of_the_logits():
    counts, temporaries = on_an_h100(step(tilemax.linear_cross_entropy), *model(), LABELS)
    # The older XLA has two more launches for each block.
    assert counts["launches"] <= (210 if jax.__version_info__ >= (0, 12) else 242)
    assert temporaries < TOKENS * CLASSES * 4 / 6


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize("features", [4096, 512], ids=["two passes", "one pass"])
def test_distilling_takes_under_1000_mb(features):
    models = *model(8192, features, 131072), *model(8192, 8192, 131072)
    loss = step(tilemax.linear_kl_divergence, temperature=2.0, reduction="mean")
    assert on_an_h100(loss, *models)[1] < 1000e6


@pytest.mark.slow
@pytest.mark.compiles
def test_a_small_batch_takes_three_matmuls_and_less_than_its_logits():
    loss = step(tilemax.linear_cross_entropy, reduction="mean")
    counts, temporaries = on_an_h100(loss, *model(512), LABELS.update(shape=(512,)))
    assert counts["matmuls"] == 3 and temporaries < 512 * CLASSES * 4


def test_temporaries_on_xla_are_under_a_sixth_of_the_logits():
    loss = step(tilemax.linear_cross_entropy, backend="xla")
    program = jax.jit(loss).lower(*model(TOKENS, 2048, 131072), LABELS).compile()
    assert program.memory_analysis().temp_size_in_bytes < TOKENS * 131072 * 4 / 6


def multiplications(jaxpr):
    """In all the matmuls of a program, whether or not anything reads their results."""
    count = 0
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "dot_general":
            ((axes, _), _), left = eqn.params["dimension_numbers"], eqn.invars[0].aval
            count += eqn.outvars[0].aval.size * math.prod(left.shape[axis] for axis in axes)
        inner = sum(map(multiplications, core.jaxprs_in_params(eqn.params)))
        count += inner * eqn.params.get("length", 1)
    return count


def each_example(hidden, weight, labels):
    loss = functools.partial(tilemax.linear_cross_entropy, reduction="mean")
    return jax.vmap(loss, (0, None, 0))(
        hidden.reshape(4, -1, FEATURES), weight, labels.reshape(4, -1)
    )


@pytest.mark.parametrize(
    ("fn", "matmuls"),
    [
        (functools.partial(tilemax.linear_cross_entropy, reduction="sum"), 1),
        (step(tilemax.linear_cross_entropy, reduction="sum"), 3),
        (step(tilemax.linear_cross_entropy, 0, reduction="sum"), 2),
        (step(each_example), 4),
    ],
    ids=["no gradient", "both", "a frozen weight", "a loss for each example"],
)
def test_matmuls_that_are_traced(fn, matmuls):
    jaxpr = jax.make_jaxpr(fn)(*model(), LABELS)
    assert multiplications(jaxpr) == matmuls * TOKENS * FEATURES * CLASSES
