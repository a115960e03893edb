"""JAX's private names for tracing code under other mesh axes than the caller's."""

import contextlib

from tilemax.kernels.jax_internals import explained

with explained():
    from jax._src.config import _check_vma as check_variation
    from jax._src.config import disable_bwd_checks
    from jax._src.core import (
        auto_insert_reshard,
        extend_axis_env_nd,
        get_axis_env,
        remove_explicit_mesh_axis_names,
    )

__all__ = [
    "auto_insert_reshard",
    "check_variation",
    "disable_bwd_checks",
    "extend_axis_env_nd",
    "outside_vmap",
]


def outside_vmap() -> contextlib.AbstractContextManager[None]:
    """Returns a context that restores the mesh axes which an enclosing `vmap` has hidden."""
    return remove_explicit_mesh_axis_names(tuple(get_axis_env().explicit_mesh_axis_names))
