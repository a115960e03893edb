"""Narrows XLA's search for the position of an extremum to one window of each row.

A CPU reduces stored values about ten times as fast as it finds their positions.
"""

import math
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from tilemax.kernels.mosaic import reductions
from tilemax.kernels.tile.reducers import identity

LEAST_LENGTH = 128
LARGEST_WINDOW = 64


def shortlist(
    kind: Literal["max", "min"], values: jax.Array, positions: jax.Array, axes: Sequence[int]
) -> tuple[jax.Array, jax.Array]:
    """Both, cut along the longest of `axes` to the window that has the first extremum or NaN."""
    shape = values.shape
    # The older XLA overlooks a NaN in a window.
    if reductions.IS_NEEDED or any(map(jax.export.is_symbolic_dim, shape)):
        return values, positions
    axis = max(axes, key=shape.__getitem__, default=None)
    if axis is None or shape[axis] < LEAST_LENGTH:
        return values, positions
    # The search goes through the windows and then through one, so the square root is best.
    width = min(LARGEST_WINDOW, 2 ** int(math.log(shape[axis], 4)))
    window = [width if a == axis else 1 for a in range(len(shape))]
    padding = [(0, -length % size) for length, size in zip(shape, window, strict=True)]
    worst = identity(kind, values.dtype)
    bests = lax.reduce_window(values, worst, getattr(lax, kind), window, window, padding)
    best = getattr(jnp, f"arg{kind}")(bests, axis, keepdims=True)
    # A last window that is short repeats the row's last element.
    indices = best * width + lax.broadcasted_iota(best.dtype, window, axis)
    values, positions = (
        jnp.take_along_axis(x, indices, axis, mode="clip") for x in (values, positions)
    )
    return values, positions
