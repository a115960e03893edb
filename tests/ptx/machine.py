"""Runs a grid: one cluster after another, and in each the warpgroups in turn, each until it blocks.

The threads of a warpgroup execute together, as one NumPy operation. Its warps keep clocks of their
own, so a hazard between them is still seen. The threads of one warp count as ordered.
"""

import collections
import dataclasses
import itertools
import random

import numpy as np

from tests.ptx import instructions
from tests.ptx.host import Launch
from tests.ptx.instructions.decoding import Condition, Step
from tests.ptx.memory import Global
from tests.ptx.registers import WARPGROUP, Reader, reader
from tests.ptx.state import Block, Cluster, Warpgroup
from tests.ptx.text import Instruction, Kernel, KernelFault, require

_JUMPS = {"bra", "bra.uni", "brx.idx", "ret", "exit"}


@dataclasses.dataclass(slots=True)
class _Decoded:
    step: Step | None  # None for a jump.
    guard: Reader | None
    together: int  # How many neighbouring threads must execute it at once.


class Program:
    """A kernel, whose instructions are decoded when they are first reached."""

    def __init__(self, kernel: Kernel, *, fusing: bool) -> None:
        self.kernel, self.fusing = kernel, fusing
        self.decoded: list[_Decoded | None] = [None] * len(kernel.code)
        self.sites: set[str] = set()  # Of the inline PTX that some thread has executed.

    def decode(self, at: int) -> _Decoded:
        if self.decoded[at] is None:
            instruction = self.kernel.code[at]
            step, together = (
                (None, 1)
                if instruction.opcode in _JUMPS
                else instructions.decode(instruction, self.fusing)
            )
            self.decoded[at] = _Decoded(
                step, instruction.guard and reader(instruction.guard, "pred"), together
            )
        return self.decoded[at]

    def run(self, launch: Launch, memory: Global, constants: dict[str, int]) -> None:
        """The order of clusters and of warpgroups is shuffled, and the same in every run."""
        require(
            launch.threads % WARPGROUP == 0 and launch.grid[0] % launch.cluster == 0,
            "a launch does not divide",
        )
        order = random.Random(0)
        firsts = list(
            itertools.product(
                range(0, launch.grid[0], launch.cluster), *map(range, launch.grid[1:])
            )
        )
        for first in order.sample(firsts, len(firsts)):
            cluster = Cluster(self.kernel, launch, memory, constants, first)
            running = [
                _Runner(self, group) for block in cluster.blocks for group in block.warpgroups
            ]
            while running:
                if not sum(runner.advance() for runner in order.sample(running, len(running))):
                    places = collections.Counter(
                        place for runner in running for place in runner.places()
                    )
                    raise KernelFault(f"deadlock in {self.kernel.name}: {dict(places)}")
                running = [runner for runner in running if runner.paths]
            for block in cluster.blocks:
                _free(block)


def _free(block: Block) -> None:
    block.memory.free(np.concatenate([group.clocks for group in block.warpgroups]).max(0))
    if "tensor_memory" in vars(block):
        require(not block.tensor_memory.allocations, "a block exits with tensor memory allocated")


@dataclasses.dataclass(eq=False, slots=True)
class _Path:
    """Threads of one warpgroup that are at the same place."""

    at: int
    threads: np.ndarray
    until: Condition | None = None


class _Runner:
    """Threads that have parted go on from the lowest address first, and join where they meet."""

    def __init__(self, program: Program, group: Warpgroup) -> None:
        self.program, self.group, self.paths = program, group, [_Path(0, np.ones(WARPGROUP, bool))]

    def places(self) -> list[str]:
        return [
            self.program.kernel.code[path.at - bool(path.until)].line[:80] for path in self.paths
        ]

    def advance(self) -> bool:
        """Runs until every thread waits or has exited, and says whether any moved."""
        moved = False
        while path := self._take_path():
            moved = True
            try:
                self._follow(path)
            except KernelFault as fault:
                kernel, group = self.program.kernel, self.group
                place = f"{kernel.name}, block {group.block.index}, warpgroup {group.number}"
                raise KernelFault(
                    f"{fault}\nin {place}: {kernel.code[path.at].line[:200]}"
                ) from None
        return moved

    def _take_path(self) -> _Path | None:
        free: dict[int, _Path] = {}
        for path in list(self.paths):
            if path.until is None or path.until():
                path.until = None
                if (other := free.setdefault(path.at, path)) is not path:
                    other.threads = other.threads | path.threads
                    self.paths.remove(path)
        for path in sorted(
            free.values(), key=lambda path: (self.program.decode(path.at).together, path.at)
        ):
            if _is_whole(path.threads, self.program.decode(path.at).together):
                self.paths.remove(path)
                return path
        return None

    def _follow(self, path: _Path) -> None:
        """Up to a jump or a wait, or to where other threads may have to be joined."""
        program, group, registers = self.program, self.group, self.group.registers
        threads = None if path.threads.all() else path.threads
        while True:
            instruction, decoded = (
                program.kernel.code[path.at],
                program.decoded[path.at] or program.decode(path.at),
            )
            active = threads
            if decoded.guard:
                active = decoded.guard(registers) & path.threads
                active = None if active.all() else active
            if decoded.step is None:
                return self._jump(path, instruction, path.threads if active is None else active)
            if active is threads or active is None or active.any():
                require(
                    active is None or _is_whole(active, decoded.together),
                    "threads that must act together do not",
                )
                registers.active = active
                path.until = decoded.step(group)
                if instruction.site:
                    program.sites.add(instruction.site)
            path.at += 1
            if path.until or (threads is not None and self._may_join(path.at)):
                return self.paths.append(path)

    def _may_join(self, at: int) -> bool:
        return at in self.program.kernel.labelled or self.program.decode(at).together > 1

    def _jump(self, path: _Path, instruction: Instruction, taken: np.ndarray) -> None:
        onward = [_Path(path.at + 1, path.threads & ~taken)]
        if instruction.opcode == "brx.idx":
            index, table = instruction.operands
            chosen = reader(index, "u32")(self.group.registers)
            labels = self.program.kernel.branch_tables[table]
            require(chosen[taken].max(initial=0) < len(labels), "a branch leaves its table")
            onward += [
                _Path(instruction.names[x], taken & (chosen == i)) for i, x in enumerate(labels)
            ]
        elif instruction.operands:
            onward.append(_Path(instruction.names[instruction.operands[0]], taken))
        self.paths += [path for path in onward if path.threads.any()]


def _is_whole(threads: np.ndarray, size: int) -> bool:
    return size == 1 or not (threads.reshape(-1, size).sum(1) % size).any()
