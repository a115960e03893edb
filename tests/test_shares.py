import itertools

from tests import shares


def test_each_kind_of_case_has_a_run_that_can_take_it():
    names = ("other_gpus", "every_jax", "compiles", "slow")
    for *chosen, number, can_wait in itertools.product(*[(False, True)] * len(names), range(4), (False, True)):
        marks = set(itertools.compress(names, chosen))
        runs = shares._runs_for(marks, number, can_wait)
        assert runs and not ("compiles" in marks and shares.NEWEST in runs), (marks, number)
