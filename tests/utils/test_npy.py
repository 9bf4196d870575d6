import ast
import gc
import sys
from pathlib import Path

import numpy as np
import pytest

from rvit_deploy import Features
from rvit_deploy.features import read_pieces
from rvit_deploy.library.retrieval import read_excerpt
from rvit_deploy.utils import load_arrays, map_array

SAMPLE = Path(__file__).parents[1] / "samples/features-v1.npz"
READERS = {
    "whole": lambda _: Features.load(SAMPLE).features,
    "pieces": lambda _: next(read_pieces(SAMPLE)).features,
    "excerpt": lambda _: read_excerpt(SAMPLE.open("rb"), [(0, 1000)], 3)[0],
    "arrays": lambda _: load_arrays(SAMPLE)["features"],
    "mapped": map_array,
}


@pytest.mark.parametrize("reader", READERS)
def test_a_file_is_read_although_something_else_is_parsed_during_its_header(reader, tmp_path):
    """The collector's callback stands in for the other thread, which can run only at that point."""
    with np.load(SAMPLE) as file:
        expected = file["features"]
    np.save(tmp_path / "plain.npy", expected)
    interruptions = []

    def interrupt(phase, _):
        if sys._getframe(1).f_code is ast.parse.__code__ and len(interruptions) < 6:
            interruptions.append(ast.parse("1"))

    thresholds = gc.get_threshold()
    gc.callbacks.append(interrupt)
    gc.set_threshold(1)
    try:
        found = READERS[reader](tmp_path / "plain.npy")
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(interrupt)
    np.testing.assert_array_equal(found, expected)
