"""What changes in the shared arithmetic when a tile is a half of one in tensor memory."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp

from tilemax.kernels.attention.gpu.coordinates import TileCoordinates
from tilemax.kernels.mosaic import registers, tensor_memory
from tilemax.kernels.tile.online import FusedOnlineSoftmax

Array = jax.Array

# Of 2**x on [-1/2, 1/2], from the highest power down. It is exact at 0, and good to 2e-7.
_COEFFICIENTS = (0.0013264727, 0.009671513, 0.055507336, 0.24022242, 0.693147, 1.0)
# Adding it rounds to an integer, and leaves that in the last bits with an exponent's bias.
_ROUNDER = 1.5 * 2**23 + 127
_RUN = 32  # Columns, some of which take the polynomial.


class HalfCoordinates(TileCoordinates):
    """The start of its rows is that of the half's first lane."""

    @classmethod
    def of(cls, tile: TileCoordinates) -> Self:
        return cls(**{field.name: getattr(tile, field.name) for field in dataclasses.fields(tile)})

    def _count(self, side: int) -> Array:
        is_along_rows = self.axis(side) == 0
        return (
            tensor_memory.count_lanes(self.starts[side]) if is_along_rows else super()._count(side)
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PolynomialOnlineSoftmax(FusedOnlineSoftmax):
    """Computes some of its exponentials on the units that multiply and add."""

    # Of every 32 columns, how many leave the exponential unit alone.
    polynomial: int = dataclasses.field(default=0, kw_only=True, metadata=dict(static=True))

    def _exp2(self, tile: Array) -> Array:
        if not self.polynomial:
            return registers.exp2(tile)
        pieces = []
        for first in range(0, tile.shape[1], _RUN):
            middle = first + self.polynomial
            pieces.append(exp2_by_polynomial(tile[:, first:middle]))
            pieces.append(registers.exp2(tile[:, middle : first + _RUN]))
        return jnp.concatenate(pieces, 1)


def exp2_by_polynomial(x: Array) -> Array:
    """As accurate as `registers.exp2` for `x` under 127, on the units that multiply and add."""
    x = jnp.maximum(x, -127.0)
    whole = x + _ROUNDER
    fraction = x - (whole - _ROUNDER)
    result = fraction * _COEFFICIENTS[0] + _COEFFICIENTS[1]
    for coefficient in _COEFFICIENTS[2:]:
        result = result * fraction + coefficient
    return result * registers.bitcast(registers.bitcast(whole, jnp.int32) << 23, jnp.float32)
