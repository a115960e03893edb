"""Barriers. Copies and products are done as soon as they start, so fences and waits for those do nothing."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from tilemax.kernels.runtime.interpreter.machine import Barrier, Warpgroup, require


def _pallas_arrive(
    warpgroup: Warpgroup, barriers: Sequence[Barrier], *leaves: Any, transforms_treedef: Any, **params: Any
) -> None:
    (indexer,) = jax.tree.unflatten(transforms_treedef, map(int, leaves))
    (index,) = indexer.indices
    warpgroup.arrive(barriers[index])


def _wait_for_phase(warpgroup: Warpgroup, barriers: Sequence[Barrier], index: Any, phase: Any) -> Iterator[None]:
    require(warpgroup.waits[barriers[index]] == phase, "a wait names the wrong phase")
    return warpgroup.wait(barriers[index], int(phase))


def _block_barrier(warpgroup: Warpgroup) -> Iterator[None]:
    barrier = warpgroup.cluster.named_barrier(warpgroup.block, None, warpgroup.cluster.warpgroups)
    return warpgroup.wait(barrier, warpgroup.arrive(barrier))


def _meet(warpgroup: Warpgroup, name: Any, *, warpgroups: int, wait: bool) -> Iterator[None] | None:
    require(0 <= name < 8, "there is no such barrier")
    barrier = warpgroup.cluster.named_barrier(warpgroup.block, int(name), warpgroups)
    phase = warpgroup.arrive(barrier)
    return warpgroup.wait(barrier, phase) if wait else None


def _cluster_arrive(warpgroup: Warpgroup) -> None:
    warpgroup.arrive(warpgroup.cluster.barrier)


def _cluster_wait(warpgroup: Warpgroup) -> Iterator[None]:
    return warpgroup.wait(warpgroup.cluster.barrier, warpgroup.waits[warpgroup.cluster.barrier])


def _nothing(warpgroup: Warpgroup, *operands: Any, **params: Any) -> None:
    return None


RULES: dict[str, Callable[..., Any]] = {
    "tilemax_wait_for_phase": _wait_for_phase,
    "tilemax_meet": _meet,
    "tilemax_cluster_arrive": _cluster_arrive,
    "tilemax_cluster_wait": _cluster_wait,
    "tilemax_block_barrier": _block_barrier,
    "barrier_arrive": _pallas_arrive,
    **dict.fromkeys(("tilemax_settle", "wait_smem_to_gmem", "commit_smem", "set_max_registers"), _nothing),
}
