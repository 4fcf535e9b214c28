import os
import subprocess
import sys

import optax
import pytest

from tunix_like.training import digests

SOURCE = """
import argparse, functools, re, tempfile
from dataclasses import dataclass

THRESHOLD = 0.5
WEIGHTS = {"a": 1.0, "b": 2.0}
PATTERN = re.compile("[0-9]+")
KINDS = {"x", "y", "z"}
SCRATCH = tempfile.mktemp()
arguments = argparse.Namespace(bonus=3, max_steps=10)
calls = 0


@functools.cache
def helper(text):
    return len(text) + 1


@dataclass
class Judge:
    strictness: int

    def rate(self, text):
        return self.strictness * 7


def make(scale):
    judge = Judge(4)

    def reward(completions, floor=0):
        global calls
        calls += 1
        print(SCRATCH)
        keep = lambda text: PATTERN.match(text) and text in KINDS or text in {"p", "q"}
        return [
            scale * helper(text) * WEIGHTS["a"] + arguments.bonus + judge.rate(text) > THRESHOLD
            for text in completions
            if keep(text)
        ]

    return reward


reward = make(2)
"""


def digest(source):
    namespace = {"__name__": "__main__", "__file__": "script.py"}
    exec(compile(source, "script.py", "exec"), namespace)
    return digests.of_code({"reward": namespace["reward"]})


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
        ("PATTERN.match", "PATTERN.search"),
    ],
)
def test_a_change_to_what_a_function_does_changes_its_digests(old, new):
    assert old in SOURCE
    assert digest(SOURCE.replace(old, new)) != digest(SOURCE)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("        global calls\n", '        """Says what it does."""\n\n        global calls  # a comment\n'),
        ("import argparse", "\n\n\nUNUSED = 3\nimport argparse"),
        ("max_steps=10", "max_steps=20"),
        ("calls = 0", "calls = 5"),
        ("len(text) + 1", "(\n        len(text)\n        + 1\n    )"),
    ],
)
def test_a_change_to_anything_else_does_not(old, new):
    assert old in SOURCE
    assert digest(SOURCE.replace(old, new)) == digest(SOURCE)


def test_another_process_gives_the_same_digests(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        f"{SOURCE}\nfrom tunix_like.training import digests\nprint(digests.of_code({{'reward': reward}}))"
    )
    outputs = [
        subprocess.check_output([sys.executable, script], env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12"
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
    first, second = ([str(digests.of_code({"optimizer": make()})) for make in makers] for _ in range(2))
    assert first == second and len(set(first)) == len(makers)
