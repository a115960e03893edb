"""The functions of NVIDIA's maths library. They take longer than `registers`' approximate ones."""

import functools
from collections.abc import Callable

import jax
from jax import lax

from tilemax.kernels.mosaic.primitives import pure

library_p = pure("library", lambda *args, name: getattr(lax, name)(*args))


def function(name: str) -> Callable[..., jax.Array]:
    """Returns the kernel's version of `lax`'s function of that name.

    Its arguments must share one dtype, of 32 or 64 bits.
    """
    return functools.partial(library_p.bind, name=name)
