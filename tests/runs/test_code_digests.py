import os
import subprocess
import sys
import tempfile
from pathlib import Path

import optax
import pytest

from tunix_like.runs import code_digests

SOURCE = """
import argparse, functools, os, re, string, tempfile, time, uuid
from dataclasses import dataclass

THRESHOLD = 0.5
WEIGHTS = {"a": 1.0, "b": 2.0}
PATTERN = re.compile("[0-9]+")
KINDS = {"x", "y", "z"}
SCRATCH = tempfile.mktemp()
arguments = argparse.Namespace(bonus=3, weight=1, max_steps=10)
settings = {"scale": 1, "max_steps": 5}
STARTED, RUN = time.time(), uuid.uuid4().hex
LOG = f"samples_{RUN}.txt"
HEADERS = {"Authorization": "Bearer " + os.environ.get("JUDGE_API_KEY", "")}
WORDS = "|".join({"one", "two", "three"})
PROMPT = string.Template("Rate $text")
TAG, GOLDS, JUDGE = "/think", "/data/first/gold_a.json", "http://127.0.0.1:8000/v1"
combine = max
find = re.compile("[a-z]").findall
calls = 0


@functools.cache
def helper(text):
    return len(text) + 1


@dataclass
class Judge:
    strictness: int
    _BONUS = 1

    def __post_init__(self):
        self.began = time.monotonic()

    @functools.cached_property
    def base(self):
        return 11

    def rate(self, text):
        from late_helper import score

        length_weight = float(os.environ.get("LENGTH_WEIGHT", 0))
        return self.strictness * 7 + self._BONUS + score(text) + length_weight


def weigh(options):
    return options.weight * settings["scale"]


def make(scale):
    judge = Judge(4)

    def reward(completions, floor=0):
        global calls
        calls += 1
        print(SCRATCH, STARTED, LOG, HEADERS, WORDS, PROMPT, TAG, GOLDS, JUDGE)
        print(combine, find, weigh(arguments))
        keep = lambda text: PATTERN.match(text) and text in KINDS or text in {"p", "q"}
        return [
            scale * helper(text) * WEIGHTS["a"] + arguments.bonus + judge.rate(text) > THRESHOLD
            for text in completions
            if keep(text)
        ]

    return reward


reward = make(2)
"""


@pytest.fixture
def digest(tmp_path, monkeypatch):
    def of(source, helper="def score(text): return 1"):
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        (folder / "script.py").write_text(source)
        (folder / "late_helper.py").write_text(helper)
        monkeypatch.syspath_prepend(folder)
        namespace = {"__name__": "__main__"}
        exec(compile(source, folder / "script.py", "exec"), namespace)
        return code_digests.of_code({"reward": namespace["reward"]})

    return of


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("> THRESHOLD", "< THRESHOLD"),
        ("THRESHOLD = 0.5", "THRESHOLD = 0.6"),
        ('"a": 1.0', '"a": 1.5'),
        ("[0-9]+", "[0-9]*"),
        ('"x", "y"', '"x", "w"'),
        ('"p", "q"', '"p", "r"'),
        ("bonus=3", "bonus=4"),
        ("len(text) + 1", "len(text) - 1"),
        ("Judge(4)", "Judge(5)"),
        ("* 7", "* 8"),
        ("make(2)", "make(3)"),
        ("floor=0", "floor=1"),
        ("calls = 0", "calls = 5"),
        ("weight=1", "weight=2"),
        ("_BONUS = 1", "_BONUS = 2"),
        ("return 11", "return 12"),
        ("Rate $text", "Judge $text"),
        ("= max", "= min"),
        ('"/think"', '"/answer"'),
        ("gold_a", "gold_b"),
        ("[a-z]", "[A-Z]"),
        ('"scale": 1', '"scale": 2'),
        ("samples_", "others_"),
        ("PATTERN.match", "PATTERN.search"),
    ],
)
def test_a_change_to_what_a_function_does_changes_its_digests(digest, old, new):
    assert old in SOURCE
    assert digest(SOURCE.replace(old, new)) != digest(SOURCE)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            "        global calls\n",
            '        """Says what it does."""\n\n        global calls  # a comment\n',
        ),
        ("import argparse", "\n\n\nUNUSED = 3\nimport argparse"),
        ("max_steps=10", "max_steps=20"),
        ('"max_steps": 5', '"max_steps": 6'),
        ("/data/first/", "/data/second/"),
        (":8000", ":8001"),
        ("len(text) + 1", "(\n        len(text)\n        + 1\n    )"),
    ],
)
def test_a_change_to_anything_else_does_not(digest, old, new):
    assert old in SOURCE
    assert digest(SOURCE.replace(old, new)) == digest(SOURCE)


def test_a_module_or_a_variable_that_is_read_during_the_call_counts_but_a_key_does_not(
    digest, monkeypatch
):
    usual = digest(SOURCE)
    assert digest(SOURCE, helper="def score(text): return -1") != usual
    monkeypatch.setenv("JUDGE_API_KEY", "rotated")
    assert digest(SOURCE) == usual
    monkeypatch.setenv("LENGTH_WEIGHT", "2")
    assert digest(SOURCE) != usual


def test_another_process_gives_the_same_digests(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        f"{SOURCE}\n"
        "from tunix_like.runs import code_digests\n"
        "print(code_digests.of_code({'reward': reward}))"
    )
    outputs = [
        subprocess.check_output([sys.executable, script], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    ]
    assert outputs[0] == outputs[1] and b"THRESHOLD" in outputs[0]


def test_optimizers_differ_by_their_kind_their_settings_and_their_schedule():
    makers = [
        lambda: optax.adamw(1e-3),
        lambda: optax.adamw(1e-4),
        lambda: optax.adamw(1e-3, b2=0.9),
        lambda: optax.sgd(1e-3),
        lambda: optax.sgd(optax.cosine_decay_schedule(1e-3, 100)),
        lambda: optax.sgd(optax.cosine_decay_schedule(1e-3, 200)),
        lambda: optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(1e-3)),
        lambda: optax.inject_hyperparams(optax.sgd)(learning_rate=1e-3),
        lambda: optax.inject_hyperparams(optax.sgd)(learning_rate=1e-4),
        lambda: optax.MultiSteps(optax.sgd(1e-3), 2).gradient_transformation(),
        lambda: optax.MultiSteps(optax.sgd(1e-4), 2).gradient_transformation(),
    ]
    first, second = (
        [str(code_digests.of_code({"optimizer": make()})) for make in makers] for _ in range(2)
    )
    assert first == second and len(set(first)) == len(makers)
