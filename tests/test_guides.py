"""Runs the commands of the guides: training on a tiny model, and serving on a real one."""

import os
import re
import shlex
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import portpicker
import pytest

from tests import tiny
from tunix_like.cli.main import main

GUIDES = Path(__file__).parents[1] / "docs/guides"


def blocks(page, language):
    """Returns the file name, if it has one, and the text of each block in this language."""
    return re.findall(rf"(?ms)^```{language} ?(\S*)\n(.*?)^```", (GUIDES / page).read_text())


def commands(page):
    lines = "".join(text for _, text in blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line) for line in lines]


def run_on_tiny_models(page):
    models = {tiny.SMOLLM2: tiny.folder(), "HuggingFaceTB/SmolLM2-135M": Path("base")}
    for program, command, *flags in commands(page):
        assert program == "tunix-like"
        flags = [str(models.get(flag, flag)) for flag in flags]
        short = {"sft": ["--max_steps", "2"], "generate": ["--max_tokens_to_generate", "4"]}
        mesh = [] if command == "inspect" else ["--mesh", '{"fsdp": 1}']
        main([command, *flags, *mesh, *short.get(command, [])])


def test_from_a_csv_to_a_score(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    ((name, text),) = blocks("csv-to-score.md", "csv")
    header, *rows = text.splitlines(keepends=True)
    Path(name).write_text(header + "".join(f"{i} {row}" for i in range(20) for row in rows))
    run_on_tiny_models("csv-to-score.md")
    said = capsys.readouterr().err
    assert re.search(r"evaluation at step 2 .* reward 0", said) and "95% interval" in said
    assert "card_arrival" in Path("answers.csv").read_text()


def test_chat_tuning_a_base_model(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("base").mkdir()
    for file in tiny.base_folder().iterdir():
        Path("base", file.name).write_bytes(file.read_bytes())
    tiny.write_tokenizer(Path("base"), eos_token=tiny.CONTROL[tiny.END_OF_TEXT])
    ((name, text),) = blocks("chat-tuning.md", "jsonl")
    Path(name).write_text("".join(text.replace("Name", f"{i}. Name") for i in range(40)))
    run_on_tiny_models("chat-tuning.md")
    said = capsys.readouterr().err
    assert "gets the default one" in said and "⟦Red.<|im_end|>⟧" in said
    assert "### Assistant" in tiny.load("chat/model")[1].chat_template
    assert tiny.TEMPLATE in tiny.load("chatml/model")[1].chat_template


@pytest.mark.parity
@pytest.mark.skipif("TUNIX_LIKE_LLAMA_CPP" not in os.environ, reason="It needs llama.cpp.")
def test_transformers_and_llama_cpp_serve_the_same_answer(tmp_path, monkeypatch):
    """vLLM's makers publish no build for a CPU, so its command is not run."""
    monkeypatch.chdir(tmp_path)
    installed = Path(os.environ["TUNIX_LIKE_LLAMA_CPP"])
    Path("llama.cpp").symlink_to(installed / "llama.cpp")
    port = str(portpicker.pick_unused_port())
    export, _, convert, serve = commands("serving.md")
    in_transformers, client = (text for _, text in blocks("serving.md", "python"))

    main([tiny.SMOLLM2 if word == "out/model" else word for word in export[1:]])
    names = {}
    exec(in_transformers, names)
    subprocess.run([sys.executable, *convert[1:]], check=True, capture_output=True)
    serve = [
        installed / "bin" / serve[0],
        *(port if word == "8000" else word for word in serve[1:]),
    ]
    with subprocess.Popen(serve, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None and not is_healthy(port):
                time.sleep(0.2)
            exec(client.replace("8000", port), names)
        finally:
            server.terminate()
    assert "Paris" in names["answer"] and names["choice"]["finish_reason"] == "stop"
    assert names["choice"]["message"]["content"] == names["answer"]


def is_healthy(port):
    try:
        urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
    except OSError:
        return False
    return True
