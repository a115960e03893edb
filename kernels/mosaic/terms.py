"""float32 as the sum of two bfloat16 terms, for tensor cores that are hard to feed with TF32.

The terms have float32's range and 16 bits between them. A product takes three of their four.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tilemax.kernels.mosaic import registers
from tilemax.kernels.mosaic.memory import Ref

Array = jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bfloat16Terms:
    """Stands for a float32 array in global memory, or for a buffer in shared memory."""

    high: Ref
    low: Ref
    # Whether its low term's product is summed first, on whichever side it stands. With this set for
    # the keys, `k @ q.T` has the bits of `q @ k.T`, which the backward pass needs of large logits.
    leads: bool = dataclasses.field(default=False, metadata=dict(static=True))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.high.shape

    @property
    def ndim(self) -> int:
        return self.high.ndim

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32)


def split(tile: Array) -> tuple[Array, Array]:
    """In a kernel. The high term is rounded, so the product of low terms, left out, is least."""
    high = registers.narrow(tile, jnp.bfloat16)
    return high, registers.narrow(tile - registers.widen(high), jnp.bfloat16)


def split_array(values: Array) -> tuple[Array, Array]:
    """The same outside a kernel, where the greatest float32 stays finite too."""
    most = float(jnp.finfo(jnp.bfloat16).max)
    # XLA may drop a cast to bfloat16 and back, but not this.
    high = lax.reduce_precision(jnp.clip(values, -most, most), 8, 7)
    return high.astype(jnp.bfloat16), lax.reduce_precision(values - high, 8, 7).astype(jnp.bfloat16)


def of(ref: Ref) -> Sequence[Ref]:
    """Any other ref is its own only term."""
    return (ref.high, ref.low) if isinstance(ref, Bfloat16Terms) else (ref,)


def like(ref: Ref, values: Array) -> Sequence[Array]:
    """A tile in as many terms as the ref that it is stored in, or multiplied by."""
    return split(values) if isinstance(ref, Bfloat16Terms) else [values]


def products[Left, Right](
    lefts: Sequence[Left], rights: Sequence[Right], *, left_leads: bool = False
) -> list[tuple[Left, Right]]:
    """The pairs of terms to multiply, in the order in which to sum them."""
    assert len(lefts) == len(rights)
    small = [(lefts[0], rights[1]), (lefts[1], rights[0])] if len(lefts) > 1 else []
    return [*small[:: -1 if left_leads else 1], (lefts[0], rights[0])]
