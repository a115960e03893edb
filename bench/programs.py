"""Turns a case into programs that are compiled before any array exists."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import tilemax
from bench.cases import Case, Peer


def ours(case: Case) -> Peer:
    assert case.call is not None
    return Peer(
        functools.partial(case.call, tilemax),
        autotunes=case.autotunes,
        loads_libraries=case.autotunes,
    )


def shapes(arrays: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arrays)


def _noise(like: Any, seed: int) -> jax.Array:
    """Returns random values that are equal in every floating dtype, so results can be compared."""
    return (
        jax.random.normal(jax.random.key(seed), like.shape, jnp.float32)
        .astype(jnp.bfloat16)
        .astype(like.dtype)
    )


def input_maker(case: Case) -> Callable[[], list[jax.Array]]:
    """Returns a function that makes the inputs.

    They are random, as a GPU multiplies zeros faster.
    """
    draw = jax.jit(lambda: {i: _noise(case.inputs[i], i) for i in case.random}).lower().compile()
    return lambda: [
        drawn[i] if i in drawn else jnp.asarray(x)
        for drawn in [draw()]
        for i, x in enumerate(case.inputs)
    ]


def stages(case: Case, peer: Peer, direction: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Returns the functions `before` and `timed`. The first is not timed, and feeds the second."""
    adapt = peer.adapt or (lambda *inputs: inputs)

    def linearize(inputs: Sequence[Any]) -> tuple[Any, Any]:
        def of_random(*values: jax.Array) -> Any:
            given = dict(zip(case.random, values, strict=True))
            return peer.fn(*(given.get(i, x) for i, x in enumerate(inputs)))

        return jax.vjp(of_random, *(inputs[i] for i in case.random))

    def residuals(*inputs: jax.Array) -> tuple[Any, ...]:
        out, vjp = linearize(adapt(*inputs))
        return vjp, _noise(out, len(inputs))

    def with_cotangent(*inputs: jax.Array) -> tuple[Any, ...]:
        return adapt(*inputs), _noise(jax.eval_shape(peer.fn, *adapt(*inputs)), len(inputs))

    def both(inputs: Sequence[jax.Array], cotangent: jax.Array) -> tuple[Any, ...]:
        out, vjp = linearize(inputs)
        return out, *vjp(cotangent)

    return {
        "forward": (adapt, lambda *inputs: (peer.fn(*inputs),)),
        "backward": (residuals, lambda vjp, cotangent: vjp(cotangent)),
        "both": (with_cotangent, both),
    }[direction]


@dataclasses.dataclass(frozen=True)
class Program:
    before: Any
    timed: Any

    @classmethod
    def compile(cls, case: Case, peer: Peer, direction: str) -> "Program":
        before, timed = stages(case, peer, direction)
        # The functions are new, as jit would otherwise reuse a trace made under another policy.
        first = jax.jit(lambda *inputs: before(*inputs)).lower(*shapes(case.inputs))
        return cls(first.compile(), jax.jit(timed).lower(*shapes(first.out_info)).compile())

    def bind(self, inputs: Sequence[jax.Array]) -> Callable[[], Any]:
        return functools.partial(self.timed, *self.before(*inputs))

    @property
    def temporary_bytes(self) -> int:
        return self.timed.memory_analysis().temp_size_in_bytes


@jax.jit
def difference(results: Sequence[jax.Array], expected: Sequence[jax.Array]) -> jax.Array:
    """Returns the largest relative error among the arrays, by norm. NaN counts as infinite.

    One wrong row would be lost in the norm of a large array, so a tenth of the worst row's error
    counts too.
    """
    errors = []
    for pair in zip(results, expected, strict=True):
        x, y = (jnp.atleast_1d(z).astype(jnp.float32) for z in pair)
        off, size = (jnp.square(z).sum(-1) for z in (x - y, y))
        errors += [
            jnp.sqrt(off.sum() / size.sum()),
            jnp.sqrt((off / jnp.maximum(size, size.mean())).max()) / 10,
        ]
    return jnp.nan_to_num(jnp.stack(errors), nan=jnp.inf, posinf=jnp.inf).max()


@jax.jit
def excerpt(results: Sequence[jax.Array]) -> list[jax.Array]:
    """Returns a fixed sample of each result, for comparing implementations across processes."""
    return [
        x.ravel()[np.random.default_rng(0).integers(x.size, size=128)].astype(jnp.float32)
        for x in results
    ]
