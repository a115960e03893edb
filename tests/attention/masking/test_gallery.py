"""The entries of docs/gallery.md, taken from the page itself."""

import dataclasses
import functools
import pathlib
import re

import jax
import numpy as np
import pytest

import tilemax
from bench import sass
from tests.helpers.attention import Case, bf16, normal, qkv
from tilemax import masks, reference

PAGE = (pathlib.Path(__file__).parents[3] / "docs" / "gallery.md").read_text()
SECTIONS = {
    re.findall(r"^def (\w+)\(q, k, v", text, re.MULTILINE)[0]: text
    for text in PAGE.split("\n## ")[1:]
}


@dataclasses.dataclass
class Entry:
    trained: object = lambda length: ()  # The shapes of the float32 arrays after v, for two heads.
    options: object = lambda length: {}
    batch: tuple = (1,)


ENTRIES = {
    "gemma2": Entry(options=lambda n: {"window": n // 2}),
    "gpt_oss": Entry(trained=lambda n: [(2,)]),
    "packed_documents": Entry(
        options=lambda n: {"ids": np.int32([np.searchsorted([9, n // 2, n - 7], range(n))[::-1]])}
    ),
    "prefix_lm": Entry(options=lambda n: {"prompt_lengths": np.int32([n // 2])}),
    "alibi": Entry(),
    "t5_bias": Entry(trained=lambda n: [(2, 32)]),
    "chunked": Entry(options=lambda n: {"size": n // 3}),
    "neighbourhood": Entry(options=lambda n: {"width": 20}),
    "pair_bias": Entry(
        trained=lambda n: [(1, 2, n, n)],
        options=lambda n: {"present": normal(float, 1, 2, n) > -1},
        batch=(1, 2),
    ),
}


def page_with(attention):
    namespace = {}
    exec(
        "\n".join(re.findall(r"^```python\n(.*?)^```$", PAGE, re.MULTILINE | re.DOTALL)), namespace
    )
    namespace["attention"] = attention
    return namespace


def arrays_of(name, length, size=64):
    entry = ENTRIES[name]
    trained = (normal(np.float32, *shape) for shape in entry.trained(length))
    return *qkv(bf16, length, length, size=size, batch=entry.batch), *trained


@functools.cache
def case_of(name):
    length = 140 if name == "pair_bias" else 300
    options = ENTRIES[name].options(length)
    return Case(
        lambda attention, *arrays: page_with(attention)[name](*arrays, **options),
        *arrays_of(name, length),
    )


def test_every_entry_is_tested():
    assert list(SECTIONS) == list(ENTRIES)


@pytest.mark.slow
@pytest.mark.parametrize("name", ENTRIES)
def test_values_and_gradients(backend, name):
    case_of(name).check(backend)


@pytest.mark.parametrize("name", ENTRIES)
def test_picture(name):
    (picture,) = re.findall(r"^```text\n(.*?)\n```$", SECTIONS[name], re.MULTILINE | re.DOTALL)
    options = eval(f"dict({''.join(re.findall(r'^With `(.*?)`', SECTIONS[name], re.MULTILINE))})")
    length = len(picture.splitlines())
    used = page_with(lambda *arrays, **options: options)[name](*arrays_of(name, length), **options)
    assert (
        masks.show(
            used["variant"].logits_mask if "variant" in used else used["mask"], length, length
        )
        == picture
    )


def test_t5_buckets():
    distances = np.int32([-5, 0, 1, 15, 16, 18, 19, 32, 64, 112, 113, 127, 128, 10**6])
    buckets = page_with(reference.attention)["t5_bucket"](distances)
    np.testing.assert_array_equal(buckets, [0, 0, 1, 15, 16, 16, 17, 21, 26, 30, 31, 31, 31, 31])


@pytest.mark.compiles
@pytest.mark.parametrize("name", ENTRIES)
def test_compiles_both_ways_for_hopper(name):
    entry = page_with(functools.partial(tilemax.attention, backend="pallas"))[name]
    options = ENTRIES[name].options(2048)
    traced = {key: x for key, x in options.items() if isinstance(x, np.ndarray)}

    def both_ways(arrays, traced):
        out, vjp = jax.vjp(lambda *arrays: entry(*arrays, **options | traced), *arrays)
        return out, vjp(out)

    size = {"gpt_oss": 64, "t5_bias": 64, "pair_bias": 32}.get(name, 128)
    kernels = sass.compile_for(
        "sm_90", both_ways, arrays_of(name, 2048, size), traced, disassemble=False
    ).kernels
    assert sum("wgmma.mma_async" in kernel.ptx for kernel in kernels) >= 2, kernels
    assert [kernel for kernel in kernels if kernel.spill_bytes or kernel.serialized_wgmma] == []
