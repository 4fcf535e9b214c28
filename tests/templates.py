"""Real chat templates on a tokenizer of one byte a token."""

import json
import tempfile
from pathlib import Path

from tests import tiny
from tunix_like.data.chat.codec import ChatCodec
from tunix_like.models.hf.folder import load_tokenizer

QWEN = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"], {"eos_token": "<|im_end|>"}, "<|im_end|>"
LLAMA = (
    [
        "<|begin_of_text|>",
        "<|start_header_id|>",
        "<|end_header_id|>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<|python_tag|>",
    ],
    {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>"},
    "<|eot_id|>",
)
GEMMA = (
    ["<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>"],
    {"bos_token": "<bos>", "eos_token": "<eos>"},
    "<end_of_turn>",
)
GEMMA4 = (
    [
        "<bos>",
        "<eos>",
        "<|turn>",
        "<turn|>",
        "<|tool>",
        "<tool|>",
        "<|tool_call>",
        "<tool_call|>",
        "<|tool_response>",
        "<tool_response|>",
        '<|"|>',
        "<|channel>",
        "<channel|>",
        "<|think|>",
    ],
    {"bos_token": "<bos>", "eos_token": "<eos>"},
    "<turn|>",
)
MISTRAL = (
    [
        "<s>",
        "</s>",
        "[INST]",
        "[/INST]",
        "[TOOL_CALLS]",
        "[AVAILABLE_TOOLS]",
        "[/AVAILABLE_TOOLS]",
        "[TOOL_RESULTS]",
        "[/TOOL_RESULTS]",
    ],
    {"bos_token": "<s>", "eos_token": "</s>"},
    "</s>",
)
# name: (control tokens, tokenizer settings, the token that ends a turn)
MODELS = {
    **dict.fromkeys(
        ["Qwen2.5-0.5B-Instruct", "Qwen3-0.6B", "Qwen3-8B", "Qwen3-30B-A3B", "Qwen3.5-0.8B"], QWEN
    ),
    **dict.fromkeys(["Llama-3.1-8B-Instruct", "Llama-3.2-1B-Instruct"], LLAMA),
    **dict.fromkeys(["gemma-2-2b-it", "gemma-3-1b-it", "gemma-3-4b-it"], GEMMA),
    "gemma-4-E2B-it": GEMMA4,
    "Mistral-7B-Instruct-v0.3": MISTRAL,
}


def _family(bos, eos, end, *others):
    control = list(dict.fromkeys(filter(None, [bos, eos, end, *others])))
    return control, {"eos_token": eos} | ({"bos_token": bos} if bos else {}), end


def _full_width(*names):
    """DeepSeek's spelling of control tokens."""
    return ["<\uff5c" + name.replace(" ", "\u2581") + "\uff5c>" for name in names]


DEEPSEEK = _family(
    *_full_width("begin of sentence", "end of sentence", "end of sentence", "User", "Assistant")
)
# Templates that come without a model.
OTHERS = {
    "cohere": _family(
        "<BOS_TOKEN>",
        "<|END_OF_TURN_TOKEN|>",
        "<|END_OF_TURN_TOKEN|>",
        *(f"<|{name}_TOKEN|>" for name in ("START_OF_TURN", "SYSTEM", "USER", "CHATBOT")),
    ),
    "deepseek_r1_distill": DEEPSEEK,
    "deepseek_v3": DEEPSEEK,
    "exaone4": _family(
        None,
        "[|endofturn|]",
        "[|endofturn|]",
        "[|system|]",
        "[|user|]",
        "[|assistant|]",
        "[|tool|]",
    ),
    "gemma4": GEMMA4,
    "llama4": _family(
        "<|begin_of_text|>",
        "<|eot|>",
        "<|eot|>",
        *(f"<|{name}_{side}|>" for name in ("header", "python") for side in ("start", "end")),
    ),
    "mistral_v2v3": MISTRAL,
    "mistral_v3_tekken": MISTRAL,
    "mistral_v7_tekken": _family(
        "<s>", "</s>", "</s>", "[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"
    ),
    "nemotron_h": QWEN,
    "phi3": _family(None, "<|endoftext|>", "<|end|>", "<|system|>", "<|user|>", "<|assistant|>"),
    "phi_4": _family(None, "<|im_end|>", "<|im_end|>", "<|im_start|>", "<|im_sep|>"),
}
ALL = MODELS | OTHERS


def source(shared, name):
    """The Jinja of a model's template, or of one that comes without a model."""
    if name in OTHERS:
        return (shared / "hf/templates" / f"{name}.jinja").read_text()
    folder = shared / "hf" / name
    files = list(folder.glob("*.jinja"))
    return (
        files[0].read_text()
        if files
        else json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    )


def tokenizer(shared, name):
    control, settings, _ = ALL[name]
    with tempfile.TemporaryDirectory() as path:
        tiny.write_tokenizer(Path(path), control, chat_template=source(shared, name), **settings)
        return load_tokenizer(Path(path))


def codec(shared, name):
    return ChatCodec(tokenizer(shared, name))
