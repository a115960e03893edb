"""Tile sizes and pipeline depths. `policies.json` holds the choices, and a tuning run changes that file alone."""

import contextlib
import dataclasses
import functools
import itertools
import json
import math
import os
import pathlib
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from tilemax.kernels.attention import schedule
from tilemax.kernels.attention.problem import Problem
from tilemax.kernels.runtime import backends, engines
from tilemax.kernels.runtime.gpus import Gpu

TABLE = pathlib.Path(__file__).with_name("policies.json")
Pass = Literal["forward", "decode", "backward"]
MAX_WIDTH = 256
# Dropout, a bias or a score; a cap alone; a mask that pads; any other mask; nothing.
LOADS = ("heavy", "capped", "padded", "masked", "plain")
# Up to this many queries, a group's heads share a tile and the keys are split over the chip.
DECODE_QUERIES = 64
# For barriers, and for aligning the buffers.
_OVERHEAD_BYTES = 1024
# On a CPU, enough to pay for waking a thread, and few enough to stay in its cache.
_LOGITS_PER_CORE = 2**17


def padded(width: int, multiple: int = 64) -> int:
    return -(-width // multiple) * multiple


@dataclasses.dataclass(frozen=True)
class _Policy:
    warpgroups: int  # That compute.
    stages: int
    wgmma: bool

    @property
    def engine(self) -> engines.Engine:
        return (engines.Hopper if self.wgmma else engines.Portable)(self.warpgroups)

    @property
    def registers(self) -> int:
        return engines.REGISTERS.get(self.warpgroups, (255,))[0] if self.wgmma else 255

    @property
    def is_valid(self) -> bool:
        return True


@dataclasses.dataclass(frozen=True)
class ForwardPolicy(_Policy):
    keys: int
    rows: int = 64  # Of each warpgroup.
    query_stages: int = 1
    take_turns: bool = False
    parts: int = 1  # On mma, a tile's keys may be taken in halves, to spare registers.

    @property
    def queries(self) -> int:
        return self.warpgroups * self.rows

    def staged_columns(self, width: int, dtype: Any) -> int:
        """How many columns of the output leave at once."""
        return 128 if padded(width) % 128 == 0 and jnp.dtype(dtype).itemsize == 2 else 64

    def shared_bytes(self, width: int, value_width: int) -> int:
        rings = (self.query_stages * self.queries + self.stages * self.keys) * padded(width)
        rings += self.stages * self.keys * padded(value_width)
        return 2 * rings + self.wgmma * self.queries * 256 + _OVERHEAD_BYTES

    def tile_registers(self, width: int, value_width: int) -> int:
        weights = self.keys // 2 if self.wgmma else 0  # Those of the step before, in 16 bits.
        return self.rows * (padded(value_width) + self.keys // self.parts + weights) // 128


@dataclasses.dataclass(frozen=True)
class BackwardPolicy(_Policy):
    queries: int = 64
    # How many queries' logits are in registers together: 64, or fewer to leave room for callbacks.
    queries_at_once: int = 64
    cotangent_stages: int = 2
    # The warpgroups share 64 keys, and each sums half the columns of dK and dV, as the whole would spill.
    # Each computes the logits of half the queries, and they exchange the weights and their cotangents.
    split_columns: bool = False

    @property
    def keys(self) -> int:
        return 64 if self.split_columns else 64 * self.warpgroups

    def width(self, width: int) -> int:
        return padded(width, 64 * self.warpgroups if self.split_columns else 64)

    @property
    def exchanges_in_values(self) -> bool:
        """Whether the exchange, then as large as 64 columns of V, takes their place, while they move to registers."""
        return self.queries == 32

    @property
    def exchange_shape(self) -> tuple[int, int, int]:
        """Of the buffer through which the cotangents of the logits, and with split columns the weights, pass."""
        return (1, 2 * self.queries, self.keys) if self.split_columns else (2, self.keys, self.queries)

    @property
    def is_valid(self) -> bool:
        if not self.split_columns:
            return self.queries >= 64
        return self.warpgroups == 2 and 2 * self.queries_at_once <= self.queries <= 64

    def shares_d_products(self, width: int) -> bool:
        """Whether the warpgroups split dQ's pieces between them, or else each adds what its own keys give."""
        pieces = self.queries // 64 * padded(width) // 64
        return self.warpgroups > 1 and not self.split_columns and pieces % self.warpgroups == 0

    def shared_bytes(self, width: int, value_width: int) -> int:
        rings = (self.keys + self.stages * self.queries) * self.width(width)
        rings += (self.keys + self.cotangent_stages * self.queries) * self.width(value_width)
        exchange = 0 if self.exchanges_in_values else math.prod(self.exchange_shape)
        staging = self.wgmma * self.warpgroups * 64 * 64
        return 2 * (rings + exchange) + 4 * (staging + self.stages * 3 * self.queries) + _OVERHEAD_BYTES

    def tile_registers(self, width: int, value_width: int) -> int:
        sums = (self.width(width) + self.width(value_width)) // (self.warpgroups if self.split_columns else 1)
        return sums // 2 + 32 + self.queries_at_once // 2


Policy = ForwardPolicy | BackwardPolicy
Forced = tuple[tuple[Pass, Policy], ...]
_forced = jax.make_user_context(())


def force(which: Pass, policy: Policy) -> contextlib.AbstractContextManager[None]:
    """Has the calls made in a `with` block use this policy for one pass. It is for tuning and for tests."""
    return _forced((*_forced.value, (which, policy)))


def forced() -> Forced:
    return _forced.value


def forward_pass(problem: Problem) -> Pass:
    return "decode" if problem.lengths[0] <= DECODE_QUERIES else "forward"


def key(which: Pass, problem: Problem) -> str:
    """A problem's entry in a GPU's table: the pass, the widest head that it serves, and its most demanding feature."""
    width, rules = max(problem.q.shape[-1], problem.v.shape[-1]), problem.rules
    features = rules.dropout or not rules.tame, rules.score, any(rules.pads), rules.mask, True
    load = next(name for name, present in zip(LOADS, features, strict=True) if present)
    return f"{which} {next(n for n in (64, 128, MAX_WIDTH) if width <= n)} {load}"


@functools.cache
def table() -> dict[str, dict[str, dict[str, Any]]]:
    return json.loads(TABLE.read_text())


def from_entry(which: Pass, fields: dict[str, Any]) -> Policy:
    return (BackwardPolicy if which == "backward" else ForwardPolicy)(**fields)


def choose(which: Pass, problem: Problem, gpu: Gpu, forced: Forced = ()) -> Any:
    policy = dict(forced).get(which) or from_entry(which, table()[gpu.name][key(which, problem)])
    if not policy.is_valid:
        raise ValueError(f"the {which} kernel cannot divide its tiles as {policy} asks; use one of `candidates`")
    return policy


def fits(policy: Policy, width: int, value_width: int, gpu: Gpu) -> bool:
    """Addresses, counters and statistics take about 32 registers. Only the compiler can say that nothing spills."""
    in_registers = policy.tile_registers(width, value_width) + 32 <= policy.registers
    return in_registers and policy.shared_bytes(width, value_width) <= gpu.shared_bytes


def candidates(which: Pass, width: int, gpu: Gpu, load: str) -> list[Policy]:
    """The policies that a tuning run tries for an entry."""
    wgmma = gpu.capability == 90
    # The overlap of steps on wgmma needs two stages. Padding is cleared 64 keys at a time.
    choices: dict[str, Any] = {"wgmma": (wgmma,), "stages": (2, 3, 4) if wgmma else (1, 2, 3, 4), "keys": (64, 128)}
    if which == "backward":
        choices = {"wgmma": (wgmma,), "warpgroups": (1, 2), "stages": (1, 2), "cotangent_stages": (1, 2)}
        choices |= {"queries": (32,) * (not wgmma) + (64, 128), "queries_at_once": (16,) * (not wgmma) + (32, 64)}
        choices |= {"split_columns": (False,) * (width <= 128) + (True,) * (width >= 128)}
    elif which == "decode":
        choices |= {"warpgroups": (1,), "query_stages": (1, 2) if wgmma else (1,)}
    elif wgmma:
        choices |= {"warpgroups": (2, 3), "keys": (64, 128, 192), "query_stages": (1, 2), "take_turns": (False, True)}
    else:
        choices |= {"warpgroups": (1, 2), "rows": (64, 128), "keys": (32,) * (load in ("masked", "plain")) + (64, 128)}
    if which != "backward" and not wgmma and width > 128:
        choices |= {"keys": (64,), "parts": (1, 2)}
    every = (from_entry(which, dict(zip(choices, row, strict=True))) for row in itertools.product(*choices.values()))
    return [policy for policy in every if policy.is_valid and fits(policy, width, width, gpu)]


def obstacle(problem: Problem, gpu: Gpu) -> str | None:
    """Why no kernel can take a problem, and the remedy."""
    if cause := backends.symbolic_obstacle(*problem.q.shape) or backends.symbolic_obstacle(*problem.k.shape):
        return cause
    if problem.q.dtype.itemsize != 2:
        return (
            f"the kernels take bfloat16 and float16, not {problem.q.dtype}; cast q, k and v (in a Flax module, set "
            'dtype=jnp.bfloat16), or have tilemax.attention round float32 with precision="bfloat16"'
        )
    if (width := max(problem.q.shape[-1], problem.v.shape[-1])) > MAX_WIDTH:
        return f"the kernels take head sizes up to {MAX_WIDTH}, not {width}; use smaller heads"
    if gpu.name not in table():
        return f"there are kernels for {', '.join(table())}, but not for {gpu.name}; use one of those GPUs"
    return next((program.obstacle for program in problem.rules.programs if program and program.obstacle), None)


def blocks(problem: Problem) -> tuple[int, int]:
    """The XLA backend's block of logits. Larger ones multiply faster, and smaller ones skip more of a mask."""
    # A block of keys is copied, which is most of the work when decoding.
    queries, keys = (256, 256) if problem.mask or forward_pass(problem) == "decode" else (1024, 1024)
    if jax.default_backend() != "cpu":  # Each step has launches to pay for, and takes all heads.
        queries, keys = max(queries, 512), 512
    elif queries == 256 and _hardly_more_is_visited(problem, 256, 512):
        queries = keys = 512

    def fitted(size: int, length: int) -> int:
        """The last block repeats what it overlaps, so without a mask to line up with, blocks divide a length evenly."""
        return min(length, size if problem.mask else padded(pl.cdiv(length, pl.cdiv(length, size)), 16))

    return fitted(queries, problem.lengths[0]), fitted(keys, problem.lengths[1])


def _hardly_more_is_visited(problem: Problem, small: int, large: int) -> bool:
    """With large square blocks than with small ones, as under a long causal mask."""
    tile = small, small
    if min(problem.lengths) < 4 * large or not schedule.is_known(problem.mask, problem.lengths, tile):
        return False
    rows, columns = np.nonzero(schedule.classify(problem.mask, problem.lengths, tile) != schedule.EMPTY)
    ratio = large // small
    return np.unique([rows // ratio, columns // ratio], axis=1).shape[1] * ratio**2 <= 1.1 * len(rows)


def heads_at_once(problem: Problem) -> int | None:
    """How many of the batch's heads the XLA backend takes together, or None for all. Fewer need a copy of keys."""
    if jax.default_backend() != "cpu" or forward_pass(problem) == "decode" or problem.rules.paged:
        return None
    return pl.cdiv(_LOGITS_PER_CORE * (os.cpu_count() or 1), math.prod(blocks(problem)))
