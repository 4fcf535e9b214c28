import json

import pytest


@pytest.fixture
def files(tmp_path, monkeypatch):
    """A current folder with a few rows of each kind."""
    monkeypatch.chdir(tmp_path)
    rows = {
        "gsm8k": [{"question": f"What is {i} + 2?", "answer": f"#### {i + 2}"} for i in range(4)],
        "pairs": [
            {"prompt": f"{i} + 2 =", "chosen": f" {i + 2}", "rejected": " 0"} for i in range(4)
        ],
    }
    for name, some in rows.items():
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in some))
    (tmp_path / "source.txt").write_text("A cat.\nA dog.\nA hen.\n")
    (tmp_path / "reference.txt").write_text("Eine Katze.\nEin Hund.\nEine Henne.\n")
    return tmp_path
