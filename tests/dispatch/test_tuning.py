"""The tuning file: its format, what follows it, and what becomes of a bad one."""

import copy
import json
import os
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilemax
from tests.helpers.attention import assert_close, normal
from tilemax import masks, reference
from tilemax.kernels.attention.plan.tiles import BackwardPolicy, ForwardPolicy
from tilemax.kernels.attention.xla.sizes import Blocks
from tilemax.kernels.dispatch import backends, gpus, selection, tuning
from tilemax.kernels.rows.plan.policy import RowPolicy

PASS = {
    "features": "mask",
    "dtype": "bfloat16",
    "kv_dtype": "bfloat16",
    "head_size": 64,
    "value_size": 64,
    "group": 1,
    "page_size": 0,
    "heads": 4,
    "queries": 512,
    "keys": 512,
    "reach": 512,
}
ROWS = {"kernel": "softmax", "mode": "resident", "held": 1, "bits": 16, "columns": False}
# Users keep such files, so this one is never edited: a later release must go on reading it.
FORMAT_1 = {
    "format": 1,
    "devices": {
        "cpu": [
            {
                "kind": "attention",
                "key": {"which": "forward", **PASS, "gpu": "sm_90"},
                "policy": {
                    "warpgroups": 2,
                    "stages": 2,
                    "engine_name": "hopper",
                    "keys": 64,
                    "rows": 64,
                    "query_stages": 1,
                    "ping_pong": False,
                    "parts": 1,
                    "polynomial": 0,
                },
            },
            {
                "kind": "attention",
                "key": {"which": "backward", **PASS, "gpu": "sm_90"},
                "policy": {
                    "warpgroups": 2,
                    "stages": 1,
                    "engine_name": "hopper",
                    "queries": 64,
                    "queries_at_once": 32,
                    "cotangent_stages": 1,
                    "split_columns": False,
                },
            },
            {
                "kind": "attention on xla",
                "key": {"which": "forward", **PASS},
                "policy": {"queries": 128, "keys": 256},
            },
            {
                "kind": "rows",
                "key": ROWS | {"length": 8192, "rows": 8, "gpu": "sm_90"},
                "policy": {"values": 16, "warpgroups": 1, "cluster": 16},
            },
            {
                "kind": "call",
                "key": {
                    "op": "logsumexp",
                    "arrays": "bfloat16[8,8192]",
                    "features": "axes -1",
                    "gpu": "sm_90",
                },
                "policy": {"backend": "xla"},
            },
        ]
    },
}
FORWARD = ForwardPolicy(2, 2, "hopper", keys=64)
BACKWARD = BackwardPolicy(2, 1, "hopper", queries=64, queries_at_once=32, cotangent_stages=1)
Q = jax.ShapeDtypeStruct((1, 500, 3, 64), jnp.bfloat16)
X = jax.ShapeDtypeStruct((8, 8192), jnp.bfloat16)


def attend(q, mask=None, attention=tilemax.attention):
    return attention(q, q, q, mask=masks.causal() if mask is None else mask)


def selections(fn, *args):
    with selection.listening() as heard:
        jax.jit(fn).trace(*args)
    return heard


def record_of(fn, *args, gpu="sm_90"):
    (record,) = tilemax.explain(fn, *args, gpu=gpu)
    return record


def saved(folder, document):
    path = folder / "tuning.json"
    path.write_text(json.dumps(document))
    return path


@pytest.fixture
def path(tmp_path):
    return saved(tmp_path, FORMAT_1)


@pytest.mark.filterwarnings("error")
def test_each_kind_of_entry_in_format_1_is_followed(path):
    def described():
        kernel = record_of(attend, Q).tiles
        blocks = record_of(attend, Q, gpu=None).tiles
        rows = record_of(tilemax.softmax, X).tiles.cluster
        return kernel, blocks, rows, record_of(lambda x: tilemax.logsumexp(x, -1), X).backend

    with tilemax.use_tuning(path):
        tuned = described()
    assert tuned == (FORWARD, "blocks of 128 queries by 256 keys", 4, "xla")
    assert all(x != y for x, y in zip(tuned, described(), strict=True))


def test_format_1_is_what_is_written(path, tmp_path):
    winners = {key: policy for (_, key), policy in tuning.read(path).entries.items()}
    tuning.record(new := tmp_path / "a new folder" / "new.json", winners)
    assert json.loads(new.read_text()) == FORMAT_1


def test_a_backward_pass_that_is_traced_later_follows_the_call_s_tuning(path):
    def loss(q):
        with tilemax.use_tuning(path), tilemax.use_backend("interpret"):
            return attend(q).sum()

    assert [x.chosen for x in selections(jax.grad(loss), Q).values()] == [FORWARD, BACKWARD]


def test_an_entry_is_for_its_own_device_sizes_and_mask(path, tmp_path):
    others = [
        (attend, Q.update(shape=(1, 2000, 3, 64))),
        (attend, Q.update(shape=(64, 500, 3, 64))),
        (lambda q: attend(q, masks.window(left=16, right=0)), Q),
    ]
    with tilemax.use_tuning(path):
        assert record_of(attend, Q.update(shape=(1, 480, 4, 64))).tiles == FORWARD
        assert FORWARD not in [record_of(*call).tiles for call in others]
    elsewhere = FORMAT_1 | {"devices": {"NVIDIA H100 PCIe": FORMAT_1["devices"]["cpu"]}}
    with tilemax.use_tuning(saved(tmp_path, elsewhere)):
        assert record_of(attend, Q).tiles != FORWARD


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("fn", "argument"),
    [
        (attend, Q),
        (tilemax.softmax, X),
        (lambda x: tilemax.cross_entropy(x, jnp.arange(8)), X),
        (lambda x: tilemax.linear_cross_entropy(x[:, :8], x, jnp.arange(8)), X),
    ],
    ids=["attention", "softmax", "cross_entropy", "linear_cross_entropy"],
)
def test_a_call_takes_xla_where_that_won_unless_a_kernel_is_named(fn, argument, tmp_path):
    with backends.assumed_gpu(gpus.HOPPER):
        (key,) = (x for x in selections(fn, argument) if isinstance(x, backends.CallKey))
    tuning.record(path := tmp_path / "tuning.json", {key: backends.XLA})
    with tilemax.use_tuning(path):
        record = record_of(fn, argument)
        assert record.backend == "xla" and str(path) in record.reason
        with tilemax.use_backend("pallas"):
            assert record_of(fn, argument).backend == "pallas"
    tuning.record(path, {key: backends.KERNEL})
    with tilemax.use_tuning(path):
        assert record_of(fn, argument).backend == "pallas"


@pytest.mark.filterwarnings("error")
def test_float32_lengths_that_take_different_engines_share_no_entry(tmp_path):
    long, short = (jax.ShapeDtypeStruct((1, n, 1, 64), jnp.float32) for n in (1024, 1000))
    with jax.default_matmul_precision("default"), tilemax.use_backend("interpret"):
        ((key, (request, _)),) = selections(attend, long).items()
        tuning.record(path := tmp_path / "tuning.json", {key: request.candidates()[1]})
        with tilemax.use_tuning(path):
            engines = [record_of(attend, q).tiles.engine_name for q in (long, short)]
    assert engines == ["hopper", "portable"]


def test_the_tuning_is_part_of_jit_s_cache_key(path):
    traces = []
    fn = jax.jit(lambda x: traces.append(x))
    fn(1)
    for expected in (2, 2):
        with tilemax.use_tuning(str(path)):
            fn(1)
        assert len(traces) == expected
    (key, *_) = (key for _, key in tuning.read(path).entries)
    tuning.record(path, {key: ForwardPolicy(2, 3, "hopper", keys=64)})
    with tilemax.use_tuning(path):
        fn(1)
    assert len(traces) == 3


def test_the_environment_names_a_file_unless_a_block_does(path, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEMAX_TUNING", str(path))
    with tilemax.use_tuning(None):
        assert record_of(attend, Q).tiles == FORWARD
    tuning.record(empty := tmp_path / "empty.json", {})
    with tilemax.use_tuning(empty):
        assert record_of(attend, Q).tiles != FORWARD
    monkeypatch.setenv("TILEMAX_TUNING", str(tmp_path / "missing.json"))
    with pytest.raises(ValueError, match=r"TILEMAX_TUNING.*missing\.json"):
        tilemax.softmax(jnp.ones(3))


@pytest.mark.slow
def test_tuned_blocks_give_right_values_and_gradients(tmp_path):
    def gradient(q, attention=tilemax.attention):
        return jax.value_and_grad(lambda q: jnp.sin(attend(q, None, attention)).sum())(q)

    q = normal(np.float32, 300, 2, 8)
    blocks = Blocks(128, 256), Blocks(256, 128)
    winners = dict(zip(selections(gradient, q), blocks, strict=True))
    tuning.record(path := tmp_path / "tuning.json", winners)
    with tilemax.use_tuning(path):
        assert {key: x.chosen for key, x in selections(gradient, q).items()} == winners
        found = jax.jit(gradient)(q)
    assert_close(found, jax.jit(lambda q: gradient(q, reference.attention))(q))


@pytest.mark.parametrize(
    "contents",
    [b"tiles", b"\xff\x00\xfe", b"[]", b"{}", b'{"format": 2, "devices": {}}', b'{"format": 1}'],
)
def test_what_is_no_tuning_file_is_refused_and_left_alone(contents, tmp_path):
    (path := tmp_path / "other.json").write_bytes(contents)
    for use in (tilemax.use_tuning, lambda path: tuning.record(path, {})):
        with pytest.raises(ValueError, match=re.escape(f"{path} is not a tuning file")):
            use(path)
    assert path.read_bytes() == contents


def test_a_missing_file_and_a_folder_are_refused(tmp_path):
    for path in (tmp_path / "missing.json", tmp_path):
        with pytest.raises(ValueError, match=re.escape(str(path))):
            tilemax.use_tuning(path)
    with pytest.raises(TypeError, match="path must be"):
        tilemax.use_tuning(3)


def test_a_file_that_an_editor_saved_as_utf_16_is_read(path):
    path.write_text(path.read_text(), encoding="utf-16")
    assert len(tuning.read(path).entries) == 5


@pytest.mark.parametrize(
    "spoil",
    [
        lambda entry: entry.update(kind="convolution"),
        lambda entry: entry.update(kind=["rows"]),
        lambda entry: entry.pop("policy"),
        lambda entry: entry["key"].update(colour="red"),
        lambda entry: entry["policy"].update(keys=[64]),
        lambda entry: entry["policy"].update(engine_name="rubin"),
        lambda entry: entry["policy"].update(stages=40),
    ],
    ids=["kind", "list", "no policy", "field", "type", "engine", "too large"],
)
def test_an_unusable_entry_is_skipped_with_one_warning(spoil, tmp_path):
    document = copy.deepcopy(FORMAT_1)
    spoil(document["devices"]["cpu"][0])
    path = saved(tmp_path, document)
    default = record_of(attend, Q).tiles
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            with tilemax.use_tuning(path):
                assert record_of(attend, Q).tiles == default
                assert record_of(tilemax.softmax, X).tiles.cluster == 4
    (warning,) = caught
    assert str(path) in str(warning.message) and warning.filename == __file__


def test_recording_replaces_one_entry_and_keeps_the_rest(tmp_path):
    document = copy.deepcopy(FORMAT_1)
    document["devices"]["NVIDIA B200"] = copy.deepcopy(document["devices"]["cpu"])
    document["devices"]["cpu"].insert(0, {"kind": "from a later release"})
    path = saved(tmp_path, document)
    path.chmod(0o640)
    (link := tmp_path / "link.json").symlink_to(path)
    with tilemax.use_backend("interpret"):
        (key,) = selections(tilemax.softmax, X)
    tuning.record(link, {key: RowPolicy(64, 2, 16)})
    entries = document["devices"]["cpu"]
    entries.append(entries.pop(4) | {"policy": {"values": 64, "warpgroups": 2, "cluster": 16}})
    assert json.loads(path.read_text()) == document
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640


def test_a_write_that_fails_leaves_the_old_file(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(ValueError, match="No space left"):
        tuning.record(path, {})
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]
