import dataclasses
import functools
import json

import jax
import pytest

from bench import programs, tune
from tilemax.kernels.attention.plan import policy as attention_policy
from tilemax.kernels.attention.plan.keys import Entry
from tilemax.kernels.dispatch import gpus
from tilemax.kernels.rows.plan import policy as row_policy

pytestmark = pytest.mark.tooling


@functools.cache
def entries():
    return {entry.name: entry for entry in tune.entries("tiny", "interpret", gpus.HOPPER)}


def softmax_entry():
    return next(entry for entry in entries().values() if entry.row_case)


def trace(entry, who):
    case = entry.case()
    before, timed = programs.stages(case, programs.ours(case), entry.direction)
    with entry.under(who):
        return jax.jit(timed).trace(*jax.eval_shape(before, *case.inputs))


@pytest.mark.slow
@pytest.mark.parametrize("key", [key for key in attention_policy.table()["sm_90"] if " 64 " in key])
def test_each_attention_entry_is_timed_on_a_call_that_uses_it(monkeypatch, key):
    entry, used, choose = entries()[f"attention {key}"], {}, attention_policy.choose

    def listen(which, problem, *rest):
        return used.setdefault(str(Entry.of(which, problem)), choose(which, problem, *rest))

    monkeypatch.setattr(attention_policy, "choose", listen)
    trace(entry, repr(entry.candidates[0]))
    assert used[key] == entry.candidates[0]


def timed(entry, job, who, seconds, spread=0.01, difference=0.0):
    return {
        "job": entry.jobs()[job].name,
        "who": who,
        "seconds": seconds,
        "spread": spread,
        "difference": difference,
    }


@pytest.mark.slow
def test_a_winner_is_right_and_faster_than_the_noise():
    entry = entries()["attention forward 64 plain"]
    rows = [
        timed(entry, 0, tune.CURRENT, 1.0),
        timed(entry, 0, "good", 0.8),
        timed(entry, 0, "wrong", 0.1, difference=0.5),
        timed(entry, 0, "noisy", 0.7, spread=0.6),
        timed(entry, 0, "barely", 0.99),
        timed(entry, 1, tune.CURRENT, 2.0),  # The GPU was hot by then.
        timed(entry, 1, "best", 1.0),
        timed(entry, 2, "with nothing to compare", 0.1),
    ]
    assert list(tune.gains(entry, rows).items()) == [("best", 1.0), ("good", 0.25)]


@pytest.mark.slow
@pytest.mark.compiles
def test_winners_are_checked_for_spills_and_written_to_the_tables(tmp_path):
    attention, rows = entries()["attention forward 64 plain"], softmax_entry()
    too_wide = dataclasses.replace(attention.candidates[0], warpgroups=3, keys=192, stages=2)
    attention = dataclasses.replace(
        attention, candidates=(too_wide, attention.candidates[0]), scale="check"
    )
    rankings = {
        attention: dict.fromkeys(map(repr, attention.candidates), 0.1),
        rows: {repr(rows.candidates[0]): 0.1},
    }
    with tune.tables_copied_to(tmp_path):
        tune.save(gpus.HOPPER, tune.winners(rankings, tmp_path))
    written = json.loads((tmp_path / "attention-policies.json").read_text())
    assert (
        attention_policy.from_entry("forward", written["sm_90"][attention.key])
        == attention.candidates[1]
    )
    assert written["sm_90"][attention.key].keys().isdisjoint({"staged", "bias_stages"})
    written["sm_90"][attention.key] = attention_policy.table()["sm_90"][attention.key]
    assert written == attention_policy.table()
    written = json.loads((tmp_path / "rows-policies.json").read_text())
    assert row_policy.Policy(**written["sm_90"][rows.key]) == rows.candidates[0]


@pytest.mark.slow
def test_the_whole_sweep(tmp_path, monkeypatch):
    few = [
        dataclasses.replace(x, candidates=x.candidates[:1])
        for x in (entries()["attention decode 64 masked"], softmax_entry())
    ]
    monkeypatch.setattr(tune, "entries", lambda *args: few)
    monkeypatch.setattr(tune, "LEAST_GAIN", float("inf"))  # The interpreter's times mean nothing.
    assert tune.main(["--rehearse", "--out", str(tmp_path), "--at-once", "2"]) == 0
    rows = [json.loads(line) for line in (tmp_path / "tuning.jsonl").read_text().splitlines()]
    assert [row["who"] for row in rows if "seconds" in row] == [
        who for entry in few for who in (tune.CURRENT, repr(entry.candidates[0]))
    ]


def test_without_a_gpu_it_says_so(capsys):
    with pytest.raises(SystemExit):
        tune.main([])
    assert "needs an NVIDIA GPU" in capsys.readouterr().err
