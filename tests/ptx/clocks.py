"""Vector clocks, which say what a warp may take as done.

An *agent* is a sequence of accesses, each with an *epoch*. A clock has the last epoch of each agent
that its owner is ordered after. A warp has one agent of each `Stream`, and an mbarrier is the agent
of the bulk copies that it counts.
"""

import enum

import numpy as np

from tests.ptx.text import require

_MBARRIERS_PER_BLOCK = 64


class Stream(enum.IntEnum):
    """The first three read shared memory."""

    THREADS = 0  # Ordinary loads and stores.
    PRODUCTS = 1  # wgmma and tcgen05.mma.
    BULK_STORES = 2
    SMALL_COPIES = 3  # cp.async.
    FENCED = 4  # Those of THREADS that a proxy fence has shown to products and bulk copies.
    TENSOR_LOADS = 5  # tcgen05.ld.
    TENSOR_STORES = 6


class Agents:
    """Numbers those of a cluster: by stream and then by warp, and the mbarriers last."""

    def __init__(self, blocks: int, warps_per_block: int) -> None:
        self.warps, self.warps_per_block = blocks * warps_per_block, warps_per_block
        self.readers, self._unused = Stream.SMALL_COPIES * self.warps, len(Stream) * self.warps
        self.count = self._unused + blocks * _MBARRIERS_PER_BLOCK
        # For each agent, the one that an asynchronous access must be ordered after.
        self.across_proxies = np.arange(self.count)
        self.across_proxies[: self.warps] += Stream.FENCED * self.warps

    def of(self, stream: Stream, warps: np.ndarray | int) -> np.ndarray | int:
        return stream * self.warps + warps

    def for_mbarrier(self) -> int:
        require(
            self._unused < self.count,
            f"unknown need for over {_MBARRIERS_PER_BLOCK} mbarriers to a block",
        )
        self._unused += 1
        return self._unused - 1

    def clock(self, *shape: int) -> np.ndarray:
        return np.zeros((*shape, self.count), np.int32)

    def describe(self, agent: int) -> str:
        stream, warp = divmod(int(agent), self.warps)
        if stream >= len(Stream):
            return "a bulk copy into shared memory"
        what = (
            "an access",
            "a product",
            "a bulk store",
            "a cp.async",
            "an access with no proxy fence",
            "a tcgen05.ld",
            "a tcgen05.st",
        )[stream]
        return (
            f"{what} by warp {warp % self.warps_per_block} of block {warp // self.warps_per_block}"
        )
