import collections
import itertools
import types

from tests.helpers import shares


def item(marks, backend, number):
    names = [*marks, *["ptx", "compiles"] * (backend == "ptx")]
    return types.SimpleNamespace(
        nodeid="test",
        callspec=types.SimpleNamespace(id=f"{backend}-{number}"),
        iter_markers=lambda: [types.SimpleNamespace(name=name) for name in names],
    )


def test_each_case_runs_and_a_sampled_one_on_xla_and_on_a_kernel():
    names = ("other_gpus", "every_jax", "compile_once", "compile_each", "flax", "slow", "tooling")
    for marks, backends in itertools.product(
        itertools.combinations(("", "", *names), 2),
        [("xla", "interpret", "ptx"), ("xla", "interpret"), ("xla", "ptx")],
    ):
        cells, taken = list(itertools.product(backends, range(7))), collections.defaultdict(set)
        dealt = shares.deal([item(marks, *cell) for cell in cells])
        for (backend, number), runs in zip(cells, dealt, strict=True):
            assert shares.NEWEST not in runs or backend != "ptx"
            taken[number] |= {backend} if runs else set()
        assert all(taken.values()) and taken[0] > {"xla"} and taken[6] > {"xla"}, (marks, taken)
