"""Deals the suite among the runs of `.ci/run`, which has no time for every case on each JAX.

A case is one set of a test's parameters. `make test` takes a test's first case and every sixth
after it. The others alternate between the oldest JAX and the newest. Unless a marker asks for
more, they run on one backend: XLA, or the interpreter, which costs a quarter as much as `ptx`.
"""

import collections
from collections.abc import Iterator, Sequence

import pytest

# `make test`; other GPUs and the real model, on the same JAX; the oldest JAX; the newest.
SHARES = MAIN, EXTRAS, OLDEST, NEWEST = "main", "extras", "oldest", "newest"
# The newest JAX is whichever an install with no pins gets, and that has no compiler.
_NOT_ON_THE_NEWEST = {"compiles"}
_KERNELS = {"interpret", "ptx"}
_SAMPLE = 6
# Of the five cases after a sampled one, those that run on XLA and not on a kernel.
_ON_XLA = 2, 5
_ON_BOTH = {"compile_each", "every_jax", "other_gpus"}


def deal(items: Sequence[pytest.Item]) -> Iterator[set[str]]:
    """The runs that take each item."""
    cases: dict[str, dict[str, set[str]]] = collections.defaultdict(dict)
    for test, case, backend in map(_identify, items):
        cases[test].setdefault(case, set()).add(backend)
    for item in items:
        (test, case, backend), marks = _identify(item), {mark.name for mark in item.iter_markers()}
        number = list(cases[test]).index(case)
        wanted = _kernels_for(marks, number, is_only_case=not case)
        offered = cases[test][case]
        is_spare = backend in _KERNELS <= offered and backend not in wanted
        if number % _SAMPLE and offered >= {"xla", "interpret"} and not marks & _ON_BOTH:
            is_spare |= (backend == "xla") != (number % _SAMPLE in _ON_XLA)
        yield set() if is_spare else _runs_for(marks, number, is_only_case=not case)


def _identify(item: pytest.Item) -> tuple[str, str, str]:
    """Its test, its case and its backend. The last two may be empty."""
    parameters = item.callspec.id.split("-") if hasattr(item, "callspec") else []
    backend = next((x for x in parameters if x in ("xla", *_KERNELS)), "")
    return item.nodeid.partition("[")[0], "-".join(x for x in parameters if x != backend), backend


def _kernels_for(marks: set[str], number: int, *, is_only_case: bool) -> set[str]:
    if is_only_case and "behaviour" in marks and "compile_each" not in marks:
        return {"interpret"}
    if "compile_once" in marks and number:
        return {"interpret"}
    if number % _SAMPLE == 0 or marks & {"compile_each", "every_jax"}:
        return _KERNELS
    return {"ptx"} if "other_gpus" in marks else {"interpret"}


def _runs_for(marks: set[str], number: int, *, is_only_case: bool) -> set[str]:
    if marks & {"other_gpus", "model"}:
        return {EXTRAS}
    # Sampling cannot thin out the tests that have one case, so the costly ones among them wait.
    is_costly = marks & {"ptx", "slow"}
    can_wait = "tooling" in marks or marks >= {"ptx", "slow"} or (is_only_case and is_costly)
    is_sampled = (number == 0 if "sweep" in marks else number % _SAMPLE == 0) and not can_wait
    others = [OLDEST] if marks & _NOT_ON_THE_NEWEST else [NEWEST, OLDEST]
    if "main_jax" in marks:
        return {MAIN if is_sampled else EXTRAS}
    if "budget" in marks:
        return {MAIN if is_sampled else EXTRAS} | ({OLDEST} if is_sampled else set())
    if "every_jax" in marks:
        return {MAIN, *others}
    return {MAIN if is_sampled else others[number % len(others)]}
