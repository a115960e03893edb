"""Changes to the logits. Any `fn(s, ix)` is a score."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from tilemax.kernels.attention.masking.formulas import Formula, reals
from tilemax.kernels.checks import taking


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Score(Formula):
    def then(self, other: "Score") -> "Score":
        return Score.of(_chain, self, other)


def as_score(score: Any, name: str = "score") -> Score:
    if score is alibi:
        raise TypeError(
            f"{name} must be the result of calling scores.alibi(slopes), got the function itself"
        )
    return (
        score
        if isinstance(score, Score)
        else Score.of(_from_function, taking(score, name, "s", "ix"))
    )


def alibi(slopes: Any) -> Score:
    """`s - slopes[head] * |q_pos - kv_pos|`, with one slope per query head."""
    return Score.of(_alibi, reals(slopes, "slopes", "head"))


def _alibi(s: Any, ix: Any, slope: Any) -> Any:
    return s - slope.astype(s.dtype) * jnp.abs(ix.q_pos - ix.kv_pos).astype(s.dtype)


def _from_function(s: Any, ix: Any, fn: Callable[[Any, Any], Any]) -> Any:
    return reals(fn(s, ix), "the result of a score function", "nothing").array.astype(s.dtype)


def _chain(s: Any, ix: Any, first: Callable[..., Any], second: Callable[..., Any]) -> Any:
    return second(first(s, ix), ix)
