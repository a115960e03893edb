"""`attention`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tilemax.kernels.attention import arguments
from tilemax.kernels.attention.arguments import Keywords
from tilemax.kernels.attention.masking.variants import Variant
from tilemax.kernels.attention.operation import Attention
from tilemax.kernels.attention.plan import policy, schedule
from tilemax.kernels.attention.plan.problem import Problem, key_length
from tilemax.kernels.attention.xla import blockwise, sizes
from tilemax.kernels.dispatch import backends, explain
from tilemax.kernels.transforms import sharding, unchecked
from tilemax.kernels.transforms.debugging import opaque


@opaque
def attention(
    q: jax.typing.ArrayLike,
    k: jax.typing.ArrayLike,
    v: jax.typing.ArrayLike,
    *,
    mask: Any = None,
    bias: Any = None,
    score: Any = None,
    scale: Any = None,
    soft_cap: Any = None,
    sinks: Any = None,
    variant: Variant | None = None,
    q_positions: Any = None,
    kv_positions: Any = None,
    dropout_rate: float = 0.0,
    dropout_key: Any = None,
    dropout_broadcast: bool = False,
    precision: Any = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """Softmax attention of `q (*B, T, H, D)` over `k (*B, S, Hkv, D)` and `v (*B, S, Hkv, Dv)`, as `(*B, T, H, Dv)`.

    The steps are: the variant's query transform, `scale * q.k`, `soft_cap * tanh(s / soft_cap)`,
    `+ bias`, `score`, `mask`, the softmax with `sinks`, dropout, and the product with `v`. A query
    that sees no key gives 0.

    Args:
        mask: a mask from `tilemax.masks`, or a bool array of shape (*B, H, T, S) with 1 on any axis.
        bias: added to the logits. It has the same kind of shape, and is never expanded.
        score: `fn(s, ix)`, elementwise `jnp` code that may index the arrays it closes over.
        scale: `D ** -0.5` by default. It may be traced and trained.
        sinks: (H,), one more logit per head that has no value.
        variant: hooks that come before `score`, and beside `mask` and `soft_cap`.
        q_positions, kv_positions: int32 (*B, T) and (*B, S), in any order, for `ix.q_pos` and `ix.kv_pos`.
        dropout_broadcast: shares one (T, S) pattern among batch entries and heads.
        precision: "bfloat16", or a BF16 or F16 preset, lets float32 input be rounded for the kernels. For 16-bit
            input, "highest" corrects the gradients' rounding in a second backward pass.
        return_lse: also returns the differentiable float32 log-sum-exp, (*B, T, H), from before dropout.
        backend: "pallas", "interpret", "xla", or None for the fastest.
    """
    keywords = Keywords(
        mask=mask,
        bias=bias,
        score=score,
        scale=scale,
        soft_cap=soft_cap,
        sinks=sinks,
        variant=variant,
        q_positions=q_positions,
        kv_positions=kv_positions,
        dropout_rate=dropout_rate,
        dropout_key=dropout_key,
        dropout_broadcast=dropout_broadcast,
    )
    q, k, v = arguments.checked_arrays(q, k, v)
    if kv_positions is None and q.shape[-3] == k.shape[-3]:
        arguments.warn_if_restarting(q_positions)
    results = run(*prepare("attention", (q, k, v), keywords, precision, backend))
    out, lse = arguments.unless_positions_overflow(
        results, q_positions=q_positions, kv_positions=kv_positions
    )
    return (out.astype(q.dtype), lse) if return_lse else out.astype(q.dtype)


def prepare(
    op: str, arrays: Sequence[jax.Array], keywords: Keywords, precision: Any, backend: str | None
) -> tuple[Attention, list[jax.Array]]:
    """The operation and its inputs, for checked q, k and v, and a page table if they are paged."""
    q, k, v, *page_table = arrays
    dtype, of_products = arguments.working_dtype(q.dtype, precision)
    q = arguments.transformed_queries(q, keywords.hooks())
    rules, operands = arguments.state(keywords, q, key_length(k, *page_table), k.shape[-2])
    corrected = dtype.itemsize == 2 and arguments.is_highest(precision)
    rules = dataclasses.replace(
        rules, paged=bool(page_table), precision=of_products, corrected=corrected
    )
    inputs = [*(x.astype(dtype) for x in (q, k, v)), *page_table, *operands]
    problem = Problem.of(rules, inputs)
    choice = backends.choose(op, backend, functools.partial(policy.obstacle, problem))
    if not _is_empty(problem):
        choice = _report(op, problem, choice, counts=keywords.key_shards == 1)
    return Attention(choice, rules, backends.is_deterministic(), policy.forced()), inputs


def _report(op: str, problem: Problem, choice: backends.Choice, *, counts: bool) -> backends.Choice:
    tiles: policy.ForwardPolicy | str
    if choice.uses_kernel:
        from tilemax.kernels.attention.gpu.forward import launch  # It imports Pallas.

        tiles = policy.choose(policy.forward_pass(problem), problem, choice.gpu, policy.forced())
        kinds = functools.partial(launch.kinds, policy=tiles)
    else:
        block = sizes.blocks(problem)
        tiles = "blocks of {} queries by {} keys".format(*block)
        kinds = functools.partial(blockwise.kinds_of_blocks, tile=block)
    operands, structure = jax.tree.flatten(problem.mask)

    def visited(q: jax.Array, *operands: jax.Array) -> list[jax.Array]:
        mask = structure.unflatten(map(sharding.whole, operands))
        return [kinds(dataclasses.replace(problem, mask=mask)) != schedule.EMPTY]

    def count() -> jax.Array:
        return unchecked.call(
            visited, sharding.vary_alike(jax.lax.stop_gradient([problem.q, *operands]))
        )[0]

    return explain.report(op, choice, tiles, count if counts else None)


def _is_empty(problem: Problem) -> bool:
    return 0 in (*problem.q.shape[:-1], *problem.lengths)


def run(operation: Attention, inputs: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    problem = Problem.of(operation.rules, inputs)
    rows = problem.q.shape[:-1]
    if _is_empty(problem):
        sinks = -jnp.inf if problem.sinks is None else problem.sinks[..., None, :]
        return jnp.zeros((*rows, problem.v.shape[-1]), problem.q.dtype), jnp.full(
            rows, sinks, problem.dtype
        )
    out, lse = operation(*inputs)
    return out, lse
