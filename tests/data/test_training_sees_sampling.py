"""Random conversations under every template.

A trained turn follows the prompt that transformers renders for it, and is the answer with one end
token.
"""

import collections
import json
import random
import re
import types

import pytest

import tunix_like as tl
from tests import templates, tiny
from tunix_like.data.chat.codec import ChatCodec
from tunix_like.data.chat.examples import ExampleBuilder
from tunix_like.data.layouts import standardize
from tunix_like.models.hf import folder as files
from tunix_like.models.hf.chat_fallbacks import FIXED_DATE, exported_template

CONVERSATIONS = 12
WORDS = ["the", "cat", "12", "3.5", "naïve", "你好", "(a)", "x_y", "...", "Why?", "{{x}}", "-", "e"]
SPACES = ["", "", "", " ", "\n", "\n\n"]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Does it.",
            "parameters": {
                "type": "object",
                "properties": {"a": {"type": "integer", "description": "A."}},
            },
        },
    }
    for name in ("first_tool", "second_tool")
]
THOUGHT_MARKERS = re.compile(r"</?think>|<\|channel>thought|<channel\|>")
# The only conversations that may be refused, and the templates that may refuse them.
REFUSALS = {
    "ends its prompt with an empty thought": ("Qwen3", "exaone4", "gemma4"),
    "no place for text beside a tool call": ("Llama-3",),
    "only supports single tool-calls": ("Llama-3",),
}


@pytest.fixture(scope="module")
def merging_tokenizers(shared):
    """A byte-level BPE and a SentencePiece model, whose tokens can span the end of a prompt."""
    folders = {
        "bpe": files.locate(tiny.SMOLLM2, files.SMALL_FILES),
        "sentencepiece": shared / "hf/Mistral-7B-Instruct-v0.3",
    }
    tokenizers = {kind: files.load_tokenizer(folder) for kind, folder in folders.items()}
    for tokenizer in tokenizers.values():
        control = sorted({token for tokens, _, _ in templates.ALL.values() for token in tokens})
        tokenizer.add_tokens(control, special_tokens=True)
    return tokenizers


@pytest.fixture(autouse=True)
def same_date_in_transformers(monkeypatch):
    clock = types.SimpleNamespace(now=lambda: FIXED_DATE)
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)


def text(rng):
    return (
        rng.choice(SPACES) + " ".join(rng.choices(WORDS, k=rng.randint(1, 4))) + rng.choice(SPACES)
    )


def random_answer(rng, name, reasons, calls=0):
    """A message as a data set spells it, and the words that must be trained."""
    content = text(rng) if not calls or rng.random() < 0.2 else ""
    message = {"role": "assistant", "content": content}
    reasoning = text(rng) if reasons and rng.random() < 0.6 else ""
    if reasoning:
        field = rng.choice(["reasoning_content", "reasoning", "thinking", "content"])
        opening, closing = (
            ("<|channel>thought\n", "<channel|>")
            if re.match("gemma-?4", name)
            else ("<think>", "</think>")
        )
        message[field] = (
            opening + reasoning + closing + content if field == "content" else reasoning
        )
    if calls:
        message["tool_calls"] = [
            {
                "id": f"call_{rng.getrandbits(96):024x}",
                "type": "function",
                "function": {
                    "name": TOOLS[i]["function"]["name"],
                    "arguments": json.dumps({"a": 7310 + i}),
                },
            }
            for i in range(calls)
        ]
    return message, (reasoning, content)


def random_row(rng, name):
    """A row, and the reasoning and content of each of the assistant's messages by index."""
    messages = [{"role": "system", "content": "RULES " + text(rng)}] if rng.random() < 0.5 else []
    has_tools = rng.random() < 0.4
    reasons = rng.random() < 0.5
    answers = {}
    for _ in range(rng.randint(1, 3)):
        messages.append({"role": "user", "content": text(rng)})
        for calls in [*rng.choices([1, 1, 1, 2], k=rng.randint(0, 2) if has_tools else 0), 0]:
            message, answers[len(messages)] = random_answer(rng, name, reasons, calls)
            messages.append(message)
            for call in message.get("tool_calls", []):
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": text(rng)})
    for i in list(answers)[:-1]:
        if rng.random() < 0.2:
            messages[i] |= rng.choice(
                [{"weight": 0}, {"loss": False}, {"train": False}, {"loss_mask": 0}]
            )
            del answers[i]
    return {"messages": messages, "tools": TOOLS if has_tools else None}, answers


def prompt_in_transformers(tokenizer, template, messages, tools, variables):
    return tokenizer.apply_chat_template(
        messages,
        tools,
        chat_template=template,
        add_generation_prompt=True,
        **variables,
    )["input_ids"]


def trained_answer(examples, prompt, end_ids):
    """The trained tokens after `prompt`, up to the first end token."""
    for example in examples:
        ids = example.ids.tolist()
        if ids[: len(prompt)] == prompt and len(ids) > len(prompt) and example.trained[len(prompt)]:
            stop = next(i for i in range(len(prompt), len(ids)) if ids[i] in end_ids) + 1
            assert example.trained[len(prompt) : stop].all()
            return ids[len(prompt) : stop]
    raise AssertionError("No example trains an answer after this prompt.")


def squeezed(words):
    return "".join(words.split())


def check_answer(tokenizer, prompt, answer, message, reasoning, content):
    written = tokenizer.backend_tokenizer.decode(answer[:-1], skip_special_tokens=False)
    written = written.removeprefix(
        "<|python_start|>"
    )  # Llama 4 puts this before all content beside a call
    words = squeezed(THOUGHT_MARKERS.sub("", written))
    if "tool_calls" in message:
        assert words.startswith(squeezed(reasoning)) and squeezed(content) in words
        for call in message["tool_calls"]:
            assert (
                words.count(call["function"]["name"]) == 1
                and str(call["function"]["arguments"]["a"]) in words
            )
    else:
        assert words == squeezed(reasoning + content)
        assert content.strip() in written and reasoning.strip() in written

    # Together with what the prompt opened, the turn has one closed thought at most, which
    # holds just the reasoning.
    tail = tokenizer.backend_tokenizer.decode(prompt[-40:], skip_special_tokens=False)
    opened = re.search(r"<think>\s*$", tail)
    pieces = THOUGHT_MARKERS.split((opened[0] if opened else "") + written)
    assert len(pieces) in ((3,) if reasoning or opened else (1, 3))
    if len(pieces) == 3:
        assert (pieces[0].strip(), pieces[1].strip()) == ("", reasoning.strip())


def test_every_template_is_tried(shared):
    with_model = {path.name for path in (shared / "hf").iterdir() if path.is_dir()} - {"templates"}
    assert with_model | {path.stem for path in (shared / "hf/templates").glob("*.jinja")} == set(
        templates.ALL
    )


@pytest.mark.parametrize("kind", ["bpe", "sentencepiece"])
@pytest.mark.parametrize("name", templates.ALL)
def test_a_trained_turn_is_the_answer_after_the_prompt_that_sampling_renders(
    shared, merging_tokenizers, name, kind
):
    _, settings, end = templates.ALL[name]
    tokenizer = merging_tokenizers[kind]
    tokenizer.chat_template = templates.source(shared, name)
    tokenizer.bos_token, tokenizer.eos_token = settings.get("bos_token"), settings["eos_token"]
    exported = exported_template(tokenizer)
    end_id, after_call = tokenizer.convert_tokens_to_ids(
        [end, "<|tool_response>" if end == "<turn|>" else end]
    )
    end_ids = {end_id, after_call, tokenizer.eos_token_id}
    settings = [{}, {"enable_thinking": True}, {"enable_thinking": False}]
    codecs = [ChatCodec(tokenizer, variables) for variables in settings]
    rng = random.Random(f"{name} {kind}")
    outcomes = collections.Counter()

    for _ in range(CONVERSATIONS):
        variables, codec = rng.choice(list(zip(settings, codecs, strict=True)))
        given, answers = random_row(rng, name)
        row = standardize(given)
        messages, tools = row["messages"], given["tools"]
        maker = ExampleBuilder(codec, 10**6)
        try:
            examples = maker.supervised(row)
        except tl.UserError as error:
            assert any(
                words in str(error) and name.startswith(names) for words, names in REFUSALS.items()
            ), error
            outcomes["refused"] += 1
            continue
        outcomes["trained"] += 1

        # The model's own template is the reference, unless it has no place for a part of the row.
        lacks_system = (
            name in ("gemma-2-2b-it", "Mistral-7B-Instruct-v0.3")
            and messages[0]["role"] == "system"
        )
        template = exported if tools or lacks_system else tokenizer.chat_template
        trained_tokens = 0
        for i, (reasoning, content) in answers.items():
            prompt = prompt_in_transformers(tokenizer, template, messages[:i], tools, variables)
            assert codec.encode_prompt(messages[:i], tools) == prompt
            answer = trained_answer(examples, prompt, end_ids)
            assert answer[-1] == (after_call if "tool_calls" in messages[i] else end_id)
            check_answer(tokenizer, prompt, answer, messages[i], reasoning, content)
            trained_tokens += len(answer)
        assert sum(example.trained.sum() for example in examples) == trained_tokens

        # As one of a pair, as a labelled answer and for a reward model, the last turn has the
        # same tokens.
        last = {"prompt": messages[:-1], "tools": tools, "completion": messages[-1:], "label": True}
        others = [maker.labelled(last)[0][0], maker.answer(last, "completion")]
        others.append(maker.pair(last | {"chosen": messages[-1:], "rejected": "No."})[0])
        for example in others:
            assert example.ids.tolist() == prompt + answer
            assert example.trained.tolist() == [False] * len(prompt) + [True] * len(answer)

    assert outcomes["trained"] >= CONVERSATIONS // 2, outcomes


@pytest.mark.parametrize("role", ["user", "tool"])
@pytest.mark.parametrize("name", templates.ALL)
def test_an_episode_goes_on_as_the_template_would_after_the_turn_that_was_trained(
    shared, name, role
):
    codec = templates.codec(shared, name)
    call = {
        "id": "abcdefghi",
        "type": "function",
        "function": {"name": "first_tool", "arguments": {"a": 1}},
    }
    said = {"content": "A"} if role == "user" else {"content": "", "tool_calls": [call]}
    reply = {"role": role, "content": "R"} | (
        {"name": "first_tool", "tool_call_id": call["id"]} if role == "tool" else {}
    )
    messages = [{"role": "user", "content": "Q"}, {"role": "assistant", **said}]
    (example,) = ExampleBuilder(codec, 10**6).supervised({"messages": messages})
    sampled = example.ids[example.trained].tolist()

    appended = codec.encode_reply(sampled, [reply])
    template = exported_template(codec.tokenizer)
    whole = prompt_in_transformers(codec.tokenizer, template, [*messages, reply], None, {})
    assert whole[-len(appended) - 1 :] == [sampled[-1], *appended]
    assert "R" in codec.decode(appended)
    assert codec.encode_reply(sampled[:-1], [reply]) == [sampled[-1], *appended]
