from xml.etree import ElementTree

import jax
import numpy as np
import pytest

from tilemax import masks


def test_rows_are_queries():
    with jax.numpy_dtype_promotion("strict"):
        picture = masks.show(
            masks.causal() | masks.from_function(lambda ix: ix.kv == 3 + ix.batch[0]), 2, 4
        )
    assert picture == repr(picture) == "■ · · ■\n■ ■ · ■"


def test_it_shows_the_first_sequence_and_head():
    visible = np.zeros((2, 3, 2, 2, 2), bool)
    visible[0, 0, 0, 1] = True
    assert masks.show(visible, 2, 2) == "· ·\n■ ■"


def test_a_long_mask_is_summarised():
    *rows, note = masks.show(masks.causal(), 1000, 1000).splitlines()
    assert note == "(a cell is 16 x 16 tokens)"
    assert [row.split() for row in rows] == [
        ["■"] * i + ["□"] + ["·"] * (62 - i) for i in range(63)
    ]


def test_a_ragged_last_cell_counts_only_real_tokens():
    assert set(masks.show(masks.prefix(65), 1, 65).splitlines()[0]) == {"■", " "}


def test_a_notebook_gets_an_image():
    squares = list(ElementTree.fromstring(masks.show(masks.causal(), 2, 3)._repr_svg_()))
    colours = [square.get("fill") for square in squares]
    assert [colour == colours[0] for colour in colours] == [True, False, False, True, True, False]


def test_lengths_must_fit_the_mask():
    with pytest.raises(ValueError, match=r"q_ids has shape \(1, 4\), which does not fit q_len 8"):
        masks.show(masks.segments([[0, 0, 1, 1]]), 8, 8)
    with pytest.raises(ValueError, match="at least 1, got 0 and 8"):
        masks.show(masks.causal(), 0, 8)
