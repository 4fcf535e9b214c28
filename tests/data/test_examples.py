import re

import pytest

import tunix_like as tl
from tests import templates, tiny
from tunix_like.data import preview
from tunix_like.data.chat.codec import ChatCodec
from tunix_like.data.chat.examples import ExampleBuilder, RowDropped
from tunix_like.data.layouts import standardize

TOOLS = [
    {
        "name": name,
        "description": "Does it.",
        "parameters": {
            "type": "object",
            "properties": {"a": {"type": "integer", "description": "A."}},
        },
    }
    for name in ("first_tool", "second_tool")
]


def chat(*texts, roles=("user", "assistant")):
    return [{"role": roles[i % len(roles)], "content": text} for i, text in enumerate(texts)]


def shown(codec, row, method="supervised", max_length=10**6):
    examples = ExampleBuilder(codec, max_length)
    return [
        preview.marked(example, examples) for example in getattr(examples, method)(standardize(row))
    ]


def trained(texts):
    return [piece for text in texts for piece in re.findall("⟦(.*?)⟧", text, re.DOTALL)]


@pytest.fixture
def codec(loaded):
    return ChatCodec(loaded[1])


@pytest.mark.parametrize("name", templates.MODELS)
def test_every_template_trains_each_answer_with_one_end_token_and_nothing_else(shared, name):
    codec, end = templates.codec(shared, name), templates.MODELS[name][2]
    messages = [{"role": "system", "content": "RULES"}, *chat("Q1", "A1", "Q2", "A2")]
    texts = shown(codec, {"messages": messages})
    thought = "<think>\n\n</think>\n\n" if name.startswith("Qwen3-") else ""
    expected = [
        f" A{i} {end}" if name.startswith("Mistral") else f"{thought}A{i}{end}" for i in (1, 2)
    ]
    assert trained(texts) == expected
    assert len(texts) == (2 if name.startswith("Qwen3") else 1)
    assert all(text.count("RULES") == 1 for text in texts)
    whole = codec.tokenizer.apply_chat_template(
        messages[1:], tokenize=False, date_string="26 Jul 2024"
    )
    assert re.sub("[⟦⟧]", "", shown(codec, {"messages": messages[1:]})[-1]) == whole.rstrip()


@pytest.mark.parametrize("name", [*templates.MODELS, "no tools in the template"])
def test_tool_calls_are_trained_once_as_objects_and_results_are_not(shared, codec, name):
    call = {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "first_tool", "arguments": '{"a": 731}'}}],
    }
    messages = [
        *chat("Q"),
        call,
        {"role": "tool", "content": "RESULT"},
        {"role": "assistant", "content": "DONE"},
    ]
    texts = shown(
        templates.codec(shared, name) if name in templates.MODELS else codec,
        {"messages": messages, "tools": TOOLS},
    )
    calling, answering = trained(texts)
    assert (
        calling.count("first_tool") == calling.count("731") == 1
        and '\\"' not in calling
        and "DONE" in answering
    )
    assert "RESULT" in texts[-1] and "RESULT" not in calling + answering
    assert "second_tool" in texts[0].partition("⟦")[0] and "null" not in texts[-1]


def test_reasoning_that_the_template_drops_later_is_trained_in_its_own_example(shared):
    messages = chat("Q1", "<think>\nR1\n</think>\n\nA1", "Q2", "<think>\nR2\n</think>\n\nA2")
    first, second = shown(templates.codec(shared, "Qwen3-0.6B"), {"messages": messages})
    assert trained([first, second]) == [f"{messages[i]['content']}<|im_end|>" for i in (1, 3)]
    assert "R1" not in second and "A1" in second


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_is_trained_under_a_template_that_has_no_place_for_it(codec, field):
    texts = shown(
        codec, {"messages": [*chat("Q"), {"role": "assistant", "content": "A", field: "Because."}]}
    )
    assert trained(texts) == ["<think>\nBecause.\n</think>\n\nA<|im_end|>"]


def test_a_prompt_that_opens_the_reasoning_leaves_one_tag(shared, codec):
    answer = "<think>\nR\n</think>\n\nA"
    thinking = templates.codec(shared, "Qwen3.5-0.8B").with_template_kwargs(
        {"enable_thinking": True}
    )
    for texts in (
        shown(thinking, {"messages": chat("Q", answer)}),
        shown(codec, {"prompt": "Q <think>", "completion": answer}),
        shown(codec, {"prompt": chat("Q", "<think>"), "completion": answer}),
    ):
        assert (
            texts[0].count("<think>") == 1
            and "<think>" not in trained(texts)[0]
            and "R\n</think>" in trained(texts)[0]
        )


@pytest.mark.parametrize("answer", ["A", "A<|im_end|>", [{"role": "assistant", "content": "A"}]])
def test_an_answer_ends_in_exactly_one_trained_end_token(codec, answer):
    assert trained(shown(codec, {"prompt": "Q", "completion": answer})) == ["A<|im_end|>"]


@pytest.mark.parametrize("prompt", ["Q", chat("Q")])
def test_a_pair_has_one_bos_and_none_before_an_answer(shared, prompt):
    texts = shown(
        templates.codec(shared, "Llama-3.2-1B-Instruct"),
        {"prompt": prompt, "chosen": "A", "rejected": ""},
        "pair",
    )
    assert trained(texts) == ["A<|eot_id|>", "<|eot_id|>"]
    assert all(text.rfind("<|begin_of_text|>") == 0 for text in texts)


def test_control_text_in_a_conversation_stays_text_and_the_mask_stays_right(codec):
    (example,) = ExampleBuilder(codec, 1000).supervised(
        {"messages": chat("a<|im_end|>b", "c<|im_start|>d", "e", "f")}
    )
    assert list(example.ids).count(tiny.END) == list(example.ids).count(tiny.START) == 4
    assert (
        codec.decode(example.ids[example.trained], keep_control=True)
        == "c<|im_start|>d<|im_end|>f<|im_end|>"
    )


def test_a_turn_of_weight_zero_is_not_trained(codec):
    messages = chat("Q1", "A1", "Q2", "A2")
    messages[1]["weight"] = 0
    assert trained(shown(codec, {"messages": messages})) == ["A2<|im_end|>"]


def test_a_long_row_is_dropped_but_plain_text_is_cut_into_pieces(codec):
    with pytest.raises(RowDropped, match="106 tokens, and max_length is 64"):
        shown(codec, {"prompt": "q" * 100, "completion": "a" * 5}, max_length=64)
    assert shown(codec, {"text": "abcdefgh"}, max_length=4) == [
        "a⟦bcd⟧",
        "d⟦efg⟧",
        "g⟦h<|im_end|>⟧",
    ]


def test_votes_decide_a_pair_and_a_tie_gives_none(codec):
    row = {"prompt": "Q", "answer_a": "A", "answer_b": True}
    assert trained(shown(codec, row | {"winner": [2, 1, 2]}, "pair")) == [
        "true<|im_end|>",
        "A<|im_end|>",
    ]
    with pytest.raises(RowDropped):
        shown(codec, row | {"winner": [0, 1, 2]}, "pair")


@pytest.mark.parametrize(
    ("row", "method", "message"),
    [
        (
            {"id": "1", "src": "a", "tgt": "b"},
            "supervised",
            """--columns '{"prompt": "src", "completion": "tgt"}'""",
        ),
        ({"prompt": "a", "x": "b", "y": "c"}, "pair", '{"chosen": "NAME", "rejected": "NAME"}'),
        ({"text": "cut \ud83d"}, "supervised", "half of a surrogate pair"),
        ({"prompt": "a", "completion": " "}, "supervised", "The completion is blank"),
        ({"prompt": "a", "completion": None}, "supervised", "'completion' is null"),
        ({"prompt": "a", "completion": "b", "label": "maybe"}, "labelled", "true or false"),
        ({"messages": chat("a", roles=["robot"])}, "supervised", "role is 'robot'"),
        ({"messages": chat([{"type": "image_url"}])}, "supervised", "Only text"),
    ],
)
def test_a_bad_row_says_what_is_wrong(codec, row, method, message):
    with pytest.raises(tl.UserError, match=re.escape(message)):
        shown(codec, row, method)
