"""An export replaces the model in a folder whole, or not at all."""

import contextlib
import itertools
import os
import resource
import shutil
import stat

import pytest

import tunix_like as tl
from tests import tiny
from tunix_like.models.hf import folder as files
from tunix_like.models.hf import staging

OLD = {
    "config.json": '{"model_type": "old"}',
    "model-00001-of-00002.safetensors": "old",
    "model-00002-of-00002.safetensors": "old",
    "model.safetensors.index.json": "damaged",
    "tokenizer.json": "old",
    "additional_chat_templates/tool_use.jinja": "old",
}
NEW = {"config.json": '{"model_type": "new"}', "model.safetensors": "new", "tokenizer.json": "new"}
OWN = {"notes.txt": "mine"}


def write(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def contents(folder, hidden=True):
    found = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    return {
        name: path.read_text("latin-1")
        for name, path in found.items()
        if hidden or not name.startswith(".")
    }


def replace_with_new(folder):
    with staging.replacing(folder) as place:
        write(place, NEW)


@contextlib.contextmanager
def after_each_change(action):
    """Calls `action` after each change to a folder's entries, but for its own changes."""
    busy = []

    def followed(change):
        def call(*args, **kwargs):
            change(*args, **kwargs)
            if not busy:
                busy.append(True)
                try:
                    action()
                finally:
                    busy.clear()

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir", "mkdir"):
            patch.setattr(os, name, followed(getattr(os, name)))
        yield


def test_a_kill_at_any_moment_leaves_one_whole_model_and_the_next_export_cleans_up(tmp_path):
    folder, moments = write(tmp_path / "model", OLD | OWN), []
    # A copy of the folder is what a kill at that moment would leave.
    with after_each_change(
        lambda: moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
    ):
        replace_with_new(folder)

    outcomes = []
    for left in moments:
        seen_by_others = contents(left, hidden=False)
        assert seen_by_others in (OLD | OWN, NEW | OWN) or "config.json" not in seen_by_others
        outcomes.append(contents(files.locate(left, files.SMALL_FILES), hidden=False))
        assert outcomes[-1] in (OLD | OWN, NEW | OWN)
        replace_with_new(left)
        assert contents(left) == NEW | OWN and not list(left.glob(".*"))
    assert outcomes[0] == OLD | OWN and outcomes[-1] == NEW | OWN


def test_ctrl_c_at_any_moment_leaves_one_whole_model(tmp_path):
    for moment in itertools.count():
        folder, changes = write(tmp_path / str(moment), OLD | OWN), itertools.count()

        def interrupt(moment=moment, changes=changes):
            if next(changes) == moment:
                raise KeyboardInterrupt

        try:
            with after_each_change(interrupt):
                replace_with_new(folder)
        except KeyboardInterrupt:
            assert contents(folder) in (OLD | OWN, NEW | OWN)
        else:
            break
    assert moment > len(OLD) + len(NEW)


def test_a_running_export_is_left_alone(tmp_path):
    with staging.replacing(tmp_path) as place:
        write(place, NEW)
        with pytest.raises(tl.UserError, match="Another export is writing"):
            replace_with_new(tmp_path)
    assert contents(tmp_path) == NEW


@pytest.mark.parametrize("name", ["config.json", "vocab.json"])
def test_a_file_of_the_users_own_is_not_taken_for_an_earlier_model(tmp_path, name):
    with pytest.raises(tl.UserError, match=f"{name} belongs to no model"):
        replace_with_new(write(tmp_path, {name: "{}"}))
    assert contents(tmp_path) == {name: "{}"}


@pytest.mark.parametrize(("merge", "limit"), [(True, 20_000), (False, 100), (False, 4_000)])
def test_a_full_disk_is_one_line_and_keeps_the_earlier_export(tmp_path, merge, limit):
    """The limits stop three libraries, which write the weights, a JSON file and tokenizer.json."""
    loaded = tiny.load(lora=tl.LoRAConfig(rank=1, targets=["k_proj"]))
    before = contents(tl.export(*loaded, tmp_path, merge=merge))
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, usual[1]))
    try:
        with pytest.raises(tl.UserError, match=r"^Can't export to .*: File too large\. [^\n]*$"):
            tl.export(*loaded, tmp_path, merge=merge)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert contents(tmp_path) == before and not list(tmp_path.glob(".*"))


def test_an_adapter_is_not_merged_over_its_base(folder, tmp_path):
    base = shutil.copytree(folder, tmp_path / "base")
    (tmp_path / "link").symlink_to(base)
    fresh = tiny.load(base, lora=tl.LoRAConfig(rank=1))
    stored = tiny.load(tl.export(*fresh, tmp_path / "adapter", merge=False))
    for loaded, target in [(stored, base), (stored, tmp_path / "link"), (fresh, base)]:
        with pytest.raises(tl.UserError, match="is the adapter's base model"):
            tl.export(*loaded, target)
    assert contents(base) == contents(folder)


def test_nothing_of_an_earlier_tokenizer_stays(loaded, tmp_path):
    model, tokenizer = loaded
    tokenizer.chat_template = {"default": tiny.TEMPLATE, "rag": "earlier"}
    tl.export(model, tokenizer, tmp_path / "over")
    earlier = {
        "chat_template.json": '{"chat_template": "earlier"}',
        "special_tokens_map.json": '{"eos_token": "<earlier>"}',
        "added_tokens.json": '{"<earlier>": 259}',
        "tokenizer.model": "earlier",
        "preprocessor_config.json": "{}",
    }
    write(tmp_path / "over", earlier)
    tokenizer.chat_template = None
    over, afresh = (tl.export(model, tokenizer, tmp_path / name) for name in ("over", "afresh"))
    assert contents(over) == contents(afresh)
    assert files.load_tokenizer(over).chat_template is None


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o077, 0o600)])
@pytest.mark.parametrize("merge", [True, False])
def test_every_file_has_the_usual_permissions(tmp_path, umask, mode, merge):
    loaded = tiny.load(lora=tl.LoRAConfig(rank=1))
    usual = os.umask(umask)
    try:
        tl.export(*loaded, tmp_path, merge=merge)
    finally:
        os.umask(usual)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {mode}
