import pytest

from tunix_like.rewards.answers import exact_match, gsm8k, last_number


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
