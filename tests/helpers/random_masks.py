"""Random expressions of masks, on random shapes."""

import operator

import jax.numpy as jnp
import numpy as np

from tests.helpers.attention import bf16, qkv
from tilemax import masks


def random_mask(rng, batch, q_len, kv_len, depth):
    if depth:
        a, b = (random_mask(rng, batch, q_len, kv_len, rng.integers(depth)) for _ in range(2))
        joins = [operator.and_, operator.or_, lambda a, b: a & ~b, lambda a, b: ~(a & b)]
        return rng.choice(joins)(a, b)
    size = int(rng.integers(1, max(q_len, kv_len) + 1))

    def runs(length, values):
        """Constant over stretches, so that some tiles are empty and some full."""
        return rng.integers(values, size=(batch, length))[
            :, np.arange(length) // rng.integers(1, length + 1)
        ]

    table = jnp.asarray(runs(kv_len, 3), jnp.int32)
    makers = [
        lambda: masks.causal(),
        lambda: masks.causal(window_size=size),
        lambda: masks.window(left=size // 2, right=np.array(size // 3)),
        lambda: masks.chunked(size),
        lambda: masks.prefix(rng.integers(kv_len + 1, size=batch)),
        lambda: masks.segments(runs(q_len, 3), runs(kv_len, 3), pad_id=rng.choice([None, 0])),
        lambda: masks.valid(q=runs(q_len, 4) > 0, kv=runs(kv_len, 4) > 0),
        lambda: masks.dense(runs(q_len, 3)[:, None, :, None] >= runs(kv_len, 3)[:, None, None, :]),
        lambda: masks.from_function(lambda ix: (ix.q_pos + ix.kv_pos + ix.head) // size % 2 == 0),
        lambda: masks.from_function(
            lambda ix: table[ix.batch[0], ix.kv] * size > jnp.abs(ix.q_pos - ix.kv)
        ),
    ]
    return rng.choice(makers)()


def random_problem(seed, longest):
    rng = np.random.default_rng(seed)
    batch, kv_heads, group = rng.choice([(1, 1, 1), (2, 1, 1), (1, 1, 2), (1, 2, 1)]).tolist()
    q_len, kv_len = (int(x) for x in rng.integers(1, longest, 2))
    q_len = rng.choice([q_len, kv_len, min(q_len, 3)], p=[0.5, 0.35, 0.15]).item()
    options = {"mask": random_mask(rng, batch, q_len, kv_len, depth=rng.integers(1, 4))}
    if q_len != kv_len or rng.random() < 0.3:
        options["q_positions"] = np.arange(kv_len - q_len, kv_len)
        orders = [np.arange(kv_len), np.roll(np.arange(kv_len), 77), rng.permutation(kv_len)]
        options["kv_positions"] = rng.choice(orders)
    arrays = qkv(bf16, q_len, kv_len, heads=kv_heads * group, kv_heads=kv_heads, batch=(batch,))
    return arrays, options
