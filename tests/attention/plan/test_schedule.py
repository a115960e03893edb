"""The schedule is exact: skipped tiles are empty, visited ones not, only partial ones masked."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.helpers.attention import bf16, qkv, quick_jit
from tests.helpers.random_masks import random_problem
from tilemax import masks
from tilemax.kernels.attention import api
from tilemax.kernels.attention.arguments import Keywords
from tilemax.kernels.attention.plan import schedule
from tilemax.kernels.attention.plan.problem import Problem
from tilemax.kernels.callbacks import intervals, split
from tilemax.kernels.callbacks.intervals import Interval
from tilemax.reference.attention import masked_logits


def assert_exact(arrays, options, tile):
    @quick_jit
    def both():
        operation, inputs = api.prepare("attention", arrays, Keywords(**options), None, "xla")
        problem = Problem.of(operation.rules, inputs)
        kinds = schedule.classify(problem.mask, problem.lengths, tile)
        return (
            kinds,
            [schedule.in_use(problem.mask, problem.lengths, side) for side in (0, 1)],
            visibility(),
        )

    def visibility():
        return masked_logits(*arrays[:2], **options)[1]

    kinds, in_use, visible = jax.tree.map(np.asarray, both())
    for row, column in np.ndindex(*kinds.shape[-2:]):
        part = visible[
            ..., row * tile[0] : (row + 1) * tile[0], column * tile[1] : (column + 1) * tile[1]
        ]
        expected = part.any((-1, -2)).astype(int) + part.all((-1, -2))
        np.testing.assert_array_equal(
            np.broadcast_to(kinds[..., row, column], expected.shape), expected
        )
    assert (in_use[0] >= visible.any((-3, -1))).all() and (in_use[1] >= visible.any((-3, -2))).all()


@pytest.mark.parametrize("seed", range(100, 112))
def test_random_masks(seed):
    assert_exact(
        *random_problem(seed, longest=900), tile=[(128, 128), (64, 128), (192, 64)][seed % 3]
    )


@pytest.mark.parametrize(
    "mask",
    [
        masks.causal(window_size=2**31 - 1),
        # Ranges of ids overlap where no two are equal.
        masks.segments(np.arange(600) * 7 % 600 // 290),
        masks.from_function(lambda ix: jnp.sin((ix.q // 100 * ix.kv) * 1e-3) > 0),
        masks.from_function(lambda ix: jnp.sort(jnp.stack([ix.q, ix.kv]))[0] > 300),
    ],
)
def test_masks_that_intervals_cannot_settle(mask):
    assert_exact(qkv(bf16, 600, 600, heads=1, size=8), {"mask": mask}, (64, 64))


ARITHMETIC = {
    "overflow": lambda a, b: a * 2**27 + b * b * b * 2**20 - a,
    "division": lambda a, b: a // 7 - jax.lax.div(a, b) + jax.lax.rem(a, b),
    "remainder": lambda a, b: a % 16,
    "extremes": lambda a, b: jnp.clip(-a, b, 20) + jnp.abs(b) * jnp.sign(a),
    "narrowing": lambda a, b: (a * 9).astype(jnp.int8) + b.astype(jnp.uint8).astype(jnp.int8),
    "bits": lambda a, b: (a & b) | ~(a >> 2),
    "logic": lambda a, b: jnp.where((a != b) & ~(a >= 3) | (b == 2), a, b + (a < b)),
}


@pytest.mark.parametrize("fn", ARITHMETIC.values(), ids=ARITHMETIC)
def test_an_interval_holds_every_value(fn):
    rng = np.random.default_rng(0)
    low = rng.integers(-40, 40, (2, 500, 1), np.int32)
    high = low + rng.choice(np.int32([0, 1, 5, 30]), low.shape)
    samples = rng.integers(low, high + 1, (2, 500, 200), np.int32)

    def of_any_sign(index):  # An index itself is known not to be negative.
        return fn(*(i + 0 for i in index))

    program, _ = split(of_any_sign, [], (9, 9), native=(0, 1), sides=([0], [1]), tables=False)
    (bounds,) = quick_jit(
        lambda: intervals.bound(program, dict(enumerate(map(Interval, low, high))), [], 2)
    )()
    values = np.asarray(quick_jit(fn)(*samples))
    assert (bounds.low <= values).all() and (values <= bounds.high).all()
    assert (bounds.low == bounds.high).any()


def test_lists_put_partial_tiles_first_and_long_rows_first():
    lists = schedule.Lists.of(np.int8([[[[2, 0, 0, 0], [2, 1, 0, 1], [0, 0, 2, 1]]]]))
    assert [
        row[:n].tolist() for row, n in zip(lists.columns[0, 0], lists.total[0, 0], strict=True)
    ] == [
        [0],
        [1, 3, 0],
        [3, 2],
    ]
    assert lists.partial.tolist() == [[[0, 2, 1]]] and lists.longest_first().tolist() == [[1, 2, 0]]
