import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import tunix_like as tl
from tunix_like.rewards import neural

PYTHON = os.environ.get("TUNIX_LIKE_COMET_PYTHON")
SEGMENTS = [
    {"src": "a cat", "mt": "eine katze", "ref": "die katze"},
    {"src": "two big dogs", "mt": "zwei", "ref": "zwei grosse hunde"},
]


@pytest.mark.parity
@pytest.mark.skipif(not PYTHON, reason="TUNIX_LIKE_COMET_PYTHON is not set")
def test_workers_give_what_the_makers_code_gives_on_random_checkpoints(tmp_path):
    subprocess.run(
        [PYTHON, Path(__file__).with_name("neural_checkpoints.py"), tmp_path, json.dumps(SEGMENTS)],
        check=True,
    )
    columns = {
        name: [one[key] for one in SEGMENTS]
        for name, key in {"completions": "mt", "source": "src", "answer": "ref"}.items()
    }
    expected = json.loads((tmp_path / "expected.json").read_text())
    assert len({round(value, 5) for scores in expected.values() for value in scores}) == 12
    for case, scores in expected.items():
        name, folder = case.split()[0], str(tmp_path / case.split()[0].removesuffix("_qe"))
        options = (
            {"tokenizer": folder} if "metricx" in name else {"use_reference": "without" not in case}
        )
        assert tl.scorer(name, python=PYTHON, model=folder, **options)(**columns) == pytest.approx(
            scores, abs=1e-4
        ), case


def test_an_interpreter_without_the_package_is_a_clear_error():
    with pytest.raises(tl.UserError, match=r"could not start.*No module named 'comet'"):
        tl.scorer("cometkiwi", python=sys.executable)


class CountingWorker:
    """A fake metric's process: a segment scores the words that it shares with its reference."""

    def __init__(self, *args, **options):
        pass

    def start(self):
        pass

    def ask(self, segments):
        return [
            float(len(set(one["mt"].split()) & set(one.get("ref", one["src"]).split())))
            for one in segments
        ]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("comet", [1, 0, 2, None, 0]),
        ("cometkiwi", [1, 0, 1, 1, 0]),
        ("metricx", [-1, -25, -1, None, -25]),
    ],
)
def test_neural_scorers_read_only_the_answer_and_each_reference(monkeypatch, name, expected):
    monkeypatch.setattr(neural, "Worker", CountingWorker)
    scorer = tl.scorer(name)
    scores = scorer(
        completions=["<think>a b c </think>a", "<think>a b", "a b", "a b", "a b"],
        source=["a c"] * 5,
        answer=["a b c", "a b c", ["a", "a b"], None, "a b"],
        prefill=["", "", "", "", "<think>"],
    )
    assert scores == expected
    with pytest.raises(tl.UserError, match="'source'"):
        scorer.check_row({"source": None, "answer": "a"})
