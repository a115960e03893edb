"""What each instruction does. Importing a module registers its instructions."""

from tests.ptx.instructions import (
    accesses,
    arithmetic,
    barriers,
    conversions,
    copies,
    lanes,
    products,
)  # noqa: F401
from tests.ptx.instructions.decoding import decode

__all__ = ["decode"]
