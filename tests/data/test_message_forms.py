"""Other names for roles, typed content parts, and a system prompt for all rows."""

import json

import grain
import pytest

import tunix_like as tl
from tunix_like.data.layouts import standardize

SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "ab"}
ANSWER = {"role": "assistant", "content": "cd"}


@pytest.mark.parametrize(
    ("user", "assistant"), [("human", "chatgpt"), ("User", "Bot"), ("prompter", "bing")]
)
def test_other_names_for_the_speakers(user, assistant):
    turns = [{"from": user, "value": "ab"}, {"from": assistant, "value": "cd"}]
    assert standardize({"conversations": turns})["messages"] == [USER, ANSWER]
    assert standardize({"conversations": json.dumps(turns)})["messages"] == [USER, ANSWER]
    turns = [{"role": user, "text": "ab"}, {"role": assistant, "text": "cd"}]
    assert standardize({"messages": turns})["messages"] == [USER, ANSWER]


def answer_of(content, **fields):
    return standardize({"messages": [USER, ANSWER | {"content": content} | fields]})["messages"][1]


@pytest.mark.parametrize(
    "content",
    [
        [{"type": "text", "value": "c"}, {"type": "text", "content": "d"}],
        [{"type": "input_text", "text": "c"}, {"type": "output_text", "text": "d", "logprobs": []}],
        [{"type": "text", "text": "cd", "thinking": "", "value": None}],
        [{"type": "refusal", "refusal": "cd"}],
        {"type": "text", "text": "cd"},
    ],
)
def test_text_parts(content):
    assert answer_of(content) == ANSWER


@pytest.mark.parametrize(
    "thought",
    [
        {"type": "thinking", "thinking": "Hm.", "signature": "x"},
        {"type": "thinking", "text": "Hm."},
        {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]},
        {"type": "reasoning", "value": "Hm."},
    ],
)
def test_a_thinking_part_is_the_messages_reasoning(thought):
    assert answer_of([thought, {"type": "text", "text": "cd"}]) == answer_of("cd", reasoning="Hm.")
    with pytest.raises(tl.UserError, match="reasoning and its parts' differ"):
        answer_of([thought], reasoning="Other.")
    with pytest.raises(tl.UserError, match="only the assistant's can"):
        standardize({"messages": [USER | {"content": [thought]}]})


@pytest.mark.parametrize("kind", ["input_image", "redacted_thinking", "tool_use"])
def test_a_part_of_another_type_is_refused(kind):
    with pytest.raises(tl.UserError, match=f"part of type '{kind}'"):
        answer_of([{"type": kind, "value": "x"}])


def with_system_prompt_in_each_way(row, tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text(json.dumps(row))
    yield tl.data.read(path, system_prompt="Be brief.")[0]
    for rows in ([row], tl.data.read(path), grain.MapDataset.source([row]).repeat()):
        yield tl.data.with_system_prompt(rows, "Be brief.")[0]
    yield tl.data.with_system_prompt(tl.data.mix([[row], [row]], [1, 2]), "Be brief.")[1]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "ab", "completion": "cd"},
        {"instruction": "ab", "output": "cd", "system": ""},
        {"messages": [USER, ANSWER]},
        {"messages": [SYSTEM | {"content": ""}, USER, ANSWER]},
        {"chosen": [USER, ANSWER], "rejected": [USER, ANSWER | {"content": "e"}]},
        {"chosen": "Human: ab\n\nAssistant: cd", "rejected": "Human: ab\n\nAssistant: e"},
    ],
)
def test_a_system_prompt_opens_a_row_of_any_layout(row, tmp_path):
    for found in with_system_prompt_in_each_way(row, tmp_path):
        assert found["prompt"] == [SYSTEM, USER]
        assert found.get("messages", [SYSTEM, USER, ANSWER]) == [SYSTEM, USER, ANSWER]


def test_a_rows_own_system_message_stays(tmp_path):
    own = SYSTEM | {"content": "Own."}
    for row in ({"prompt": "ab", "system": "Own."}, {"messages": [own, USER, ANSWER]}):
        for found in with_system_prompt_in_each_way(row, tmp_path):
            assert found["prompt"] == [own, USER]


def test_a_system_prompt_that_could_have_no_effect_is_refused():
    with pytest.raises(tl.UserError, match="Row 1: The rows are plain text"):
        tl.data.with_system_prompt([{"text": "a"}], "Be brief.")
    rows = tl.data.with_system_prompt(
        [{"text": "a"}, {"prompt": "<|im_start|>user\n"}], "Be brief."
    )
    assert rows[0] == {"text": "a"}
    with pytest.raises(tl.UserError, match="Row 2: The prompt is already formatted"):
        rows[1]
