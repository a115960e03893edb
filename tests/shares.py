"""Deals the suite among the runs of `.ci/run`, which has no time for every case on every JAX.

A case is one set of a test's parameters, on all its backends. Each belongs to some run.
"""

import collections
from collections.abc import Iterator, Sequence

import pytest

# `make test`; other GPUs and the real model, on the same JAX; the oldest JAX; the newest, which has no compiler yet.
SHARES = MAIN, EXTRAS, OLDEST, NEWEST = "main", "extras", "oldest", "newest"
_BACKENDS = ("xla", "interpret", "ptx", "pallas")


def deal(items: Sequence[pytest.Item]) -> Iterator[set[str]]:
    """The runs that take each item."""
    numbers: dict[str, dict[str, int]] = collections.defaultdict(dict)
    for item in items:
        known, case = numbers[item.nodeid.partition("[")[0]], _case_of(item)
        marks = {mark.name for mark in item.iter_markers()}
        # The costliest tests, and the compiled runs of those with one case, would fill `make test` by themselves.
        can_wait = "tooling" in marks or ("ptx" in marks and ("slow" in marks or not case))
        yield _runs_for(marks, known.setdefault(case, len(known)), can_wait)


def _case_of(item: pytest.Item) -> str:
    parameters = item.callspec.id.split("-") if hasattr(item, "callspec") else []
    return "-".join(part for part in parameters if part not in _BACKENDS)


def _runs_for(marks: set[str], number: int, can_wait: bool) -> set[str]:
    if marks & {"other_gpus", "model"}:
        return {EXTRAS}
    is_sampled = number % 4 == 0 and not can_wait
    if "every_jax" in marks:
        first = MAIN if is_sampled or "slow" not in marks else EXTRAS
        return {first, OLDEST} if "compiles" in marks else {first, OLDEST, NEWEST}
    if is_sampled:
        return {MAIN}
    return {OLDEST if "compiles" in marks or number % 2 == 0 else NEWEST}
