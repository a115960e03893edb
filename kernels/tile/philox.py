"""The Philox-4x32 counter-based generator (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011)."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tilemax.kernels.mosaic.registers import multiply_high

_MULTIPLIERS: tuple[Any, Any] = (np.uint32(0xD2511F53), np.uint32(0xCD9E8D57))
_KEY_STEPS = (np.uint32(0x9E3779B9), np.uint32(0xBB67AE85))


def philox(
    key: Sequence[Any], counter: Sequence[Any], *, rounds: int = 10
) -> tuple[jax.Array, ...]:
    """Four random uint32 values from a `key` of two and a `counter` of four.

    Each may be a scalar or a tile.
    """
    if len(key) != 2 or len(counter) != 4:
        raise ValueError(f"key must have 2 words and counter 4, got {len(key)} and {len(counter)}")
    if rounds < 1:
        raise ValueError(f"rounds must be at least 1, got {rounds}")
    k0, k1 = map(_word, key)
    a, b, c, d = map(_word, counter)
    for _ in range(rounds):
        a, b, c, d = (
            multiply_high(c, _MULTIPLIERS[1]) ^ b ^ k0,
            c * _MULTIPLIERS[1],
            multiply_high(a, _MULTIPLIERS[0]) ^ d ^ k1,
            a * _MULTIPLIERS[0],
        )
        k0, k1 = k0 + _KEY_STEPS[0], k1 + _KEY_STEPS[1]
    return a, b, c, d


def _word(value: Any) -> jax.Array:
    word = jnp.asarray(np.uint32(value) if isinstance(value, int) else value)
    if not jnp.issubdtype(word.dtype, jnp.integer):
        raise TypeError(f"key and counter must hold uint32 values, got {word.dtype}")
    return word.astype(jnp.uint32)
