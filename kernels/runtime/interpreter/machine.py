"""The state of one cluster of blocks: its buffers and barriers."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax._src.pallas.mosaic_gpu import core as gpu_core


class KernelFault(RuntimeError):
    """The kernel did what would hang, crash or corrupt a GPU."""


def require(condition: Any, message: str) -> None:
    if not np.all(condition):
        raise KernelFault(message)


@dataclasses.dataclass(eq=False)
class Buffer:
    array: np.ndarray = dataclasses.field(repr=False)
    # For shared memory, the same buffer in each block of the cluster.
    peers: Sequence["Buffer"] = dataclasses.field(default=(), repr=False)

    @classmethod
    def uninitialized(cls, aval: Any) -> "Buffer":
        dtype = np.dtype(aval.dtype)
        garbage = True if dtype.kind == "b" else np.iinfo(dtype).max if dtype.kind in "iu" else np.nan
        return cls(np.full(aval.shape, garbage, dtype))


@dataclasses.dataclass(eq=False)
class Barrier:
    arrivals_per_phase: int
    arrivals: int = 0

    @property
    def phase(self) -> int:
        return self.arrivals // self.arrivals_per_phase


class Cluster:
    def __init__(self, blocks: int, warpgroups: int) -> None:
        self.blocks, self.warpgroups = blocks, warpgroups
        self.barrier = Barrier(blocks * warpgroups)
        self.arrivals = 0  # At any barrier. Nothing else lets a waiting warpgroup go on.
        self._scratch: dict[Any, Sequence[Any]] = {}
        self._named_barriers: dict[tuple[int, int | None], Barrier] = {}

    def named_barrier(self, block: int, name: int | None, warpgroups: int) -> Barrier:
        """None names that of the whole block."""
        return self._named_barriers.setdefault((block, name), Barrier(warpgroups))

    def scratch(self, variable: Any, block: int) -> Any:
        """A block's instance of a scratch variable: a buffer, or an array of barriers."""
        if variable not in self._scratch:
            self._scratch[variable] = self._allocate(variable.aval)
        return self._scratch[variable][block]

    def _allocate(self, aval: Any) -> Sequence[Any]:
        if isinstance(aval.dtype, gpu_core.BarrierType):
            return [[Barrier(aval.dtype.num_arrivals) for _ in range(aval.size)] for _ in range(self.blocks)]
        buffers = [Buffer.uninitialized(aval) for _ in range(self.blocks)]
        for buffer in buffers:
            buffer.peers = buffers
        return buffers


class Warpgroup:
    """One Pallas thread's view of its cluster."""

    def __init__(self, cluster: Cluster, block: int, index: int, axes: dict[str, int]) -> None:
        self.cluster, self.block, self.index, self.axes = cluster, block, index, axes
        self.source: Any = None  # Where in the kernel it is, for messages.
        self.waits: collections.Counter[Barrier] = collections.Counter()

    def __str__(self) -> str:
        return f"warpgroup {self.index} of block {self.block}"

    def arrive(self, barrier: Barrier) -> int:
        """Returns the phase that the arrival counts towards."""
        phase = barrier.phase
        barrier.arrivals += 1
        self.cluster.arrivals += 1
        return phase

    def wait(self, barrier: Barrier, phase: int) -> Iterator[None]:
        """Yields for as long as that phase is incomplete."""
        while barrier.phase <= phase:
            yield
        self.waits[barrier] += 1
