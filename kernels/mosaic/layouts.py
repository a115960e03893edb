"""Tiles and vectors in registers that are laid out as a matrix product is, on any engine."""

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from tilemax.kernels.mosaic import registers
from tilemax.kernels.mosaic.indices import Index, int32s


def zeros(shape: tuple[int, int]) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), plgpu.Layout.WGMMA)


def zeros_along(axis: int, length: int) -> jax.Array:
    """A vector with one element for each row (axis 0) or column (1) of a product."""
    return plgpu.layout_cast(jnp.zeros((length,), jnp.float32), plgpu.Layout.WGMMA.reduce(1 - axis))


def count_along(axis: int, length: int, start: Index = 0) -> jax.Array:
    """Such a vector that counts up from `start`, a multiple of 16. It takes one register."""
    return registers.count_from_p.bind(*int32s(start), zeros_along(axis, length))


def count_columns(length: int, start: Index) -> jax.Array:
    """`count_along` the columns, for a power of two that divides `start`.

    The compiler then knows which bits the columns share, so `column // 512` is computed once.
    """
    assert length.bit_count() == 1
    return registers.aligned_count_p.bind(*int32s(start), zeros_along(1, length))


def padded_to(tile: jax.Array, multiple: int) -> jax.Array:
    """With columns of zeros up to a multiple."""
    rows = tile.shape[0]
    spare = -tile.shape[1] % multiple
    return jnp.concatenate([tile, zeros((rows, spare)).astype(tile.dtype)], 1) if spare else tile
