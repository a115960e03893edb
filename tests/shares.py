"""Deals the suite among the runs of `.ci/run`, which has no time for every case on every JAX.

A case is one set of a test's parameters, on all its backends. `make test` takes a test's first case and every sixth
after it. The others alternate between the oldest JAX and the newest, where each can run.
"""

import collections
from collections.abc import Iterator, Sequence

import pytest

# `make test`; other GPUs and the real model, on the same JAX; the oldest JAX; the newest.
SHARES = MAIN, EXTRAS, OLDEST, NEWEST = "main", "extras", "oldest", "newest"
# The newest JAX has no compiler plugin yet, and Flax cannot be imported with it.
NOT_ON_THE_NEWEST = {"compiles", "flax"}
_BACKENDS = ("xla", "interpret", "ptx", "pallas")


def deal(items: Sequence[pytest.Item]) -> Iterator[set[str]]:
    """The runs that take each item."""
    numbers: dict[str, dict[str, int]] = collections.defaultdict(dict)
    for item in items:
        parameters = item.callspec.id.split("-") if hasattr(item, "callspec") else []
        known, case = numbers[item.nodeid.partition("[")[0]], "-".join(x for x in parameters if x not in _BACKENDS)
        marks = {mark.name for mark in item.iter_markers()}
        yield runs_for(marks, known.setdefault(case, len(known)), is_only_case=not case)


def runs_for(marks: set[str], number: int, *, is_only_case: bool) -> set[str]:
    if marks >= {"ptx", "compile_once"} and number:
        return set()
    if marks & {"other_gpus", "model"}:
        return {EXTRAS}
    # Sampling cannot thin out the tests that have one case, so the costly ones among them wait.
    can_wait = "tooling" in marks or marks >= {"ptx", "slow"} or (is_only_case and marks & {"ptx", "slow"})
    is_sampled = number % 6 == 0 and not can_wait
    others = [OLDEST] if marks & NOT_ON_THE_NEWEST else [NEWEST, OLDEST]
    if "every_jax" in marks:
        return {MAIN if is_sampled or "slow" not in marks else EXTRAS, *others}
    return {MAIN if is_sampled else others[number % len(others)]}
