"""An export's model card, and its upload to a stand-in for the hub on this machine."""

import base64
import http.server
import json
import threading

import huggingface_hub
import pytest
import yaml

import tunix_like as tl
from tests import jobs, tiny
from tunix_like.cli.main import main

ROWS = [{"prompt": f"secret {i}", "chosen": "yes", "rejected": "no"} for i in range(4)]


class Hub(http.server.BaseHTTPRequestHandler):
    """Answers the calls of an upload. The server's `repos` has each one's privacy and files."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        repos = self.server.repos
        if not self.may_write:
            return self.answer({"error": "No write access"}, 403)
        if self.path == "/api/repos/create":
            wanted = json.loads(body)
            name = f"{wanted.get('organization') or 'me'}/{wanted['name']}"
            is_private = wanted.get("private") or wanted.get("visibility") == "private"
            repos.setdefault(name, {"private": is_private, "files": {}})
            return self.answer({"url": f"{huggingface_hub.constants.ENDPOINT}/{name}"})
        if "/preupload/" in self.path:
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            return self.answer({"files": [file | mode for file in json.loads(body)["files"]]})
        if "/commit/" in self.path:
            for line in map(json.loads, body.splitlines()[1:]):
                path = line["value"]["path"]
                if line["key"] == "deletedFile":
                    del self.repo["files"][path]
                else:
                    self.repo["files"][path] = base64.b64decode(line["value"]["content"])
            url = f"{huggingface_hub.constants.ENDPOINT}/me/model/commit/0"
            return self.answer({"commitUrl": url, "commitOid": "0"})
        assert self.path == "/api/validate-yaml"
        self.answer({})

    def do_GET(self):
        if self.path.endswith("/auth-check/write") and not self.may_write:
            return self.answer({"error": "No write access"}, 403)
        if "/resolve/" in self.path:
            return self.send(self.server.repos["me/model"]["files"]["README.md"])
        if not self.path.startswith("/api/models/"):
            return self.answer({}, 404)
        if "/tree/" in self.path:
            entry = {"type": "file", "size": 1, "oid": "0"}
            return self.answer([entry | {"path": path} for path in self.repo["files"]])
        self.answer({"id": "me/model", "private": self.repo["private"]})

    do_HEAD = do_GET

    @property
    def may_write(self):
        return self.headers["Authorization"] == "Bearer hf_mine"

    @property
    def repo(self):
        return self.server.repos["/".join(self.path.partition("?")[0].split("/")[3:5])]

    def answer(self, content, status=200):
        self.send(json.dumps(content).encode(), status)

    def send(self, body, status=200):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", "0")
        self.send_header("X-Repo-Commit", "0" * 40)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def repos(monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.repos = {}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
        file_url = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", file_url)
        monkeypatch.setenv("HF_TOKEN", "hf_mine")
        yield server.repos
        server.shutdown()


def test_the_card_tells_each_stage_and_names_no_data_and_no_path(tmp_path, monkeypatch):
    base = tiny.folder(_name_or_path="/home/secret")
    monkeypatch.setattr("tunix_like.models.hf.hub.download", lambda *_: base)
    config = tiny.training(output_dir=tmp_path / "sft", learning_rate=0.01, batch_size=2)
    last = tl.SFTLearner(*tiny.load("some/base"), None, config).train(ROWS, ROWS[:2])[-1]
    model, tokenizer = tiny.load(tmp_path / "sft/model", lora=tl.LoRAConfig(rank=2))
    tl.DPOLearner(model, tokenizer, tl.DPOConfig(beta=0.3), tiny.training()).train(ROWS)
    folder = tl.export(model, tokenizer, tmp_path / "both")

    _, metadata, card = (folder / "README.md").read_text().split("---\n", 2)
    assert yaml.safe_load(metadata)["base_model"] == "some/base"
    assert "`sft`, 2 steps" in card and "`dpo`, 1 step\n" in card
    assert f" | {last['eval/loss']:.4g} |" in card and "| At step 0 | At step 2 |" in card
    assert "| `learning_rate` | `0.01` |" in card and "| `beta` | `0.3` |" in card
    for file in folder.iterdir():
        for private in (b"secret", bytes(tmp_path), bytes(base)):
            assert private not in file.read_bytes(), file


def test_a_card_that_the_user_edited_stays(loaded, tmp_path):
    card = tl.export(*loaded, tmp_path) / "README.md"
    tl.RewardLearner(*loaded)
    tl.export(*loaded, tmp_path)
    assert "This reward model" in card.read_text()
    edited = card.read_text().replace("# Model card", "# Mine")
    card.write_text(edited)
    tl.export(*loaded, tmp_path)
    assert card.read_text() == edited


def test_a_run_uploads_its_model_and_nothing_else_in_private(repos, tmp_path):
    flags = jobs.flags("sft", tmp_path, "--mesh", '{"fsdp": 1}', "--max_steps", "1")
    main([*flags, "--output_dir", f"{tmp_path}/out", "--push_to_hub", "model"])
    exported = {file.name: file.read_bytes() for file in (tmp_path / "out/model").iterdir()}
    assert repos == {"me/model": {"private": True, "files": exported}}

    (tmp_path / "out/model/rows.json").write_text("[]")
    own_files = {"LICENSE": b"", "README.md": b"Mine"}
    repos["me/model"]["files"] |= {"model-00001-of-00002.safetensors": b""} | own_files
    tl.push_to_hub(tmp_path / "out/model", "me/model")
    assert repos["me/model"]["files"] == exported | own_files
    assert not yaml.safe_load((tmp_path / "out/config.yaml").read_text()).get("push_to_hub")
    with pytest.raises(tl.UserError, match="takes the name of a repository"):
        tl.push_to_hub(tmp_path / "out/model", "false")


def test_a_public_repository_must_be_asked_for(repos, folder, tmp_path, capsys):
    repos["me/model"] = {"private": False, "files": {}}
    flags = ["export", f"--model={folder}", f"--output_dir={tmp_path}", "--push_to_hub=me/model"]
    with pytest.raises(SystemExit):
        main(flags)
    assert "is public" in capsys.readouterr().err and not repos["me/model"]["files"]
    main([*flags, "--hub_public"])
    assert "README.md" in repos["me/model"]["files"]


def test_a_read_only_token_stops_a_run_before_it_trains(repos, loaded, tmp_path, monkeypatch):
    repos["a/b"] = {"private": True, "files": {}}
    monkeypatch.setenv("HF_TOKEN", "hf_other")
    learner = tl.SFTLearner(*loaded, None, tiny.training(output_dir=tmp_path, push_to_hub="a/b"))
    with pytest.raises(tl.UserError, match="upload to a/b: No write access"):
        learner.train(ROWS)
    assert learner.steps_done == 0


def test_an_adapter_on_a_local_base_is_not_uploaded(repos, tmp_path):
    tl.export(*tiny.load(lora=tl.LoRAConfig(rank=2)), tmp_path, merge=False)
    with pytest.raises(tl.UserError, match="is not on the hub"):
        tl.push_to_hub(tmp_path, "me/model")
    assert not repos
