import pytest

from tunix_like.data.reasoning import (
    REASONING_MARKERS,
    SplitCompletion,
    opened_reasoning,
    split_reasoning,
)


@pytest.mark.parametrize(("opening", "closing"), REASONING_MARKERS)
@pytest.mark.parametrize(
    ("prefill", "text", "reasoning", "answer"),
    [
        ("", " 12\n", "", " 12\n"),
        ("", "(\n3 * 4 = 12\n)\n\n12", "3 * 4 = 12", "12"),
        ("", "(3 * 4 = 12)", "3 * 4 = 12", ""),
        ("", "(3 * 4 = 12", "3 * 4 = 12", None),
        ("(\n", "3 * 4 = 12", "3 * 4 = 12", None),
        ("(\n", "3 * 4 = 12)12", "3 * 4 = 12", "12"),
        ("(\n", "(again)12", "again", "12"),
        ("", "3 * 4 = 12)12", "3 * 4 = 12", "12"),
        ("", "(a)b)c", "a\nb", "c"),
        ("", "1(a)2(b)3", "a\nb", "1\n2\n3"),
        ("", "(a)12(or is it", "a\nor is it", None),
    ],
)
def test_reasoning_and_answer_stay_apart(opening, closing, prefill, text, reasoning, answer):
    markers = str.maketrans({"(": opening, ")": closing})
    assert split_reasoning(text.translate(markers), prefill.translate(markers)) == SplitCompletion(
        reasoning, answer
    )


def test_the_name_of_gemmas_channel_is_no_part_of_the_thought():
    assert split_reasoning("<|channel>thought\n3 * 4 = 12<channel|>12") == SplitCompletion(
        "3 * 4 = 12", "12"
    )
    assert split_reasoning("<think>thought so</think>thought") == SplitCompletion(
        "thought so", "thought"
    )


def test_only_its_own_closing_marker_ends_a_thought():
    assert split_reasoning("<think>a[/THINK]12").answer is None


@pytest.mark.parametrize(
    ("tail", "opened"),
    [
        ("<|im_start|>assistant\n<think>\n", "<think>\n"),
        ("<|turn>model\n<|channel>thought\n", "<|channel>thought\n"),
        ("[/INST][THINK]", "[THINK]"),
        ("assistant\n<think>\n\n</think>\n\n", ""),
        ("<|turn>model\n<|channel>thought\n<channel|>", ""),
        ("Reason after <think><|im_end|>\n<|im_start|>assistant\n", ""),
    ],
)
def test_a_prompt_opens_a_thought_only_at_its_end(tail, opened):
    assert opened_reasoning(tail) == opened
