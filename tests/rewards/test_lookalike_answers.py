"""Answers that look alike to a careless reader, and spellings of one answer that look different."""

import numpy as np
import pytest

import tunix_like as tl
from tunix_like.rewards.answers import exact_match, gsm8k, last_number
from tunix_like.rewards.symbolic import math

DIFFERENT = [
    *[
        ("4", "4t"),
        ("3", "3ab"),
        ("2", "2c"),
        ("5t", "5s"),
        ("3+4", "3+4t"),
        (r"2\pi r", r"2\pi r h"),
        ("2", "2m"),
    ],
    *[
        ("4", "4 t"),
        ("2", "2 xy"),
        ("x", "x + c"),
        (r"\frac{1}{2}b", r"\frac{1}{2}bh"),
        ("2", r"2\mathrm{i}"),
    ],
    *[(r"3 \text{ cm}", r"3 \text{ m}"), ("3 hours", "3 minutes"), (r"5^\circ C", r"5^\circ F")],
    *[
        ("BCA", "ABC"),
        ("on", "no"),
        ("east", "seat"),
        ("Amy", "May"),
        ("Amy, Bob", "May, Bob"),
        ("R - r", "r - R"),
    ],
    *[("1010_2", "1010_3"), ("10", "10_2"), ("52_{8}", "52_{9}")],
    *[
        (r"\frac{1}{2^{99}}", r"\frac{1}{2^{98}}"),
        (r"\frac{1}{2004!}", r"\frac{1}{2005!}"),
        ("e^{-900}", "0"),
    ],
    *[("(2^{-99}, 1)", "(2^{-98}, 1)"), ("x = 2^{-99}", "x = 2^{-98}")],
    *[
        ("2:30", "1:15"),
        ("8:00", "4:00"),
        (r"4:30 \text{ a.m.}", r"4:30 \text{ p.m.}"),
        ("1:2:3", "1:3:2"),
    ],
    *[
        (r"\{1,2\}", "(1,2)"),
        (r"\{3,2,1\}", "(1,2,3)"),
        ("(1,2)", "(2,1)"),
        ("2, 1", "(1,2)"),
        ("[1,2]", "(1,2)"),
    ],
    *[
        ("[1,2)", "(1,2]"),
        ("x=1, y=2", "x=2, y=1"),
        ("y=1, x=2", "(1,2)"),
        (r"\langle 1,2 \rangle", "1.2"),
    ],
    *[("x^2+1=0", "x^2+2=0"), ("x=3", "y=3"), ("x>3", r"x \ge 3"), ("x>3", "3")],
    (r"\begin{pmatrix}1\\2\end{pmatrix}", r"\begin{pmatrix}2\\1\end{pmatrix}"),
    (r"\begin{pmatrix}1\\2\end{pmatrix}", r"\begin{pmatrix}1&2\end{pmatrix}"),
    *[
        ("A", "B"),
        ("A, B", "B"),
        (r"\sin 30^\circ", r"\sin 30"),
        (r"0.5\%", r"50\%"),
        (r"5 \text{ million}", "5"),
    ],
]
EQUAL = [
    *[
        ("pi/2", r"\pi/2"),
        ("2*pi", r"2\pi"),
        ("sin(x)", r"\sin x"),
        ("ln(2)", r"\ln 2"),
        ("sqrt(2)", r"\sqrt{2}"),
    ],
    *[
        ("4", r"4 \text{ cm}"),
        ("18", "18 dollars"),
        ("3", "3 m"),
        ("5", "5kg"),
        ("864", r"864 \mbox{ inches}^2"),
    ],
    *[
        (r"3\text{ cm}", "3 centimeters"),
        (r"2\pi", r"2\pi \text{ square units}"),
        ("60", r"60 \mathrm{~km/h}"),
    ],
    *[
        (r"\sqrt{8}", r"2\sqrt{2} \text{ cm}"),
        ("12", r"12^{\text{th}}"),
        ("5", r"5^\circ C"),
        ("90", r"90^\circ"),
    ],
    *[
        ("4t", r"t \cdot 4"),
        ("xy", "yx"),
        ("ab", r"a \cdot b"),
        ("2ab", "2ba"),
        ("R + r", "r + R"),
        ("i^2", "-1"),
    ],
    *[("no", r"\text{No}"), ("ABC", r"\text{ABC}"), ("B", r"\text{(B)}"), ("52_8", "52_{8}")],
    *[
        (r"\frac{1}{2^{99}}", "2^{-99}"),
        (r"\sqrt{2}+\sqrt{3}", r"\sqrt{5+2\sqrt{6}}"),
        (r"\ln 6 - \ln 2 - \ln 3", "0"),
    ],
    *[
        (r"4:30 \text{ p.m.}", r"\text{4:30 PM}"),
        ("16:30", "4:30 pm"),
        ("09:05", "9:05"),
        ("1:2:3", "2:4:6"),
    ],
    *[
        (r"\{1,2\}", "2, 1"),
        ("1, 2", "(1,2)"),
        ("y=2, x=1", "(1,2)"),
        ("y=2, x=1", "x=1, y=2"),
        ("x>3", r"(3,\infty)"),
    ],
    *[
        (r"\langle 1,2 \rangle", "(1,2)"),
        ("x^2+1=0", "2x^2=-2"),
        ("y=2x+3", "2x-y+3=0"),
        (r"\sin 30^\circ", "1/2"),
    ],
    *[
        (r"50 \text{ percent}", "0.5"),
        (r"3 \text{ or } 4", "4, 3"),
        (r"\infty", r"+\infty"),
        ("x=1, x=2", "2, 1"),
    ],
]


@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [(*pair, 0) for pair in DIFFERENT] + [(*pair, 1) for pair in EQUAL],
)
def test_math_tells_answers_apart_whichever_is_the_gold(one, other, expected):
    for text, gold in ((one, other), (other, one)):
        assert (
            math([rf"\boxed{{{text}}}", f"The answer is ${text}$."], [gold, gold]) == [expected] * 2
        ), (text, gold)


@pytest.mark.parametrize(
    ("text", "gold", "expected"),
    [
        (r"\boxed{3 \text{ or more}}", "3", 0),
        (r"\boxed{3 \text{ and a half}}", "3", 0),
        (r"\boxed{\{x | x > 2\}}", "2", 0),
        (r"\boxed{5 \text{ ft } 3 \text{ in}}", "5", 0),
        (r"\boxed{\text{18 dollars}}", "18", 1),
        (r"\boxed{18 \quad \text{(grams of CO2 and water)}}", "18", 1),
        ("It costs $5 for 2 eggs and $18 for more.", "18", 1),
        (r"\boxed{3 4}", "7", 0),
        (r"\boxed{2, 1}", "x=1, y=2", 0),
        (r"\boxed{2:30 \text{ or } 1:15}", "1:15", 0),
        (r"\boxed{\frac{9}{16}}", "9:16", 1),
        ("The answer is 3ab", "3", 0),
        ("The answer is 10_2", "10", 0),
        ("The answer is 18 dollars.", "18", 1),
        ("She leaves at 2:30.", "2:30", 1),
        ("#### The answer is 18", "18", 1),
        ("#### <answer>18</answer>", "18", 1),
        ("\\boxed{18}\n\nQuestion: And then?\n\\boxed{20}", "18", 1),
    ],
)
def test_math_reads_the_whole_result(text, gold, expected):
    assert math([text], [gold]) == [expected]


@pytest.mark.parametrize(
    ("text", "paid"),
    [
        ("#### 18\n\nQuestion: And 2 more?\n#### 20", 18),
        ("Question: How many?\n#### 18\n**Problem:** And 2 more?\n#### 20", 18),
        ("#### The answer is 18", 18),
        ("#### **Final answer:** $18", 18),
        ("#### <answer>18</answer>", 18),
        ("#### 18\n#### 18.0", 18),
        ("#### Answer\n20 - 2 = 18\n#### 18", 18),
        ("#### 18\n#### 20", None),
        ("#### 18 #### The answer is 20", None),
        ("#### 18 eggs, or maybe 20", None),
        ("#### The answer is 18 (or 20)", None),
        ("#### The answer is not 18", None),
        ("#### <answer>18</answer><answer>20</answer>", None),
    ],
)
def test_gsm8k_pays_for_one_result_at_most(text, paid):
    assert gsm8k([text, text], [18, 20]) == [paid == 18, paid == 20]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[
            ("答案是3万", 30_000),
            ("3千万元", 3 * 10**7),
            ("3 lakh", 300_000),
            ("2 crores", 2 * 10**7),
            ("5 bn", 5 * 10**9),
        ],
        *[
            ("$5bn", 5 * 10**9),
            ("5 millions", 5 * 10**6),
            ("3 hundred thousand", 300_000),
            ("3千克", 3),
        ],
        *[
            ("18 grams of CO2", 18),
            ("24 m2", 24),
            ("24m2", 24),
            ("7 (see H2O)", 7),
            (r"7 g of $\text{CO}_2$", 7),
        ],
        *[
            ("<h1>18</h1>", 18),
            ("9 in v1.5", 9),
            ("USD72", 72),
            ("3x4", 4),
            (r"3\times4", 4),
            ("2 x10^3", 2000),
        ],
        *[
            ("3 100-dollar bills", 100),
            ("a 1 000-dollar bill", 1000),
            ("Step 1 250", 250),
            ("It is 3 100.", 3100),
        ],
    ],
)
def test_last_number_reads_scales_and_skips_names(text, value):
    golds = sorted({value, 2, 3, 5, 3100})
    assert last_number([text] * len(golds), golds) == [gold == value for gold in golds]


@pytest.mark.parametrize(
    "text", ["3万5千", "3 million 5 thousand", "$5m", "5 and a half", "5 tenths", "5 Millionen"]
)
def test_a_part_of_an_amount_is_not_the_amount(text):
    assert last_number([text] * 4, [3, 5, 5000, 30_000]) == [0] * 4


@pytest.mark.parametrize(
    "gold", [{"answer": "Paris", "text": "Lyon"}, '{"answer": "Paris", "value": "Lyon"}']
)
def test_a_mapping_whose_answers_disagree_is_refused(gold):
    with pytest.raises(tl.UserError, match="different answers under 'answer' and"):
        exact_match.check_row({"answer": gold})
    assert exact_match(["Paris", "Lyon"], [gold, gold]) == [None, None]


@pytest.mark.parametrize(
    "gold",
    [
        {"value": "Oslo", "aliases": ["Christiania"]},
        {"answer": "Oslo", "answers": ["Oslo", "Christiania"]},
        {"target": ["Oslo", "Christiania"], "text": None},
    ],
)
def test_a_mapping_may_add_other_names_for_its_answer(gold):
    assert exact_match(["Oslo", "Christiania", "Bergen"], [gold] * 3) == [1, 1, 0]


@pytest.mark.parametrize(
    "gold",
    [
        np.array(["Oslo", "Christiania"]),
        np.array(["Oslo", None, *["Christiania"] * 20], dtype=object),
        {"text": np.array(["Oslo", "Christiania"], dtype=object), "answer_start": np.array([1, 2])},
    ],
)
def test_a_gold_is_read_as_numpy_prints_it(gold):
    assert exact_match(["Oslo", "Christiania", "OsloChristiania"], [str(gold)] * 3) == [1, 1, 0]


@pytest.mark.parametrize("scorer", [exact_match, last_number, math])
@pytest.mark.parametrize("gold", [np.array([3, 400]), np.array([-0.5, 3.0, 400.0])])
def test_an_array_of_numbers_accepts_each_of_them(scorer, gold):
    assert scorer(["3", "400", "3400", "403"], [str(gold)] * 4) == [1, 1, 0, 0]


@pytest.mark.parametrize("gold", [np.arange(2000), np.arange(2000).astype(str)])
def test_an_array_that_numpy_cut_short_is_refused(gold):
    with pytest.raises(tl.UserError, match="left out"):
        exact_match.check_row({"answer": str(gold)})


@pytest.mark.parametrize("tag", ["reasoning", "thinking"])
def test_reasoning_in_the_tags_that_a_prompt_asks_for_is_no_answer(tag):
    completions = [
        f"<{tag}>12</{tag}><answer>none</answer>",
        f"<{tag}>So 12",
        f"<{tag}>3</{tag}><answer>12</answer>",
    ]
    assert tl.scorer("last_number")(completions=completions, answer=[12] * 3) == [0, 0, 1]
