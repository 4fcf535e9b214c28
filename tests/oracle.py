"""Reads the files of values that other libraries computed."""

import json
from pathlib import Path

import numpy as np
import pytest

from tunix_like.objectives import reduce


def cases(file, *ops, where=lambda case: case["role"] == "reference"):
    """Parametrises a test's `case`, which gets its input arrays under "arrays"."""
    content = json.loads((Path(__file__).parent / "data/oracle" / file).read_text())
    chosen = [
        case
        | {
            "arrays": {
                name: _array(value) for name, value in content["inputs"][case["input"]].items()
            }
        }
        for case in content["cases"]
        if case["op"] in ops and where(case)
    ]
    assert chosen
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case["id"])


def _array(value):
    return (
        value
        if isinstance(value, int) or isinstance(value[0], str)
        else np.array(value, np.float32)
    )


def token_mean(values, mask):
    """Averages a loss for each token with the weights that training gives it."""
    return (reduce.sequence_sums(values, mask) * reduce.token_weights(mask)).sum()


def check(case, **got):
    assert got.keys() == case["expected"].keys()
    for name, expected in case["expected"].items():
        np.testing.assert_allclose(got[name], expected, **case["tolerance"], err_msg=name)
