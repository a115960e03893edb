"""Tile sizes and pipeline depths.

`policies.json` holds the choices, and a tuning run changes that file alone.
"""

import contextlib
import dataclasses
import functools
import json
import math
import pathlib
from typing import TYPE_CHECKING, Any, Literal, overload

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from tilemax.kernels.attention.plan import tcgen05
from tilemax.kernels.attention.plan.problem import Problem
from tilemax.kernels.dispatch import backends
from tilemax.kernels.dispatch.gpus import Gpu
from tilemax.kernels.mosaic.sizes import ELEMENT_BYTES, PANEL_BYTES, padded

if TYPE_CHECKING:
    from tilemax.kernels.mosaic.engines.protocol import Engine

TABLE = pathlib.Path(__file__).with_name("policies.json")
ForwardPass = Literal["forward", "decode"]
Pass = Literal[ForwardPass, "backward"]
MAX_WIDTH = 256
# Dropout, a bias or a score; a cap alone; a mask that pads; any other mask; nothing.
LOADS = ("heavy", "capped", "padded", "masked", "plain")
# Up to this many queries, a group's heads share a tile and the keys are split over the chip.
DECODE_QUERIES = 64
# For barriers, and for aligning the buffers.
_OVERHEAD_BYTES = 1024


@dataclasses.dataclass(frozen=True)
class _Policy:
    warpgroups: int  # That compute.
    stages: int
    engine_name: str  # In `mosaic.engines.ENGINES`.

    @property
    def engine(self) -> "Engine":
        from tilemax.kernels.mosaic.engines import ENGINES  # It imports Pallas.

        return ENGINES[self.engine_name](self.warpgroups)

    @property
    def uses_tensor_memory(self) -> bool:
        return self.engine_name == "blackwell"

    @property
    def is_valid(self) -> bool:
        return True


@dataclasses.dataclass(frozen=True)
class ForwardPolicy(_Policy):
    keys: int
    rows: int = 64  # Of each warpgroup.
    query_stages: int = 1
    ping_pong: bool = False
    parts: int = 1  # Taking a tile's keys in halves spares registers, if steps do not overlap.
    polynomial: int = 0  # On tensor memory: of every 32 exponentials, those that FMAs compute.

    @property
    def queries(self) -> int:
        return self.warpgroups * self.rows

    def staged_columns(self, width: int, dtype: DTypeLike) -> int:
        """How many columns of the output leave at once."""
        return (
            128 if padded(width) % 128 == 0 and jnp.dtype(dtype).itemsize == ELEMENT_BYTES else 64
        )

    def shared_bytes(self, width: int, value_width: int) -> int:
        rings = (self.query_stages * self.queries + self.stages * self.keys) * padded(width)
        rings += self.stages * self.keys * padded(value_width)
        staging = self.engine.staging_bytes(self.rows * 2 * PANEL_BYTES)
        return ELEMENT_BYTES * rings + staging + _OVERHEAD_BYTES

    def tile_registers(self, width: int, value_width: int) -> int:
        # Overlapping steps keeps the weights of the one before.
        weights = self.keys * ELEMENT_BYTES // 4 if self.engine.asynchronous else 0
        return self.rows * (padded(value_width) + self.keys // self.parts + weights) // 128


@dataclasses.dataclass(frozen=True)
class BackwardPolicy(_Policy):
    queries: int = 64
    # How many queries' logits are in registers together: 64, or fewer to leave room for callbacks.
    queries_at_once: int = 64
    cotangent_stages: int = 2
    # The warpgroups share 64 keys, and each sums half the columns of dK and dV, as the whole would
    # spill. Each computes the logits of half the queries, and they exchange the weights and their
    # cotangents.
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
        return (
            (1, 2 * self.queries, self.keys) if self.split_columns else (2, self.keys, self.queries)
        )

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
        staging, statistics = (
            self.engine.staging_bytes(4 * 64 * 64),
            4 * self.stages * 3 * self.queries,
        )
        return ELEMENT_BYTES * (rings + exchange) + staging + statistics + _OVERHEAD_BYTES

    def tile_registers(self, width: int, value_width: int) -> int:
        owners = self.warpgroups if self.split_columns else 1
        sums = (self.width(width) + self.width(value_width)) // owners
        return sums // 2 + 32 + self.queries_at_once // 2


Policy = ForwardPolicy | BackwardPolicy
Forced = tuple[tuple[Pass, Policy], ...]
_forced = jax.make_user_context(())


def force(which: Pass, policy: Policy) -> contextlib.AbstractContextManager[None]:
    """Has the calls made in a `with` block use this policy for one pass.

    It is for tuning and for tests.
    """
    return _forced((*_forced.value, (which, policy)))


def forced() -> Forced:
    return _forced.value


def forward_pass(problem: Problem) -> ForwardPass:
    return "decode" if problem.lengths[0] <= DECODE_QUERIES else "forward"


def key(which: Pass, problem: Problem) -> str:
    """A problem's entry in a GPU's table: the pass, the widest head that it serves, and its most demanding feature."""
    width, rules = max(problem.q.shape[-1], problem.v.shape[-1]), problem.rules
    features = (
        rules.dropout or not rules.bounded_logits,
        rules.score,
        any(rules.pads),
        rules.mask,
        True,
    )
    load = next(name for name, present in zip(LOADS, features, strict=True) if present)
    return f"{which} {next(n for n in (64, 128, MAX_WIDTH) if width <= n)} {load}"


@functools.cache
def table() -> dict[str, dict[str, dict[str, Any]]]:
    return json.loads(TABLE.read_text())


def entries(gpu: Gpu) -> dict[str, dict[str, Any]]:
    """A GPU with no table takes the nearest one that it can run. Empty if there is none."""
    name = gpu.nearest(table())
    return table()[name] if name else {}


def from_entry(which: Pass, fields: dict[str, Any]) -> Policy:
    return (BackwardPolicy if which == "backward" else ForwardPolicy)(**fields)


@overload
def choose(
    which: Literal["backward"], problem: Problem, gpu: Gpu, forced: Forced
) -> BackwardPolicy: ...
@overload
def choose(which: ForwardPass, problem: Problem, gpu: Gpu, forced: Forced) -> ForwardPolicy: ...
def choose(which: Pass, problem: Problem, gpu: Gpu, forced: Forced) -> Policy:
    name = key(which, problem)
    entry = tcgen05.entry(name, problem, gpu) or entries(gpu)[name]
    policy = dict(forced).get(which) or from_entry(which, entry)
    if not policy.is_valid:
        raise ValueError(f"the {which} kernel cannot divide its tiles as {policy} asks")
    return policy


def obstacle(problem: Problem, gpu: Gpu) -> str | None:
    """Why no kernel can take a problem, and the remedy."""
    if cause := backends.symbolic_obstacle(problem.q.shape, problem.k.shape):
        return cause
    if problem.q.dtype.itemsize != ELEMENT_BYTES:
        return (
            f"the kernels take bfloat16 and float16, not {problem.q.dtype}; cast q, k and v (in a Flax module, set "
            'dtype=jnp.bfloat16), or have tilemax.attention round float32 with precision="bfloat16"'
        )
    if (width := max(problem.q.shape[-1], problem.v.shape[-1])) > MAX_WIDTH:
        return f"the kernels take head sizes up to {MAX_WIDTH}, not {width}; use smaller heads"
    if not entries(gpu):
        found = f"{gpu.name} with {gpu.shared_bytes // 1024} KiB"
        needed = "sm_80 or later with 99 KiB of shared memory"
        return f"the kernels need {needed}, and this GPU is {found}; use a later one"
    return next((x.obstacle for x in problem.rules.programs if x and x.obstacle), None)
