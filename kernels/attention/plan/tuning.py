"""The policies that a sweep tries for one entry of the package's own table."""

from tilemax.kernels.attention.plan import variations
from tilemax.kernels.attention.plan.keys import Entry, Pass
from tilemax.kernels.attention.plan.policy import Policy, entries, from_entry
from tilemax.kernels.attention.plan.tiles import Footprint
from tilemax.kernels.dispatch.gpus import Gpu


def fits(policy: Policy, width: int, value_width: int, gpu: Gpu) -> bool:
    """Whether 16-bit heads of these sizes fit in shared memory and, by estimate, in registers."""
    footprint = Footprint(width, value_width)
    in_memory = policy.shared_bytes(footprint) <= gpu.shared_bytes
    return in_memory and variations.fits_registers(policy, footprint)


def candidates(which: Pass, width: int, gpu: Gpu, load: str) -> list[Policy]:
    """Returns the variations of an entry that fit heads of the entry's full width."""
    entry = Entry(which, width, load)
    every = variations.of_table(from_entry(which, entries(gpu)[str(entry)]), entry)
    return [x for x in dict.fromkeys(every) if x.is_valid and fits(x, width, width, gpu)]
