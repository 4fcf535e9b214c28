import csv
import json
import random
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

import tunix_like as tl
from tunix_like.data.reasoning import REASONING_MARKERS
from tunix_like.rewards.answers import exact_match, gsm8k, last_number
from tunix_like.rewards.symbolic import math

# Each scorer, with the ways in which a completion may give it a result.
FORMS = {
    exact_match: ["{}", " {}\n"],
    last_number: [
        "{}",
        "With 3 left over, it is {}.",
        "So $\\boxed{{{}}}$",
        "Step 1\n\n**{}** in all\n",
    ],
    gsm8k: ["#### {}", "2 + 2 = 4\n#### {}\nThat is for 7 days.", "#### **{}**"],
    math: [
        "{}",
        "So $\\boxed{{{}}}$",
        "2 + 2 = 4\n#### {}",
        "With 3 left over, it is {}.",
        "\\boxed{{x = {}}}",
    ],
}
each_scorer = pytest.mark.parametrize("scorer", FORMS)


@pytest.mark.parametrize(
    ("gold", "text", "marked", "last"),
    [
        ("1,200", "#### 1200", 1, 1),
        ("18", "#### 18\nThat is what she makes in 7 days.", 1, 0),
        (18, "#### 180", 0, 0),
        ("9 * 2 = <<9*2=18>>18\n#### 18", "It is $18.00.", 0, 1),
        ("#### -3", "#### -$3", 1, 1),
        (3, "10-3", 0, 1),
        (-3, "so x = -3", 0, 1),
        (0.5, "about .5", 0, 1),
        (3, "1,2,3", 0, 1),
        (2, "#### Step 2\n", 0, 1),
        (7, "#### **7**", 1, 1),
        (0, "", 0, 0),
        (None, "4", None, None),
    ],
)
def test_numbers(gold, text, marked, last):
    assert (gsm8k([text], [gold]), last_number([text], [gold])) == ([marked], [last])


def test_exact_match_ignores_only_white_space_at_the_ends():
    assert exact_match([" 007\n", "7", "Yes", "12"], ["007", "007", "yes", 12]) == [1, 0, 0, 1]


@pytest.mark.parametrize(
    ("text", "gold", "expected"),
    [
        ("4", "3/4", 0),
        ("1/4", r"\frac{3}{4}", 0),
        ("0.75", "3/4", 1),
        (r"\boxed{12{,}000}", "12000", 1),
        ("5", "1E-05", 0),
        ("0.00001", "1E-05", 1),
        ("200", "1 200", 0),
        ("1200", "1 200", 1),
        ("2,5", 5, 0),
        ("2,5", 2.5, 1),
        ("1.234,5", 1234.5, 1),
        ("₹1,00,000", 100000, 1),
        ("1½ cups", 1.5, 1),
        (r"\frac12", 0.5, 1),
        ("2^{10}", 1024, 1),
        ("1/3", 1 / 3, 1),
        ("0.33", "1/3", 0),
        ("0.3", 0.1 + 0.2, 1),
        (str(10**20 + 1), 10**20, 0),
        ("1.5 million", 1500000, 1),
        ("5 million", 5, 0),
        ("50%", 50, 1),
        ("50%", 0.5, 1),
        ("0.5%", "50%", 0),
        ("答案是-5。", -5, 1),
        (r"x \approx-5", -5, 1),
        ("- 5 apples", 5, 1),
        ("negative 5", 5, 0),
        ("minus 5", -5, 1),
        (r"-\left(\frac12\right)", -0.5, 1),
        (r"{1 \over 2}", 0.5, 1),
        ("12 cm^2", 12, 1),
        ("12 cm²", 2, 0),
        (r"90^\circ", 90, 1),
        ("18", "18 apples", 1),
        ("18", "x = 18", 1),
        ("18", r"18 \text{ km/h}", 1),
        ("18", "She sells 9 at $2, and 9 * 2 = 18 dollars.", 1),
        ("18", "#### Step 1\nDouble 9.\n#### Step 2\nThe answer is 18.", 1),
        ("18", r"So $\boxed{18}$, in 7 days.", 1),
        ("33", "033", 1),
        ("0", 0, 1),
        ("1/0", 0, 0),
    ],
)
def test_last_number_compares_values(text, gold, expected):
    assert last_number([text], [gold]) == [expected]


@pytest.mark.parametrize(
    "text",
    [
        *[
            r"\sqrt{2}",
            "√2",
            "sqrt(2)",
            "x^2",
            "3²",
            "x_2",
            r"2\pi",
            r"2\sqrt{x}",
            r"\frac{\pi}{2}",
            r"\frac{2}{x}",
        ],
        *[
            "e^{x+2}",
            "x/2",
            "1:2",
            "1.1.2",
            "2k",
            r"0.\overline{2}",
            r"\pm 2",
            "1/2",
            "-2",
            "2e3",
            "5**2",
        ],
        *["-(2)", "(1)/(2)", "1÷2"],
    ],
)
def test_a_part_of_an_expression_is_not_the_answer(text):
    for scorer, forms in FORMS.items():
        assert scorer([form.format(text) for form in forms], [2] * len(forms)) == [0] * len(
            forms
        ), scorer


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("#### 3/4", 0),
        ("#### 3 + 4", 0),
        ("#### 3 or 4", 0),
        ("#### 3, 4", 0),
        ("#### 3\n#### 3/0", 0),
        ("#### 1. Add\n1 + 6\n#### 3. Conclude\nIt is 7.", 0),
        ("#### 1. Add\n1 + 2\n#### 3", 1),
        ("#### 3. That is all.", 1),
        (r"#### $\boxed{3}$", 1),
    ],
)
def test_gsm8k_reads_all_of_the_marked_result(text, expected):
    assert gsm8k([text], [3]) == [expected]


@pytest.mark.parametrize(
    ("text", "gold", "expected"),
    [
        ("27", 27.0, 1),
        ("27", "27.0", 1),
        ("27", np.float32(27), 1),
        ("It is 27", 27, 0),
        ("€5", "$5", 0),
        ("Oslo", ["Oslo", "Christiania"], 1),
        ("Christiania", np.array(["Oslo", "Christiania"]), 1),
        ("Bergen", ["Oslo", "Christiania"], 0),
        ("Oslo", {"target": ["Oslo"]}, 1),
        ("Oslo", {"text": ["Oslo"], "answer_start": [17]}, 1),
        ("17", {"text": ["Oslo"], "answer_start": [17]}, 0),
        ("Oslo", '["Oslo", "Christiania"]', 1),
        ("Oslo", "['Oslo', 'Christiania']", 1),
        ("Oslo", '{"target": ["Oslo"]}', 1),
        ('["a", "b"]', '["a", "b"]', 1),
        ("a", ['["a", "b"]'], 0),
        ("1", "[1, 2]", 0),
        ('{"city": "Oslo"}', '{"city": "Oslo"}', 1),
        ("true", True, 1),
        ("1", True, 0),
        ("cafe\u0301", "café", 1),
        ("Oslo", "<think>The capital.</think>Oslo", 1),
    ],
)
def test_exact_match_reads_the_gold(text, gold, expected):
    assert exact_match([text], [gold]) == [expected]


@pytest.mark.parametrize(
    "gold",
    [
        r"\$7.40",
        "1e-05",
        "1e16",
        1e-05,
        1e16,
        ["2,5"],
        "(x+1)^2",
        r"\sqrt{2}",
        "[0, 1)",
        "Evelyn",
        "3 or 4",
        "是",
    ],
)
def test_a_gold_earns_full_marks_under_math(gold):
    text = gold[0] if isinstance(gold, list) else str(gold)
    assert math([text, rf"So $\boxed{{{text}}}$.", "17"], [gold] * 3) == [1, 1, 0]


@pytest.mark.parametrize(
    ("text", "gold", "expected"),
    [
        (r"\boxed{5} and \boxed{2}", "2,5", 1),
        (r"\boxed{3} or \boxed{5}", 5, 0),
        (r"First \boxed{3}. No, it is \boxed{5}.", 5, 1),
        (r"\boxed{0.0000001}", "2^{-30}", 0),
        ("$(0.0000001, 1)$", "(0.0000002, 1)", 0),
        ("$(0.5, 200)$", r"(\frac12,200)", 1),
        (r"\boxed{(1, 200)}", "(1,200)", 1),
        (r"\boxed{\frac{\sqrt{16}}{8}}", 0.5, 1),
        (r"\boxed{m + 1}", "m^2 + 1", 0),
        (r"\boxed{1 + 2k}", "2k+1", 1),
        (r"\boxed{0.5x}", r"\frac{1}{2}x", 1),
        (r"\boxed{0.00001}", "x = 1e-5", 1),
        (r"\boxed{silent}", "listen", 0),
        (r"\boxed{\text{Evelyn}}", "Evelyn", 1),
        (r"\boxed{18}", "18 wombats", 1),
        (r"\boxed{2\sqrt{2}}", r"Hence it is $\sqrt{8}$.", 1),
        (
            r"\boxed{\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}}",
            r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}",
            1,
        ),
        ("The answer is 1/2 + 1/4", 0.75, 1),
        ("答案是5。", 5, 1),
        ("90", "90°", 1),
        (r"So it is 2\pi.", r"2\pi", 1),
        (r"\boxed{}", 0, 0),
        ("3", r"\frac{3}{", None),
    ],
)
def test_math_compares_expressions(text, gold, expected):
    assert math([text], [gold]) == [expected]


@each_scorer
@pytest.mark.parametrize("gold", [None, "", " \n", float("nan"), [], [None, ""], {"target": []}])
def test_a_missing_gold_is_unscored(scorer, gold):
    assert scorer(["", "nan"], [gold, gold]) == [None, None]


@pytest.mark.parametrize("scorer", [last_number, gsm8k])
@pytest.mark.parametrize(
    "gold",
    [
        *[
            "2,5",
            "2, 5",
            "2 or 5",
            "(2, 5)",
            "[2, 5]",
            "2-5",
            "x = 2, y = 5",
            "2:05",
            "2024-01-05",
            "5k",
            "5x",
            "5!",
        ],
        *[
            r"\sqrt{5}",
            r"5\pi",
            "x^5",
            "x > 5",
            "x + 5",
            "H5",
            "5/0",
            "five",
            "5 feet 5 inches",
            "1e99999999",
        ],
        *["5 and a half", "less than 5", "5 dozen", "$5M"],
        *[True, float("inf"), [5, "five"], [[5]], {"result": 5}, b"5", "<think>5"],
    ],
)
def test_a_gold_that_is_no_clear_number_is_refused_beforehand_and_unscored_later(scorer, gold):
    with pytest.raises(tl.UserError, match="answer"):
        scorer.check_row({"answer": gold})
    assert scorer(["#### 5", "#### 5"], [gold, 5]) == [None, 1]


@each_scorer
@pytest.mark.parametrize(("opening", "closing"), REASONING_MARKERS)
def test_only_the_answer_counts_and_not_the_reasoning(scorer, opening, closing):
    right, wrong = (FORMS[scorer][0].format(number) for number in (12, 13))
    cases = [
        ("", f"{opening}{right}{closing}I can't tell.", 0),
        ("", f"{opening}{right}{closing}", 0),
        ("", f"{opening}{right}", 0),
        (opening, right, 0),
        ("", f"{right}{closing}{wrong}", 0),
        ("", f"{opening}3 * 4 = 12{closing}{right}", 1),
        (opening, f"\\boxed{{13}} {wrong}{closing}{right}", 1),
    ]
    prefill, texts, expected = zip(*cases, strict=True)
    assert scorer(texts, [12] * len(cases), prefill) == list(expected)


def spellings(value: Fraction) -> list[str]:
    """Many ways to write `value`, made with Python's own formatting."""
    size = abs(value)
    top, bottom = size.numerator, size.denominator
    texts = [f"{top}/{bottom}", f"{3 * top} / {3 * bottom}", rf"\frac{{{top}}}{{{bottom}}}"]
    texts.append(rf"\dfrac{{{2 * top}}}{{{2 * bottom}}}")
    if top > bottom > 1 and top % bottom < 100:
        texts += [
            f"{top // bottom} {top % bottom}/{bottom}",
            rf"{top // bottom}\frac{{{top % bottom}}}{{{bottom}}}",
        ]
    if 10**30 % bottom == 0:
        decimal = Decimal(top) / Decimal(bottom)
        plain, grouped = f"{decimal:f}", f"{decimal:,f}"
        mantissa, exponent = f"{decimal:e}".split("e")
        raised = str(int(exponent)).translate(str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"))
        texts += [
            plain,
            plain + ("0" if "." in plain else ".00"),
            f"{decimal * 100:f}%",
            rf"{decimal * 100:f}\%",
        ]
        texts += [
            grouped.replace(",", separator)
            for separator in (",", "{,}", r",\!", r"\,", " ", "\u202f", "_")
        ]
        texts += [f"{decimal:e}", f"{mantissa}E{int(exponent):+03d}", f"{mantissa}×10{raised}"]
        texts += [rf"{mantissa} \times 10^{{{int(exponent)}}}", f"{mantissa}*10^{int(exponent)}"]
        texts += [f"${grouped}", rf"\${plain}"]
    signs = ["-", "\u2212"] if value < 0 else ["", "", "+"]
    return [sign + text for sign in signs for text in texts]


def random_value(rng: random.Random) -> Fraction:
    top = rng.choice([-1, 1, 1]) * rng.randrange(1, 10 ** rng.randint(1, 8))
    return Fraction(top, rng.choice([1, 1, 1, 2, 3, 4, 7, 8, 100, 10**9])) * rng.choice(
        [1, 1, 1, 10**12]
    )


def near_misses(value: Fraction) -> list[Fraction]:
    """Other values, most of which a careless reader would take `value` for."""
    parts = [
        value.numerator,
        value.denominator,
        int(value),
        abs(int(value)) % 1000,
        int(value) // 1000,
    ]
    others = [
        -value,
        value + 1,
        value * 10,
        value * 1000,
        1 / value,
        value * Fraction(1001, 1000),
        *parts,
    ]
    return [
        Fraction(other) for other in others if other not in (0, value, value * 100, value / 100)
    ]


@each_scorer
def test_equal_values_score_one_and_others_zero_in_any_spelling(scorer):
    rng = random.Random(0)
    for _ in range(250 if scorer is math else 1500):
        value = random_value(rng)
        gold = rng.choice(spellings(value))
        gold = rng.choice(
            [
                gold,
                gold,
                [gold],
                [str(abs(value) * 7 + 5), gold],
                {"target": [gold]},
                json.dumps([gold]),
            ]
        )
        form = rng.choice(FORMS[scorer])
        texts = [
            form.format(rng.choice(spellings(one)))
            for one in (value, rng.choice(near_misses(value)))
        ]
        assert scorer(texts, [gold, gold]) == [1, 0], (texts, gold)


@each_scorer
def test_long_repetitive_completions_are_scored(scorer):
    """A pattern that took quadratic time would need minutes for each of these."""
    pieces = [
        "9",
        "1,",
        "111,",
        "111 ",
        "1.",
        "1/",
        "-",
        " ",
        "$",
        "#### ",
        r"\boxed{",
        r"\frac{1",
        "<think>",
        "9^",
        "²",
    ]
    texts = [piece * (60_000 // len(piece)) + "9" for piece in pieces]
    if scorer is math:
        texts = [text + r"\boxed{9}" for text in texts]
    assert scorer(texts, [5] * len(texts)) == [0] * len(texts)
    assert exact_match(texts[:4], texts[:4]) == [1] * 4


def test_the_golds_of_real_data_sets_earn_full_marks(shared):
    solutions = [row["answer"] for row in tl.data.read(shared / "data/gsm8k/test.jsonl")]
    verl = [row["answer"] for row in tl.data.read(shared / "data/gsm8k/verl_test.parquet")]
    for scorer in (last_number, gsm8k, math):
        assert scorer(solutions, verl) == scorer(solutions, solutions) == [1] * 1319
    with (shared / "data/classification/banking_test.csv").open() as file:
        labels = [row["category"] for row in csv.DictReader(file)]
    assert exact_match(labels, labels) == [1] * 60
