"""Which policies are worth trying on a GPU."""

import itertools

from tilemax.kernels.attention.plan.policy import Pass, Policy, entries, from_entry
from tilemax.kernels.attention.plan.tiles import Footprint
from tilemax.kernels.dispatch.gpus import Gpu

Choices = dict[str, tuple[int, ...]]  # For each of a policy's fields.


def fits(policy: Policy, width: int, value_width: int, gpu: Gpu) -> bool:
    """Addresses, counters and statistics take about 32 registers.

    Only the compiler can say that nothing spills.
    """
    in_registers = policy.tile_registers(width, value_width) + 32 <= policy.engine.registers
    return in_registers and policy.shared_bytes(Footprint(width, value_width)) <= gpu.shared_bytes


def candidates(which: Pass, width: int, gpu: Gpu, load: str) -> list[Policy]:
    """The policies that a tuning run tries for an entry, on the engine that it has."""
    current = from_entry(which, entries(gpu)[f"{which} {width} {load}"])
    overlaps = current.engine.asynchronous
    if which == "backward":
        choices = _backward_choices(width, overlaps)
    else:
        choices = _forward_choices(which, width, load, overlaps)
    rows = (dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values()))
    every = (from_entry(which, {"engine_name": current.engine_name, **row}) for row in rows)
    return [policy for policy in every if policy.is_valid and fits(policy, width, width, gpu)]


def _forward_choices(which: Pass, width: int, load: str, overlaps: bool) -> Choices:
    # Overlapping steps needs two stages. Padding is cleared 64 keys at a time.
    choices: Choices = {"stages": (2, 3, 4) if overlaps else (1, 2, 3, 4), "keys": (64, 128)}
    if which == "decode":
        choices |= {"warpgroups": (1,), "query_stages": (1, 2) if overlaps else (1,)}
    elif overlaps:
        choices |= {"warpgroups": (2, 3), "keys": (64, 128, 192), "query_stages": (1, 2)}
        choices |= {"ping_pong": (False, True)}
    else:
        keys = (32, 64, 128) if load in ("masked", "plain") else (64, 128)
        choices |= {"warpgroups": (1, 2), "rows": (64, 128), "keys": keys}
    if not overlaps and width > 128:
        choices |= {"keys": (64,), "parts": (1, 2)}
    return choices


def _backward_choices(width: int, overlaps: bool) -> Choices:
    return {
        **dict.fromkeys(("warpgroups", "stages", "cotangent_stages"), (1, 2)),
        "queries": (64, 128) if overlaps else (32, 64, 128),
        "queries_at_once": (32, 64) if overlaps else (16, 32, 64),
        "split_columns": (False,) * (width <= 128) + (True,) * (width >= 128),
    }
