"""Zeroes padded tokens in shared memory, as a weight of 0 would not hide a NaN."""

import jax.numpy as jnp

from tilemax.kernels.mosaic import layouts, memory, panels, registers
from tilemax.kernels.mosaic.indices import Index
from tilemax.kernels.mosaic.memory import Ref
from tilemax.kernels.mosaic.panels import Matrix
from tilemax.kernels.mosaic.sizes import PANEL_WIDTH


def clear_unused(matrix: Matrix, in_use: Ref, batch: Index, head: Index, start: Index) -> None:
    """Zeroes those of up to 64 rows for which `in_use[batch, head, start:]` is 0.

    That array need not have an axis for the heads.
    """
    axis = int(matrix.shape[0] < 64)  # A tile in registers has 64 rows, so fewer are transposed.
    rows = layouts.count_along(axis, matrix.shape[0], start)
    address = memory.address(in_use, (*(batch, head)[: in_use.ndim - 1], rows))
    keep = memory.gather(in_use, address, where=rows < in_use.shape[-1])
    keep = keep if keep.dtype == jnp.bool_ else keep > 0
    for column in range(0, matrix.shape[1], PANEL_WIDTH):
        panel = matrix.columns(column, PANEL_WIDTH)
        panel = panel.T if axis else panel
        values = panels.read(panel)
        kept = registers.expand(keep, values, axis)
        panels.write(panel, jnp.where(kept, values, jnp.zeros((), values.dtype)))
