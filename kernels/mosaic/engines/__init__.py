"""How a kernel multiplies and copies: the part that differs between generations of GPU.

A generation is one file with an `Engine` in it and an entry here. A policy names its engine.
"""

from collections.abc import Callable

from tilemax.kernels.mosaic.engines.blackwell import Blackwell
from tilemax.kernels.mosaic.engines.hopper import Hopper
from tilemax.kernels.mosaic.engines.portable import Portable
from tilemax.kernels.mosaic.engines.protocol import Engine

# Each is made from the number of warpgroups that compute.
ENGINES: dict[str, Callable[[int], Engine]] = {
    "blackwell": Blackwell,
    "hopper": Hopper,
    "portable": Portable,
}
