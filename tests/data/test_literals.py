"""Values as Python and NumPy print them."""

import csv
import random

import numpy as np
import pytest

import tunix_like as tl
from tunix_like.data.readers.literals import literal_of


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("['Paris' 'paris']", ["Paris", "paris"]),
        ("[ 1 -2\n  3]", [1, -2, 3]),
        ("[1.  2.5 1.e-05]", [1.0, 2.5, 1e-5]),
        ("[[ True False]\n [False  True]]", [[True, False], [False, True]]),
        (
            "{'text': array(['a', \"it's\"],\n dtype=object), 'at': array([3], dtype=int32)}",
            {"text": ["a", "it's"], "at": [3]},
        ),
        ("[list([1]) list([2, 3])]", [[1], [2, 3]]),
        ("[np.int64(3), None, ('a',), 'x ... y']", [3, None, ["a"], "x ... y"]),
        ("array([], shape=(0, 2), dtype='<U1')", []),
    ],
)
def test_printed_values_are_read(text, value):
    assert literal_of(text) == value


@pytest.mark.parametrize(
    "text",
    [
        "[0 1 ... 8 9]",
        "[1, 2 3]",
        "[1 2, 3]",
        "[1 - 2]",
        "[1-2]",
        "[1,000]",
        "['a''b']",
        "[a b]",
        "[1",
        "[1] 2",
        "",
        "{1}",
        "[len('a')]",
        "[" * 999,
    ],
)
def test_other_and_ambiguous_texts_are_refused(text):
    with pytest.raises(ValueError, match=r"^(It|Some)"):
        literal_of(text)


def test_random_strings_come_back_from_lists_and_arrays():
    rng = random.Random(0)
    for _ in range(200):
        texts = [
            "".join(rng.choices("ab '\"\\\n\t,[]{}é.", k=rng.randrange(30)))
            for _ in range(rng.randrange(6))
        ]
        array = np.array(texts, dtype=object)
        assert literal_of(str(texts)) == literal_of(str(array)) == literal_of(repr(array)) == texts


def test_messages_in_a_csv_that_datasets_wrote(tmp_path):
    def read(messages):
        with (tmp_path / "chats.csv").open("w", newline="") as file:
            csv.writer(file).writerows([["messages"], [str(np.array(messages))]])
        return tl.data.read(tmp_path / "chats.csv")[0]["messages"]

    messages = [{"role": "user", "content": "it's q"}, {"role": "assistant", "content": 'a "b"\nc'}]
    assert read(messages) == messages
    with pytest.raises(tl.UserError, match=r"left out for '\.\.\.'.*JSON lines or Parquet"):
        read(messages * 501)
