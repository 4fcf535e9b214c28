"""What is trained under particular templates, with the right text written out."""

import itertools
import json
import re

import pytest
import transformers

import tunix_like as tl
from tests import templates, tiny
from tests.data.test_examples import TOOLS, chat, shown, trained
from tunix_like.data import preview
from tunix_like.data.chat.codec import ChatCodec
from tunix_like.data.chat.examples import ExampleBuilder
from tunix_like.data.layouts import standardize
from tunix_like.generate.sampler import Prompter
from tunix_like.models.hf import folder as files
from tunix_like.models.hf.chat_fallbacks import exported_template
from tunix_like.models.hf.chat_template import MARK, turn_end_ids

SYSTEM = {"role": "system", "content": "RULES"}
DEEPSEEK_BOS, DEEPSEEK_END, DEEPSEEK_USER, DEEPSEEK_ASSISTANT = templates.DEEPSEEK[0]
R1_PROMPT = f"{DEEPSEEK_BOS}{DEEPSEEK_USER}Q{DEEPSEEK_ASSISTANT}<think>\n"
CALL = {
    "id": "call_1",
    "type": "function",
    "function": {"name": "first_tool", "arguments": {"a": 1}},
}


def answered(content="A", **fields):
    return {"messages": [*chat("Q"), {"role": "assistant", "content": content, **fields}]}


@pytest.fixture
def tokenizer():
    return files.load_tokenizer(tiny.folder())


@pytest.fixture
def codec(tokenizer):
    return ChatCodec(tokenizer)


@pytest.mark.parametrize(("name", "space"), [("mistral_v2v3", " "), ("mistral_v3_tekken", "")])
def test_mistrals_system_text_is_where_sampling_puts_it(shared, name, space):
    assert shown(
        templates.codec(shared, name), {"messages": [SYSTEM, *chat("Q1", "A1", "Q2", "A2")]}
    ) == [
        f"<s>[INST]{space}RULES\n\nQ1[/INST]⟦{space}A1</s>⟧",
        f"<s>[INST]{space}Q1[/INST]{space}A1</s>[INST]{space}RULES\n\nQ2[/INST]⟦{space}A2</s>⟧",
    ]


@pytest.mark.parametrize("name", ["mistral_v2v3", "phi3", "cohere", "llama4", "deepseek_v3"])
def test_turns_share_a_sequence_where_each_prompt_starts_it(shared, name):
    (text,) = shown(
        templates.codec(shared, name), {"messages": chat("Q1", "A1", "Q2", "A2", "Q3", "A3")}
    )
    assert len(trained([text])) == 3


@pytest.mark.parametrize(
    "row",
    [
        answered("<think>\nR\n</think>\n\nA"),
        answered("R\n</think>\n\nA"),
        answered(reasoning_content="R"),
    ],
)
def test_reasoning_that_deepseek_r1_removes_is_trained_after_the_opened_thought(shared, row):
    assert shown(templates.codec(shared, "deepseek_r1_distill"), row) == [
        f"{R1_PROMPT}⟦R\n</think>\n\nA{DEEPSEEK_END}⟧"
    ]


def test_an_answer_without_reasoning_closes_the_thought_that_its_prompt_opened(shared):
    assert shown(templates.codec(shared, "deepseek_r1_distill"), answered()) == [
        f"{R1_PROMPT}⟦\n</think>\n\nA{DEEPSEEK_END}⟧"
    ]


def test_a_pair_may_differ_in_its_reasoning_alone(shared):
    row = {"prompt": chat("Q"), "chosen": "<think>Good</think>A", "rejected": "<think>Bad</think>A"}
    texts = shown(templates.codec(shared, "deepseek_r1_distill"), row, "pair")
    assert texts == [
        f"{R1_PROMPT}⟦{reasoning}</think>A{DEEPSEEK_END}⟧" for reasoning in ("Good", "Bad")
    ]


def test_the_empty_thought_in_gemma_4s_prompt_is_context(shared):
    assert shown(templates.codec(shared, "gemma4"), answered()) == [
        "<bos><|turn>user\nQ<turn|>\n<|turn>model\n<|channel>thought\n<channel|>⟦A<turn|>⟧"
    ]


def test_phi_3_trains_one_end_token_and_a_reward_model_sees_both(shared):
    codec = templates.codec(shared, "phi3")
    assert shown(codec, answered()) == ["<|user|>\nQ<|end|>\n<|assistant|>\n⟦A<|end|>⟧"]
    assert codec.decode(codec.after_turn, keep_control=True) == "\n<|endoftext|>"
    assert codec.tokenizer.convert_ids_to_tokens(turn_end_ids(codec.tokenizer)) == [
        "<|endoftext|>",
        "<|end|>",
    ]


@pytest.mark.parametrize("field", ["reasoning", "thinking", "Reasoning_Content"])
def test_reasoning_is_trained_under_any_of_its_names(shared, field):
    texts = shown(templates.codec(shared, "Qwen3-0.6B"), answered(**{field: "R"}))
    assert trained(texts) == ["<think>\nR\n</think>\n\nA<|im_end|>"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Qwen3.5-0.8B", "R\n</think>\n\nA<|im_end|>"),
        ("exaone4", "R\n</think>\n\nA[|endofturn|]"),
        ("gemma4", "<|channel>thought\nR\n<channel|>A<turn|>"),
    ],
)
def test_reasoning_after_a_prompt_that_turns_it_off_is_refused_with_a_remedy_that_works(
    shared, name, expected
):
    codec = templates.codec(shared, name)
    with pytest.raises(tl.UserError, match="empty thought") as refusal:
        shown(codec, answered(reasoning="R"))
    remedy = json.loads(re.search("{.*}", str(refusal.value))[0])
    assert trained(shown(codec.with_template_kwargs(remedy), answered(reasoning="R"))) == [expected]


@pytest.mark.parametrize(
    "sampled", ["R</think>A", "<think>cut off", "", "a</think>b</think>c", "<think></think>", MARK]
)
@pytest.mark.parametrize("name", ["Qwen3-0.6B", "Qwen3.5-0.8B", "deepseek_r1_distill", "gemma4"])
def test_any_sampled_text_can_be_scored_and_none_of_its_words_is_lost(shared, name, sampled):
    codec = templates.codec(shared, name)
    example = ExampleBuilder(codec, 1000).answer(
        {"prompt": chat("Q"), "completion": sampled}, "completion"
    )
    words = re.compile(r"</?think>|\s")
    assert words.sub("", codec.decode(example.ids[example.trained])) == words.sub("", sampled)


@pytest.mark.parametrize("begun", ["The answer is", "The answer is ", "<think>", "<think>\nLet me"])
@pytest.mark.parametrize(
    "name", ["Qwen3-0.6B", "mistral_v2v3", "deepseek_r1_distill", "gemma-2-2b-it"]
)
def test_the_rest_of_a_begun_answer_follows_the_prompt_that_sampling_continues(shared, name, begun):
    codec, prompt = templates.codec(shared, name), [SYSTEM, *chat("Q", begun)]
    (example,) = ExampleBuilder(codec, 1000).supervised({"prompt": prompt, "completion": "4."})
    assert example.ids[~example.trained].tolist() == codec.encode_prompt(prompt)
    text = codec.decode(example.ids, keep_control=True)
    assert "RULES" in text and text.count("<think>") <= 1
    assert re.search(re.escape(begun) + r"\n?4\." + re.escape(templates.ALL[name][2]) + "$", text)


def test_a_prompt_keeps_its_own_tokens_where_the_answer_would_merge_with_them():
    codec = ChatCodec(files.load_tokenizer(files.locate(tiny.SMOLLM2, files.SMALL_FILES)))
    messages = chat("Q1", "\n\nA1", "Q2", "A2")
    first, second = ExampleBuilder(codec, 1000).supervised({"messages": messages})
    for example, history, answer in [(first, messages[:1], "\n\nA1"), (second, messages[:3], "A2")]:
        assert example.ids[~example.trained].tolist() == codec.encode_prompt(history)
        assert example.ids[example.trained].tolist() == codec.encode(answer + "<|im_end|>")


@pytest.mark.parametrize("answer", ["A<|im_end|>\n", "A<|im_end|><|im_end|>"])
def test_a_string_that_has_its_end_token_gets_no_second_one(codec, answer):
    assert shown(codec, {"prompt": "Q", "completion": answer}) == ["Q⟦A<|im_end|>⟧"]


def test_an_answer_after_another_is_a_turn_of_its_own(codec):
    messages = [*chat("Q", "A1"), {"role": "assistant", "content": "A2"}]
    assert trained(shown(codec, {"messages": messages})) == ["A1<|im_end|>", "A2<|im_end|>"]


def test_a_template_that_writes_no_end_token_gets_the_tokenizers(tokenizer):
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    assert shown(ChatCodec(tokenizer), {"messages": chat("Q1", "A1", "Q2", "A2")}) == [
        "user: Q1\nassistant:⟦ A1<|im_end|>⟧",
        "user: Q1\nassistant: A1\nuser: Q2\nassistant:⟦ A2<|im_end|>⟧",
    ]


def test_a_template_that_leaves_out_answers_is_refused(tokenizer):
    tokenizer.chat_template = (
        "{% for m in messages if m.role != 'assistant' %}{{ m.content }}{% endfor %}"
    )
    with pytest.raises(tl.UserError, match="leaves out the text"):
        shown(ChatCodec(tokenizer), answered())


# Tools and system text


@pytest.mark.parametrize("named", [False, True])
def test_the_exported_template_renders_tools_as_they_are_trained(tokenizer, tmp_path, named):
    if named:
        tokenizer.chat_template = {"default": tiny.TEMPLATE, "rag": "unused"}
    results = [{"role": "tool", "content": text} for text in ("R1", "R2")]
    calling = {"role": "assistant", "content": "Wait.", "tool_calls": [CALL, CALL]}
    row = standardize(
        {"messages": [SYSTEM, *chat("Q"), calling, *results, *chat("A", roles=["assistant"])]}
    )
    tools = [{"type": "function", "function": {"name": "é"}}]
    call = '<tool_call>\n{"name": "first_tool", "arguments": {"a": 1}}\n</tool_call>'
    expected = (
        "<|im_start|>system\nRULES\n\nYou can call these tools:\n<tools>\n"
        '{"type": "function", "function": {"name": "é"}}'
        "\n</tools>\nTo call one, write:\n<tool_call>\n"
        '{"name": ..., "arguments": {...}}\n</tool_call><|im_end|>\n'
        f"<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
        f"⟦Wait.\n{call}\n{call}<|im_end|>⟧\n<|im_start|>user\n"
        "<tool_response>\nR1\n</tool_response>\n<tool_response>\nR2\n</tool_response><|im_end|>\n"
        "<|im_start|>assistant\n⟦A<|im_end|>⟧"
    )
    assert shown(ChatCodec(tokenizer), row | {"tools": tools}) == [expected]

    plain = tokenizer.apply_chat_template([SYSTEM, *chat("Q", "A")], tokenize=False)
    tokenizer.chat_template = exported_template(tokenizer)
    tokenizer.save_pretrained(tmp_path)
    served = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    assert (
        served.apply_chat_template(row["messages"], tools, tokenize=False)
        == re.sub("[⟦⟧]", "", expected) + "\n"
    )
    assert served.apply_chat_template([SYSTEM, *chat("Q", "A")], tokenize=False) == plain
    assert exported_template(served) == served.chat_template


@pytest.mark.parametrize("name", ["Qwen3-0.6B", "Llama-3.2-1B-Instruct", "gemma4"])
def test_a_template_that_lacks_nothing_is_exported_as_it_is_but_for_the_date(shared, name):
    undated = templates.source(shared, name).replace('strftime_now("%d %b %Y")', "'26 Jul 2024'")
    assert exported_template(templates.tokenizer(shared, name)) == undated


@pytest.mark.parametrize(
    "name", ["deepseek_r1_distill", "phi_4", "gemma-2-2b-it", "Mistral-7B-Instruct-v0.3"]
)
def test_a_later_system_message_that_the_template_would_lose_opens_the_next_user_message(
    shared, name
):
    messages = [SYSTEM, *chat("Q1", "A1"), {"role": "system", "content": "MORE"}, *chat("Q2", "A2")]
    text = shown(templates.codec(shared, name), {"messages": messages})[-1]
    assert "RULES" in text and "MORE\n\nQ2" in text


def test_openais_call_ids_train_under_mistrals_template(shared):
    examples = ExampleBuilder(templates.codec(shared, "mistral_v2v3"), 10**6)
    for row in itertools.islice(tl.data.read(shared / "data/tools/retail_messages.jsonl"), 2):
        texts = [preview.marked(example, examples) for example in examples.supervised(row)]
        assert len(trained(texts)) == sum(
            message["role"] == "assistant" for message in row["messages"]
        )
        called, answered_ids = (
            re.findall(f'"{key}": "(\\w{{9}})"', texts[-1]) for key in ("id", "call_id")
        )
        assert len(set(called)) == sum(
            len(message.get("tool_calls", [])) for message in row["messages"]
        )
        assert answered_ids == called[: len(answered_ids)] and answered_ids


def test_text_beside_a_call_is_trained_or_refused_where_the_template_omits_it(shared):
    row = answered("Let me look.", tool_calls=[CALL])
    (answer,) = trained(shown(templates.codec(shared, "mistral_v3_tekken"), row))
    assert answer.startswith("Let me look.[TOOL_CALLS]")
    with pytest.raises(tl.UserError, match="no place for text beside a tool call"):
        shown(templates.codec(shared, "Llama-3.2-1B-Instruct"), row)


def test_sampling_shows_bare_schemas_as_training_does(codec):
    (example,) = ExampleBuilder(codec, 10**6).supervised(standardize(answered() | {"tools": TOOLS}))
    assert example.ids[~example.trained].tolist() == codec.encode_prompt(chat("Q"), TOOLS)


# The fields of a message


@pytest.mark.parametrize(
    "fields",
    [
        *({name: False} for name in ("loss", "train", "training", "trainable")),
        *({name: 0} for name in ("loss_mask", "loss_weight", "loss_scale", "step_loss_mask")),
        *({"weight": value} for value in (0.0, "0", "false")),
        {"masked": True},
    ],
    ids=str,
)
def test_a_turn_that_is_marked_as_not_trained_is_context_only(codec, fields):
    messages = chat("Q1", "A1", "Q2", "A2")
    messages[1] |= fields
    (text,) = shown(codec, {"messages": messages})
    assert trained([text]) == ["A2<|im_end|>"] and "A1" in text


def test_fields_that_change_nothing_are_accepted(codec):
    row = answered(
        loss=True,
        weight=1.0,
        name="bot",
        timestamp=5,
        refusal=None,
        audio=None,
        images=[],
        thinking="",
    )
    assert trained(shown(codec, row)) == ["A<|im_end|>"]


def test_a_refusal_and_arguments_under_another_name_are_trained(codec):
    assert trained(shown(codec, answered(None, refusal="No."))) == ["No.<|im_end|>"]
    (answer,) = trained(
        shown(codec, answered(None, tool_calls=[{"name": "f", "parameters": {"a": 731}}]))
    )
    assert '"arguments": {"a": 731}' in answer


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (answered(weight=0.5), "'weight' is 0.5"),
        (answered(loss_mask=[0, 1]), "'loss_mask' is [0, 1]"),
        (answered(weight=1, loss=False), "disagree"),
        (
            answered(train_detail=[{"begin_offset": 0, "train": False}]),
            "'train_detail', which is not known",
        ),
        (answered(mask=True), "'mask', which is not known"),
        (answered(thought="R"), "'thought', which is not known"),
        (answered(reasoning="R", thinking="S"), "differ"),
        (answered(reasoning={"effort": "high"}), "'reasoning' must be text"),
        (answered(images=["a.png"]), "Only text"),
        (answered(tool_responses=[{"response": 1}]), "'tool_responses'"),
        (
            {
                "messages": [
                    {"role": "user", "content": "Q", "train": True},
                    *chat("A", roles=["gpt"]),
                ]
            },
            "is marked",
        ),
        (
            {"messages": [{"role": "user", "content": "Q", "tool_calls": [CALL]}]},
            "only the assistant's",
        ),
        (
            {"messages": [m | {"name": f"n{i}"} for i, m in enumerate(chat("Q", "A", "Q", "A"))]},
            "several names",
        ),
    ],
)
def test_a_field_whose_meaning_cannot_be_kept_is_refused(codec, row, message):
    with pytest.raises(tl.UserError, match=re.escape(message)):
        shown(codec, row)


# Special tokens


@pytest.mark.parametrize("role", ["extra_special_tokens", "sep_token"])
def test_a_special_token_that_the_user_added_is_trained_and_decoded(tokenizer, role):
    tokenizer.add_special_tokens(
        {role: ["<|plan|>"] if role == "extra_special_tokens" else "<|plan|>"}
    )
    codec, plan = ChatCodec(tokenizer), tokenizer.convert_tokens_to_ids("<|plan|>")
    answer = "a<|plan|>b<|im_start|><|endoftext|>"
    (example,) = ExampleBuilder(codec, 1000).supervised({"messages": chat("<|plan|>", answer)})
    ids = example.ids[example.trained].tolist()
    assert [i for i in ids if i in tokenizer.added_tokens_decoder] == [plan, tiny.END]
    assert example.ids[~example.trained].tolist().count(plan) == 1
    assert codec.decode(ids) == answer
    assert codec.decode_all([[tiny.START, plan, tiny.END_OF_TEXT]]) == ["<|plan|>"]
    assert plan not in codec.encode_reply([], [{"role": "tool", "content": "<|plan|>"}])


def test_a_control_token_that_the_template_puts_together_stays_text(tokenizer):
    tokenizer.add_tokens(["<|user|>", "<|assistant|>"], special_tokens=True)
    tokenizer.chat_template = (
        "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content + eos_token }}{% endfor %}"
    )
    assert tokenizer.convert_tokens_to_ids("<|assistant|>") not in ChatCodec(
        tokenizer
    ).encode_prompt(chat("<|assistant|>"))


def test_a_sample_keeps_the_markers_between_thought_and_answer(shared, loaded):
    codec = templates.codec(shared, "gemma4")
    text = "<|channel>thought\n3 * 4 = 12<channel|>12"
    ids = codec.encode(text + "<turn|>")
    sample = tl.Sample(ids, [0.0] * len(ids), "stop")
    prompter = Prompter(loaded[0], codec, tl.RolloutConfig())
    assert prompter.texts([sample]) == [prompter.complete(sample).text] == [text]
    # Given back as an answer, the text has the tokens that were sampled. In other places
    # the markers are text.
    example = ExampleBuilder(codec, 1000).answer(
        {"prompt": chat("<channel|>"), "completion": text}, "completion"
    )
    assert example.ids[example.trained].tolist() == ids
    assert example.ids.tolist().count(codec.tokenizer.convert_tokens_to_ids("<channel|>")) == 1
