"""Each policy in the table gives right values when compiled.

The cases come from the table, so a new one is run too.
"""

import numpy as np
import pytest

import tilemax
from tests.helpers.attention import Case, bf16, qkv
from tests.helpers.chips import as_on
from tilemax import masks
from tilemax.kernels.attention.plan import keys, policy

TRAINING, DECODING = ("forward", "backward"), ("decode",)


def regimes(passes):
    """An entry for each set of tiles at each width, on the first GPU that has it."""
    seen, table = set(), policy.table()
    for gpu in dict.fromkeys(("sm_90", "sm_80", "sm_120", *table)):
        for width, load in dict.fromkeys(tuple(key.split()[1:]) for key in table[gpu]):
            tiles = {
                (width, policy.from_entry(x, table[gpu][f"{x} {width} {load}"])) for x in passes
            }
            if tiles - seen:
                seen |= tiles
                yield pytest.param(
                    gpu, int(width), load, marks=[] if gpu == "sm_90" else pytest.mark.other_gpus
                )


def options_for(load, kv_len):
    mask = masks.from_function(lambda ix: ix.kv <= ix.q + kv_len - 150)
    return {
        "plain": {},
        "masked": {"mask": mask},
        "padded": {"mask": mask & masks.valid(kv=np.arange(kv_len) % 61 > 0)},
        "capped": {"mask": mask, "soft_cap": 3.0},
        "heavy": {"mask": mask, "score": lambda s, ix: s + 0.01 * (ix.kv % 7)},
    }[load]


def check_regime(backend, monkeypatch, passes, gpu, width, load, q_len, kv_len):
    """One block takes all the work, so that its rings of buffers wrap around."""
    used, choose = set(), policy.choose

    def listen(which, problem, *rest):
        used.add(str(keys.Entry.of(which, problem)))
        return choose(which, problem, *rest)

    monkeypatch.setattr(policy, "choose", listen)
    monkeypatch.setenv("TILEMAX_TCGEN05", "0")  # Those kernels are in no table.
    arrays, options = qkv(bf16, q_len, kv_len, heads=1, size=width), options_for(load, kv_len)
    with as_on(gpu, multiprocessors=1), tilemax.deterministic(load != "plain"):
        Case(
            lambda attention, *x: attention(*x, **options), *arrays, gradients=passes == TRAINING
        ).check(backend)
    assert used == {f"{which} {width} {load}" for which in passes}


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "width", "load"), [*regimes(TRAINING)])
def test_training(compiled_backend, monkeypatch, gpu, width, load):
    check_regime(compiled_backend, monkeypatch, TRAINING, gpu, width, load, 200, 270)


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "width", "load"), [*regimes(DECODING)])
def test_decoding(compiled_backend, monkeypatch, gpu, width, load):
    check_regime(compiled_backend, monkeypatch, DECODING, gpu, width, load, 3, 700)
