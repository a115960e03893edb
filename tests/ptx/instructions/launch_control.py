"""A Blackwell block may try to take over one that has not started. Here that always fails.

The answer has 128 bits, of which nothing is then looked at.
"""

import numpy as np

from tests.ptx.instructions.copies import CHUNK, deliver
from tests.ptx.instructions.decoding import Step, meaning
from tests.ptx.registers import WARP, WARPGROUP, address_reader, writer
from tests.ptx.state import Warpgroup
from tests.ptx.text import Instruction, require


@meaning(
    r"clusterlaunchcontrol\.try_cancel\.async\.shared::cta\.mbarrier::complete_tx::bytes"
    r"(?:\.multicast::cluster::all)?\.b128"
)
def _try_to_cancel(instruction: Instruction) -> Step:
    readers = [address_reader(instruction, x) for x in instruction.operands]

    def step(group: Warpgroup) -> None:
        require(group.cluster.launch.cluster == 1, "unknown cancellation of a cluster")
        for thread in group.active_threads():
            target, mbarrier = (read(group.registers)[thread] for read in readers)
            deliver(group, thread, np.array([target]), np.zeros(CHUNK, np.uint8), mbarrier)

    return step


@meaning(r"ld\.shared\.b128")
def _load_answer(instruction: Instruction) -> Step:
    read_address = address_reader(instruction, instruction.operands[1])

    def step(group: Warpgroup) -> None:
        threads, memory = group.active_threads(), group.block.memory
        words = memory.words(read_address(group.registers)[threads], CHUNK)
        memory.read(words, group.access(threads // WARP))

    return step


@meaning(r"clusterlaunchcontrol\.query_cancel\.is_canceled\.pred\.b128")
def _has_succeeded(instruction: Instruction) -> Step:
    write = writer(instruction, instruction.operands[0])
    return lambda group: write(group.registers, np.zeros(WARPGROUP, bool))


@meaning(r"clusterlaunchcontrol\.query_cancel\.get_first_ctaid\.v4\.b32\.b128")
def _which_block(instruction: Instruction) -> Step:
    return lambda group: require(False, "no block was taken over")
