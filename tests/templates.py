"""Real chat templates on a tokenizer of one byte a token."""

import json
import tempfile
from pathlib import Path

from tests import tiny
from tunix_like.data.chat import ChatCodec
from tunix_like.models.folder import load_tokenizer

QWEN = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"], {"eos_token": "<|im_end|>"}, "<|im_end|>"
LLAMA = (
    ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>", "<|python_tag|>"],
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
    **dict.fromkeys(["Qwen2.5-0.5B-Instruct", "Qwen3-0.6B", "Qwen3-8B", "Qwen3-30B-A3B", "Qwen3.5-0.8B"], QWEN),
    **dict.fromkeys(["Llama-3.1-8B-Instruct", "Llama-3.2-1B-Instruct"], LLAMA),
    **dict.fromkeys(["gemma-2-2b-it", "gemma-3-1b-it", "gemma-3-4b-it"], GEMMA),
    "gemma-4-E2B-it": GEMMA4,
    "Mistral-7B-Instruct-v0.3": MISTRAL,
}


def codec(shared, name):
    folder, (control, settings, _) = shared / "hf" / name, MODELS[name]
    files = list(folder.glob("*.jinja"))
    template = (
        files[0].read_text() if files else json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    )
    with tempfile.TemporaryDirectory() as path:
        tiny.write_tokenizer(Path(path), control, chat_template=template, **settings)
        return ChatCodec(load_tokenizer(Path(path)))
