"""How large a block of logits the XLA backend takes at once."""

import math
import os

import jax
import numpy as np

from tilemax.kernels.attention.plan import schedule
from tilemax.kernels.attention.plan.policy import forward_pass
from tilemax.kernels.attention.plan.problem import Problem
from tilemax.kernels.mosaic.sizes import cdiv, padded

# On a CPU, enough to pay for waking a thread, and few enough to stay in its cache.
_LOGITS_PER_CORE = 2**17


def blocks(problem: Problem) -> tuple[int, int]:
    """Queries and keys. Larger blocks multiply faster, and smaller ones skip more of a mask."""
    # A block of keys is copied, which is most of the work when decoding.
    queries = keys = 256 if problem.mask or forward_pass(problem) == "decode" else 1024
    if jax.default_backend() != "cpu":  # Each step has launches to pay for, and takes all heads.
        queries, keys = max(queries, 512), 512
    elif queries == 256 and _hardly_more_is_visited(problem, 256, 512):
        queries = keys = 512

    def fitted(size: int, length: int) -> int:
        """Without a mask to line up with, blocks divide a length evenly, so few rows repeat."""
        return min(length, size if problem.mask else padded(cdiv(length, cdiv(length, size)), 16))

    return fitted(queries, problem.lengths[0]), fitted(keys, problem.lengths[1])


def _hardly_more_is_visited(problem: Problem, small: int, large: int) -> bool:
    """With large square blocks than with small ones, as under a long causal mask."""
    mask, lengths, tile = problem.mask, problem.lengths, (small, small)
    if min(lengths) < 4 * large or not schedule.is_known(mask, lengths, tile):
        return False
    kinds, ratio = schedule.classify(mask, lengths, tile), large // small
    rows, columns = np.nonzero(kinds != schedule.EMPTY)
    visited = np.unique([rows // ratio, columns // ratio], axis=1).shape[1]
    return visited * ratio**2 <= 1.1 * len(rows)


def heads_at_once(problem: Problem) -> int | None:
    """How many of the batch's heads to take together, or None for all.

    Fewer need a copy of keys.
    """
    if jax.default_backend() != "cpu" or forward_pass(problem) == "decode" or problem.rules.paged:
        return None
    return cdiv(_LOGITS_PER_CORE * _cores(), math.prod(blocks(problem)))


def _cores() -> int:
    """Those that this process may use: XLA starts a thread for each, whatever the host has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
