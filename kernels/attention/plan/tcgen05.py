"""Which calls Blackwell's own kernels take, and with what policy. The rest follow the table."""

from tilemax.kernels.attention.plan.problem import Problem, Rules
from tilemax.kernels.dispatch import gpus
from tilemax.kernels.mosaic.sizes import ELEMENT_BYTES

_ENGINE = {"engine_name": "blackwell", "warpgroups": 2, "stages": 2}
# By the widest head. At 256 the sums of one tile fill half of tensor memory.
_FORWARD = {
    "64": {"rows": 128, "keys": 128, "stages": 4, "query_stages": 2},
    "128": {"rows": 128, "keys": 128},
    "256": {"rows": 64, "keys": 64},
}
# At 256, dK and dV would fill it all.
_BACKWARD = {"64": {"cotangent_stages": 2}, "128": {"cotangent_stages": 1}}


def runs_on(gpu: gpus.Gpu) -> bool:
    return gpu.products == "tcgen05" and gpu.can_run(gpus.KNOWN["sm_100"]) and not gpu.portable


def entry(key: str, problem: Problem, gpu: gpus.Gpu, in_terms: bool) -> dict[str, object] | None:
    """The fields of the policy for a problem with this key, if the kernels take it."""
    which, width, load = key.split()
    if not (runs_on(gpu) and (in_terms or _is_supported(problem))):
        return None
    if which == "forward" and width in _FORWARD:
        polynomial = 0 if width == "256" or in_terms else _polynomial(problem.rules, gpu)
        # Philox needs the registers, and so do weights that stay in float32.
        short = {"keys": 64} if problem.rules.dropout or in_terms else {}
        short |= {"stages": 4} if in_terms and width == "128" else {}
        return {**_ENGINE, **_FORWARD[width], **short, "polynomial": polynomial}
    if which == "backward" and width in _BACKWARD:
        is_heavy = load == "heavy" or problem.rules.corrected or (in_terms and load == "capped")
        at_once = 16 if is_heavy else 32
        return {**_ENGINE, **_BACKWARD[width], "queries": 128, "queries_at_once": at_once}
    return None


def _polynomial(rules: Rules, gpu: gpus.Gpu) -> int:
    """It relieves the exponential unit, which a B300 has twice of, and costs instructions."""
    if gpu.capability == 103 or rules.dropout or not rules.bounded_logits:
        return 0
    if rules.score is None:
        return 8
    return 16 if "tanh" in rules.score.text else 0  # That is on the same unit.


def _is_supported(problem: Problem) -> bool:
    """Contiguous keys and values, all in 16 bits."""
    rules, arrays = problem.rules, (problem.q, problem.k, problem.v)
    serves = rules.paged or rules.ragged or rules.value_size is not None or any(rules.scaled)
    return not serves and all(x.dtype.itemsize == ELEMENT_BYTES for x in arrays)
