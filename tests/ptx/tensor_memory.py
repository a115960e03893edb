"""A Blackwell block's tensor memory: 128 lanes of 512 columns, each 32 bits.

As in shared memory, an access takes effect as it is issued, and must be ordered after those that it
conflicts with. Here that goes by a warp's *tensor clock*, which learns from the warp's ordinary one
at `tcgen05.fence::after_thread_sync`, and teaches it at `tcgen05.fence::before_thread_sync`.
"""

import functools

import numpy as np

from tests.ptx.clocks import Agents, Stream
from tests.ptx.text import KernelFault, require

LANES, COLUMNS = 128, 512
_BAND = 16  # Lanes that are always touched together.

type Region = tuple[slice, slice]


class TensorMemory:
    def __init__(self, agents: Agents) -> None:
        self.agents, self.may_allocate = agents, True
        self.allocations: dict[int, int] = {}  # First column -> columns.
        self.words = np.full((LANES, COLUMNS), 2**32 - 1, np.uint32)
        # For each band and column: the last write, and the accumulator if a product made it.
        self.writer, self.written, self.accumulator = np.zeros((3, LANES // _BAND, COLUMNS), int)
        self.reads: dict[int, np.ndarray] = {}

    def allocate(self, columns: int) -> int:
        """From the top, so that a kernel which takes its address for 0 is seen."""
        require(self.may_allocate, "an allocation follows `relinquish_alloc_permit`")
        require(columns >= 32 and columns.bit_count() == 1, "an allocation is no power of two")
        first = min(self.allocations, default=COLUMNS) - columns
        require(first >= 0, "deadlock: an allocation waits for tensor memory")
        self.allocations[first] = columns
        return first

    def free(self, first: int, columns: int, clock: np.ndarray) -> None:
        self.write(self.region(first, LANES, columns), clock, 0, 0)
        require(self.allocations.pop(first, None) == columns, "this frees no allocation")

    def region(self, address: int, lanes: int, columns: int) -> Region:
        lane, column = divmod(int(address), 1 << 16)
        inside = any(0 <= column - first <= n - columns for first, n in self.allocations.items())
        require(inside and lane + lanes <= LANES, "out-of-bounds access to tensor memory")
        require(lane % lanes == 0, "misaligned access to tensor memory")
        return slice(lane, lane + lanes), slice(column, column + columns)

    def read(self, region: Region, clock: np.ndarray, agent: int, epoch: int) -> np.ndarray:
        cells = _cells(region)
        self._follow_writes(cells, clock)
        if agent not in self.reads:
            self.reads[agent] = np.zeros_like(self.written)
        self.reads[agent][cells] = epoch
        return self.words[region]

    def write(
        self, region: Region, clock: np.ndarray, agent: int, epoch: int, *, product: bool = False
    ) -> np.ndarray:
        """Returns the words to change.

        A warp's products keep their order where they have one accumulator, and where the later one
        overwrites the earlier one's left factor. Its stores follow its loads, as tokamax's kernels
        take for granted.
        """
        cells = _cells(region)
        accumulator = region[1].start * COLUMNS + region[1].stop if product else 0
        is_next = (self.writer[cells] == agent) & (self.accumulator[cells] == accumulator)
        self._follow_writes(cells, clock, product & is_next)
        stream, warp = divmod(agent, self.agents.warps)
        ahead = self.agents.of(
            Stream.TENSOR_LOADS if stream == Stream.TENSOR_STORES else stream, warp
        )
        for reader, epochs in self.reads.items():
            if reader == ahead:
                epochs[cells] = 0  # Whatever follows this write follows that read.
            elif epochs[cells].max() > clock[reader]:
                what = self.agents.describe(reader)
                raise KernelFault(f"race: this overwrites tensor memory under {what}")
        self.writer[cells], self.written[cells], self.accumulator[cells] = agent, epoch, accumulator
        return self.words[region]

    def _follow_writes(
        self, cells: Region, clock: np.ndarray, exempt: np.ndarray = np.False_
    ) -> None:
        writers = self.writer[cells]
        for agent in writers[(self.written[cells] > clock[writers]) & ~exempt]:
            what = self.agents.describe(agent)
            raise KernelFault(f"race: in tensor memory, this is not ordered after {what}")


def _cells(region: Region) -> Region:
    return slice(region[0].start // _BAND, region[0].stop // _BAND), region[1]


@functools.cache
def fragment(shape: str, repeats: int) -> tuple[np.ndarray, np.ndarray]:
    """The lane and the column of each register (first axis) of each thread of a warp."""
    thread = np.arange(32)
    if shape == "32x32b":
        return tuple(np.broadcast_arrays(thread, np.arange(repeats)[:, None]))
    # Four threads share a lane, with `run` neighbouring columns each, and again 8 lanes down.
    run = {"16x128b": 1, "16x256b": 2}[shape]
    repeat, down, within = np.indices((repeats, 2, run)).reshape(3, -1, 1)
    return 8 * down + thread // 4, (4 * repeat + thread % 4) * run + within
