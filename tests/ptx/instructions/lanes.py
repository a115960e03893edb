"""What the threads of a warp exchange without memory."""

import numpy as np

from tests.ptx.instructions.decoding import Step, formula, meaning
from tests.ptx.registers import WARP, WARPGROUP, reader, writer
from tests.ptx.state import THREADS, Warpgroup
from tests.ptx.text import Instruction, require

_LANES = THREADS % WARP
_WHOLE_WARP = ("-1", "0xffffffff", "0xFFFFFFFF")


@meaning(r"elect\.sync", together=WARP)
def _elect(instruction: Instruction) -> Step:
    targets, members = instruction.operands
    require(members in _WHOLE_WARP, "unknown election among part of a warp")
    write_lane, write_elected = (writer(instruction, x) for x in targets.split("|"))

    def step(group: Warpgroup) -> None:
        write_lane(group.registers, np.zeros(WARPGROUP, np.uint32))
        write_elected(group.registers, _LANES == 0)

    return step


@meaning(r"shfl\.sync\.(idx|bfly)\.b32", together=WARP)
def _shuffle(instruction: Instruction, mode: str) -> Step:
    target, source, lane, clamp, members = instruction.operands
    require(
        clamp in ("31", "0x1f") and members in _WHOLE_WARP, "unknown shuffle within part of a warp"
    )
    name, _, valid = target.partition("|")
    read, read_lane = reader(source, "b32"), reader(lane, "b32")
    write, write_valid = writer(instruction, name), writer(instruction, valid or "_")

    def step(group: Warpgroup) -> None:
        lanes = read_lane(group.registers) % WARP
        write(
            group.registers,
            read(group.registers)[THREADS ^ lanes if mode == "bfly" else THREADS - _LANES + lanes],
        )
        write_valid(group.registers, _LANES >= 0)

    return step


@meaning(r"redux\.sync\.(add|max|min|and|or|xor)\.([bus]32)", together=WARP)
def _reduce(instruction: Instruction, name: str, kind: str) -> Step:
    function = getattr(
        np, {"add": "add", "max": "maximum", "min": "minimum"}.get(name, f"bitwise_{name}")
    )

    def reduce(values: np.ndarray, members: np.ndarray) -> np.ndarray:
        chosen = members[:, None] >> np.arange(WARP) & 1 == 1
        return np.array(
            [function.reduce(values.reshape(-1, WARP)[i // WARP, x]) for i, x in enumerate(chosen)]
        )

    return formula(instruction, reduce, [kind, "b32"], kind)


@meaning(r"movmatrix\.sync\.aligned\.m8n8\.trans\.b16", together=WARP)
def _transpose(instruction: Instruction) -> Step:
    return formula(
        instruction, lambda x: x.view("u2").reshape(-1, 8, 8).mT.ravel().view("u4"), ["b32"], "b32"
    )


@meaning(r"vote\.sync\.(any|all)\.pred", together=WARP)
def _vote(instruction: Instruction, name: str) -> Step:
    require(instruction.operands[2] in _WHOLE_WARP, "unknown vote among part of a warp")

    def vote(flags: np.ndarray, members: np.ndarray) -> np.ndarray:
        return getattr(np, name)(flags.reshape(-1, WARP), axis=1).repeat(WARP)

    return formula(instruction, vote, ["pred", "b32"], "pred")
