import itertools

from tests import shares


def test_each_kind_of_case_has_a_run_that_can_take_it():
    names = ("other_gpus", "every_jax", "compiles", "flax", "ptx", "slow", "tooling")
    for *chosen, number, is_only_case in itertools.product(*[(False, True)] * len(names), range(6), (False, True)):
        marks = set(itertools.compress(names, chosen))
        runs = shares.runs_for(marks, number, is_only_case=is_only_case)
        assert runs and not (marks & shares.NOT_ON_THE_NEWEST and shares.NEWEST in runs), (marks, number)
