"""Which policy a call gets.

`policies.json` holds the choices for 16-bit heads up to 256, and a tuning run changes that file
alone. Any other call takes the first of the nearest entry's `options` that fits in shared memory.
"""

import contextlib
import dataclasses
import functools
import json
import pathlib
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp

from tilemax.kernels import jax_internals
from tilemax.kernels.attention.plan import tcgen05
from tilemax.kernels.attention.plan.problem import DECODE_QUERIES, Problem
from tilemax.kernels.attention.plan.tiles import WIDEST, BackwardPolicy, Footprint, ForwardPolicy
from tilemax.kernels.dispatch import backends
from tilemax.kernels.dispatch.gpus import HOPPER, Gpu
from tilemax.kernels.mosaic.sizes import ELEMENT_BYTES

TABLE = pathlib.Path(__file__).with_name("policies.json")
ForwardPass = Literal["forward", "decode"]
Pass = Literal[ForwardPass, "backward"]
# Forward, the keys may be wider, for latent attention.
MAX_WIDTH, MAX_KEY_WIDTH = 512, 576
# Dropout, a bias or a score; a cap or ALiBi alone; a mask that pads; any other mask; nothing.
LOADS = ("heavy", "capped", "padded", "masked", "plain")
# From this many queries and keys on, by the counts in docs/performance.md, a chip's own products
# make up for splitting float32 into terms.
TERMS_FROM = {"wgmma": 1024, "tcgen05": 256}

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
    """A ragged batch decodes if its sequences' rows, on average, fit one tile."""
    length = problem.lengths[0]
    if problem.rules.ragged:
        length = length * problem.heads // max(problem.kv_heads * problem.batch_shape[-1], 1)
    is_short = problem.rules.shorter_side <= DECODE_QUERIES  # Gathered queries have no terms.
    return "decode" if is_short and length <= DECODE_QUERIES else "forward"


def key(which: Pass, problem: Problem, *, on_wgmma: bool = False) -> str:
    """A problem's entry in a GPU's table: the pass, the heads' size, and the heaviest feature.

    On wgmma, a bias that is copied, or dropout alone when going forward, takes no more than a cap.
    """
    rules, footprint = problem.rules, Footprint.of(problem)
    size, is_16_bit = footprint.size, footprint.element_bytes == ELEMENT_BYTES
    is_light = rules.bounded_logits or (on_wgmma and footprint.bias_bytes and rules.is_additive)
    drops_alone = which == "forward" and rules.has_own_indices and not rules.score
    drops_lightly = on_wgmma and is_16_bit and drops_alone
    is_heavy = not is_light or (rules.dropout and not drops_lightly)
    keeps_products = rules.score and not (rules.is_additive and which == "backward")
    features = is_heavy, keeps_products or rules.dropout, any(rules.pads), rules.mask, True
    load = next(name for name, present in zip(LOADS, features, strict=True) if present)
    return f"{which} {next((n for n in (64, 128) if size <= n), WIDEST)} {load}"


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
    policy = dict(forced).get(which) or _fitting(which, problem, gpu)
    if isinstance(policy, str):
        raise backends.NoKernelError(policy)
    if not policy.is_valid:
        raise ValueError(f"the {which} kernel cannot divide its tiles as {policy} asks")
    return dataclasses.replace(policy, in_terms=_takes_terms(problem, gpu))


def _fitting(which: Pass, problem: Problem, gpu: Gpu) -> Policy | str:
    """Or else why there is none, and the remedy."""
    footprint, name = Footprint.of(problem), key(which, problem)
    sizes = f"D {footprint.width} and Dv {footprint.value_width}"
    most = MAX_WIDTH if which == "backward" else MAX_KEY_WIDTH
    if footprint.width > most or footprint.value_width > MAX_WIDTH:
        return (
            f"the kernels take head sizes up to {MAX_WIDTH}, and forward D up to {MAX_KEY_WIDTH}, "
            f"not {sizes}; use smaller heads"
        )
    in_terms = _takes_terms(problem, gpu)
    if footprint.size <= WIDEST and (entry := tcgen05.entry(name, problem, gpu, in_terms)):
        return from_entry(which, entry)
    policy = from_entry(which, entries(gpu)[name])
    if policy.engine.asynchronous and footprint.element_bytes != ELEMENT_BYTES and not in_terms:
        policy = from_entry(which, table()["sm_80"][name])  # Only `mma.sync` transposes TF32.
    elif policy.engine.asynchronous:
        policy = from_entry(which, entries(gpu)[key(which, problem, on_wgmma=True)])
    elif in_terms and isinstance(policy, BackwardPolicy) and not policy.engine.asynchronous:
        policy = dataclasses.replace(policy, queries_at_once=16)  # A tile's terms take more room.
    for option in policy.options(footprint):
        if option.shared_bytes(footprint) <= gpu.shared_bytes:
            return option
    is_16_bit = footprint.element_bytes == ELEMENT_BYTES and not footprint.is_narrow
    remedy = "smaller heads" if is_16_bit else "16-bit arrays or smaller heads"
    return (
        f"the {which} kernel cannot hold heads of {sizes} in {problem.q.dtype} in the "
        f"{gpu.shared_bytes // 1024} KiB of shared memory of {gpu.name}; use {remedy}"
    )


def _takes_terms(problem: Problem, gpu: Gpu) -> bool:
    has_engine = tcgen05.runs_on(gpu) or (gpu.products == "wgmma" and gpu.can_run(HOPPER))
    is_long = has_engine and problem.rules.shorter_side >= TERMS_FROM[gpu.products]
    return is_long and Footprint.of(problem).size <= WIDEST


def obstacle(problem: Problem, gpu: Gpu) -> str | None:
    """Why no kernel can take a problem, and the remedy."""
    if cause := backends.symbolic_obstacle(problem.q.shape, problem.k.shape):
        return cause
    if problem.q.dtype == jnp.float64:
        return "the kernels take bfloat16, float16 and float32, not float64; cast q, k and v"
    if problem.q.dtype == jnp.float32 and not problem.rules.allows_tf32:
        return (
            "the kernels multiply float32 as TF32, and the precision asks for more; leave "
            "precision and jax.default_matmul_precision at their defaults"
        )
    if problem.q.dtype == jnp.float32 and Footprint.of(problem).is_narrow:
        return "the kernels widen 8-bit pages to 16 bits, and q is float32; cast it to bfloat16"
    if not entries(gpu):
        found = f"{gpu.name} with {gpu.shared_bytes // 1024} KiB"
        needed = "sm_80 or later with 99 KiB of shared memory"
        return f"the kernels need {needed}, and this GPU is {found}; use a later one"
    fit = jax_internals.obstacle("mosaic") or _fitting(forward_pass(problem), problem, gpu)
    causes = (x.obstacle for x in problem.rules.programs if x and x.obstacle)
    return fit if isinstance(fit, str) else next(causes, None)
