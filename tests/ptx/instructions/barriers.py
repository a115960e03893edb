"""Barriers, fences, and the groups in which asynchronous work is waited for."""

import collections
import dataclasses

import numpy as np

from tests.ptx.clocks import Stream
from tests.ptx.instructions.decoding import SHARED, Condition, Step, meaning
from tests.ptx.registers import WARP, WARPGROUP, address_reader, reader, writer
from tests.ptx.state import Mbarrier, Phase, Warpgroup
from tests.ptx.text import Instruction, require

_ORDER = r"(?:\.release|\.acquire)?(?:\.cta|\.cluster)?"
_STREAMS = {
    "wgmma": Stream.PRODUCTS,
    "cp.async.bulk": Stream.BULK_STORES,
    "cp.async": Stream.SMALL_COPIES,
}


def _arrive(
    group: Warpgroup,
    warp: int,
    barriers: dict[int, Phase],
    name: int,
    threads: int,
    after: np.ndarray,
) -> Phase:
    phase = barriers.get(name) or barriers.setdefault(name, Phase(group.agents.clock()))
    require(
        group.warps[warp] not in phase.warps, "race: a warp arrives twice in one phase of a barrier"
    )
    phase.warps.add(group.warps[warp])
    np.maximum(phase.clock, after, out=phase.clock)
    if WARP * len(phase.warps) == threads:
        barriers.pop(name).complete = True
    return phase


def _until_complete(group: Warpgroup, phases: dict[int, Phase]) -> Condition:
    def is_over() -> bool:
        if not all(phase.complete for phase in phases.values()):
            return False
        for warp, phase in phases.items():
            group.learn(warp, phase.clock)
        return True

    return is_over


@meaning(r"(?:bar|barrier)(?:\.cta)?\.(sync|arrive)(?:\.aligned)?", together=WARP)
def _named_barrier(instruction: Instruction, action: str) -> Step:
    readers = [reader(x, "u32") for x in instruction.operands]

    def step(group: Warpgroup) -> Condition | None:
        phases = {}
        for warp in group.active_warps():
            name, threads, *_ = (
                *(read(group.registers)[WARP * warp] for read in readers),
                group.cluster.launch.threads,
            )
            require(name < 16, "a block has only 16 barriers")
            phases[warp] = _arrive(
                group, warp, group.block.barriers, name, threads, group.publish(warp)
            )
        return _until_complete(group, phases) if action == "sync" else None

    return step


@meaning(r"barrier\.red\.and\.aligned\.pred", together=WARPGROUP)
def _vote_at_a_barrier(instruction: Instruction) -> Step:
    target, name, threads, flag = instruction.operands
    require(int(threads) == WARPGROUP, "unknown vote among other threads than a warpgroup's")
    meet = _named_barrier(dataclasses.replace(instruction, operands=[name, threads]), "sync")
    write, read = writer(instruction, target), reader(flag, "pred")

    def step(group: Warpgroup) -> Condition | None:
        write(group.registers, np.full(WARPGROUP, read(group.registers).all()))
        return meet(group)

    return step


@meaning(r"bar\.warp\.sync", together=WARP)
def _warp_barrier(instruction: Instruction) -> Step:
    return lambda group: None


@meaning(r"barrier\.cluster\.arrive(?:\.release|(\.relaxed))?(?:\.aligned)?", together=WARP)
def _cluster_arrive(instruction: Instruction, relaxed: str | None) -> Step:
    def step(group: Warpgroup) -> None:
        cluster = group.cluster
        for warp in group.active_warps():
            after = group.fenced_for_cluster[warp] if relaxed else group.publish(warp)
            group.cluster_phases[warp] = _arrive(
                group, warp, cluster.barriers, 0, WARP * cluster.agents.warps, after
            )

    return step


@meaning(r"barrier\.cluster\.wait(?:\.acquire)?(?:\.aligned)?", together=WARP)
def _cluster_wait(instruction: Instruction) -> Step:
    def step(group: Warpgroup) -> Condition:
        require(
            set(group.active_warps()) <= set(group.cluster_phases),
            "deadlock: a warp waits but has not arrived",
        )
        return _until_complete(
            group, {warp: group.cluster_phases.pop(warp) for warp in group.active_warps()}
        )

    return step


@meaning(r"fence\.(?:mbarrier_init\.release|release\.sync_restrict::shared::cta|acq_rel)\.cluster")
def _cluster_fence(instruction: Instruction) -> Step:
    def step(group: Warpgroup) -> None:
        for warp in group.active_warps():
            group.fenced_for_cluster[warp] = group.publish(warp)

    return step


@meaning(r"fence\.proxy\.async(?:\.shared::cta)?")
def _proxy_fence(instruction: Instruction) -> Step:
    def step(group: Warpgroup) -> None:
        for warp in group.active_warps():
            group.clocks[warp, group.agents.of(Stream.FENCED, group.warps[warp])] = group.epochs[
                Stream.THREADS, warp
            ]
            group.tick(warp)

    return step


@meaning(r"fence\.proxy\.async::generic\.(?:acquire|release)\.sync_restrict::shared::\w+\.cluster")
def _one_way_proxy_fence(instruction: Instruction) -> Step:
    """It counts for nothing, which can only make the executor stricter than a GPU."""
    return lambda group: None


def mbarrier_at(group: Warpgroup, warp: int, address: int) -> Mbarrier:
    block, offset = group.block.owner(address)
    require(offset in block.mbarriers, "race: an mbarrier is used before it is initialized")
    word = offset // 4
    ordered = group.clocks[warp, block.memory.writer[word]] >= block.memory.written[word]
    require(ordered, "race: an mbarrier may be used before it is initialized")
    return block.mbarriers[offset]


def by_warp(group: Warpgroup, *operands: np.ndarray) -> collections.Counter[tuple[int, ...]]:
    """How many of the active threads have each combination of a warp and these operands."""
    threads = group.active_threads()
    return collections.Counter(
        zip((threads // WARP).tolist(), *(x[threads].tolist() for x in operands), strict=True)
    )


@meaning(r"mbarrier\.init\.shared(?:::cta)?\.b64")
def _initialize(instruction: Instruction) -> Step:
    read_address, read_count = (
        address_reader(instruction, instruction.operands[0]),
        reader(instruction.operands[1], "u32"),
    )

    def step(group: Warpgroup) -> None:
        memory = group.block.memory
        for warp, address, count in by_warp(
            group, read_address(group.registers), read_count(group.registers)
        ):
            memory.write(memory.words(np.array([address]), 8), group.access(np.array([warp])))
            group.block.mbarriers[address] = Mbarrier(count, group.agents)

    return step


@meaning(rf"mbarrier(\.arrive)?(?:\.noComplete)?(\.expect_tx)?{_ORDER}\.{SHARED}\.b64")
def _arrive_on_mbarrier(instruction: Instruction, arrives: str | None, expects: str | None) -> Step:
    address, number, *_ = *instruction.operands[bool(arrives) :], "1"
    read_address, read_number = address_reader(instruction, address), reader(number, "u32")

    def step(group: Warpgroup) -> None:
        calls = by_warp(group, read_address(group.registers), read_number(group.registers))
        for (warp, address, number), threads in calls.items():
            mbarrier_at(group, warp, address).update(
                arrivals=threads * (bool(arrives) if expects else number),
                pending_bytes=threads * number * bool(expects),
                after=group.publish(warp) if arrives else 0,
            )

    return step


@meaning(rf"mbarrier\.(?:try|test)_wait\.parity{_ORDER}\.shared(?:::cta)?\.b64")
def _wait_on_mbarrier(instruction: Instruction) -> Step:
    """It blocks until it would give True, as kernels only ever spin on it."""
    target, address, parity, *_ = instruction.operands
    write, read_address, read = (
        writer(instruction, target),
        address_reader(instruction, address),
        reader(parity, "u32"),
    )

    def step(group: Warpgroup) -> Condition:
        calls = by_warp(group, read_address(group.registers), read(group.registers))
        waits = [
            (warp, mbarrier_at(group, warp, address), parity) for warp, address, parity in calls
        ]
        require(all(parity < 2 for _, _, parity in waits), "a parity must be 0 or 1")
        write(group.registers, np.ones(WARPGROUP, bool))

        def is_over() -> bool:
            if any(barrier.completed % 2 == parity for _, barrier, parity in waits):
                return False
            for warp, barrier, _ in waits:
                group.learn(warp, barrier.last.clock)
                barrier.waiters[group.warps[warp]] = group.epochs[Stream.THREADS, warp]
            return True

        for warp, _, _ in waits:
            group.tick(warp)
        return is_over

    return step


def commit(group: Warpgroup, stream: Stream, warp: int) -> int:
    """Ends the epoch of what a warp has issued to a stream, and returns it."""
    group.epochs[stream, warp] += 1
    return group.epochs[stream, warp] - 1


@meaning(r"(wgmma|cp\.async\.bulk|cp\.async)\.commit_group(?:\.sync\.aligned)?")
def _commit_group(instruction: Instruction, name: str) -> Step:
    def step(group: Warpgroup) -> None:
        for warp in group.active_warps():
            group.groups[_STREAMS[name], warp].append(commit(group, _STREAMS[name], warp))

    return step


@meaning(r"(wgmma|cp\.async\.bulk|cp\.async)\.wait_group(?:\.sync\.aligned|\.read)?")
def _wait_for_groups(instruction: Instruction, name: str) -> Step:
    stream, later = _STREAMS[name], int(instruction.operands[0], 0)

    def step(group: Warpgroup) -> None:
        # Products between two waits may share a fence, as JAX's do.
        group.products_may_start &= name != "wgmma"
        for warp in group.active_warps():
            while len(group.groups[stream, warp]) > later:
                group.clocks[warp, group.agents.of(stream, group.warps[warp])] = group.groups[
                    stream, warp
                ].pop(0)

    return step
