"""Templates that users write themselves, and the variables that templates are given."""

import pytest

import tunix_like as tl
from tests import templates, tiny
from tests.data.test_examples import chat, shown, trained
from tunix_like.data.chat.codec import ChatCodec
from tunix_like.models.hf.chat_fallbacks import exported_template
from tunix_like.models.hf.folder import load_tokenizer


def template(content="m.content", opener=""):
    turn = "{{ m.role }}={{ " + content + " }}{{ eos_token }}"
    return (
        "{% for m in messages %}"
        + turn
        + "{% endfor %}{% if add_generation_prompt %}assistant="
        + opener
        + "{% endif %}"
    )


def answer_under(source, answer):
    """All that follows the assistant's header."""
    tokenizer = load_tokenizer(tiny.folder())
    tokenizer.chat_template = source
    (text,) = shown(ChatCodec(tokenizer), {"messages": chat("Q", answer)})
    return text.partition("assistant=")[2].replace("<|im_end|>", "$")


@pytest.mark.parametrize(
    ("opener", "answer", "expected"),
    [
        ("<plan>", "<plan>R</plan>A", "<plan>⟦R</plan>A$⟧"),
        ("<plan>", "R</plan>A", "<plan>⟦R</plan>A$⟧"),
        ("<plan>\n", "<plan>R</plan>A", "<plan>\n⟦R</plan>A$⟧"),
        ("<think>\n", "<think>R</think>A", "<think>\n⟦R</think>A$⟧"),
    ],
)
def test_an_opener_that_ends_the_prompt_stands_once(opener, answer, expected):
    assert answer_under(template(opener=opener), answer) == expected


@pytest.mark.parametrize(
    ("content", "opener", "expected"),
    [
        ("m.content | tojson", "", '⟦"a \\"b\\"\\nc"$⟧'),
        ("m.content | replace('b', 'x')", "", '⟦a "x"\nc$⟧'),
        ("m.content | replace('b', 'x')", "Answer:", 'Answer:⟦a "x"\nc$⟧'),
    ],
)
def test_an_answer_goes_through_the_templates_filters(content, opener, expected):
    assert answer_under(template(content, opener), 'a "b"\nc') == expected


def test_reasoning_that_a_template_cuts_at_its_own_marker_is_still_trained():
    source = template("m.content.split('</plan>')[-1]", "<plan>")
    assert answer_under(source, "<plan>R</plan>A") == "<plan>⟦R</plan>A$⟧"


@pytest.mark.parametrize(
    ("name", "thought"), [("Qwen3-0.6B", "<think>\n\n</think>\n\n"), ("Qwen3.5-0.8B", "")]
)
def test_an_answer_that_mentions_the_markers_is_trained_as_written(shared, name, thought):
    codec = templates.codec(shared, name)
    for answer in (
        "Use <think> and </think> tags.",
        "Close it with </think> like so.",
        "Write `<think></think>`.",
    ):
        assert trained(shown(codec, {"messages": chat("Q", answer)})) == [
            f"{thought}{answer}<|im_end|>"
        ]


def test_a_variable_that_the_template_never_reads_is_refused():
    tokenizer = load_tokenizer(tiny.folder())
    tokenizer.chat_template = template(opener="{{ greeting }}")
    codec = ChatCodec(tokenizer)
    assert (
        codec.with_template_kwargs({"greeting": "Hi", "enable_thinking": False})
        .render_prompt(chat("Q"))
        .endswith("=Hi")
    )
    for name, remedy in [
        ("greting", "'greeting'"),
        ("enable_thinkng", "'enable_thinking'"),
        ("role", "Remove"),
    ]:
        with pytest.raises(
            tl.UserError, match=f"'{name}', which the chat template never reads.*{remedy}"
        ):
            codec.with_template_kwargs({name: False})


def test_the_exported_template_prints_the_date_that_was_trained(shared):
    tokenizer = templates.tokenizer(shared, "Llama-3.2-1B-Instruct")
    as_trained = ChatCodec(tokenizer).render(chat("Q"))
    tokenizer.chat_template = exported_template(tokenizer)
    assert tokenizer.apply_chat_template(chat("Q"), tokenize=False) == as_trained
    assert "Today Date: 1 May 2030" in tokenizer.apply_chat_template(
        chat("Q"), tokenize=False, date_string="1 May 2030"
    )


@pytest.mark.parametrize("in_a_file", [True, False])
def test_both_ways_to_set_a_missing_template_work(tmp_path, in_a_file):
    tiny.write_tokenizer(tmp_path, tiny.CONTROL, eos_token="<|im_end|>")
    tokenizer = load_tokenizer(tmp_path)
    with pytest.raises(tl.UserError, match="no chat template"):
        ChatCodec(tokenizer).render_prompt(chat("Q"))
    if in_a_file:
        (tmp_path / "chat_template.jinja").write_text(template())
        tokenizer = load_tokenizer(tmp_path)
    else:
        tokenizer.chat_template = template()
    assert ChatCodec(tokenizer).render_prompt(chat("Q")) == "user=Q<|im_end|>assistant="
