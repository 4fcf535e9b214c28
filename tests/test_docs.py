import dataclasses
import re
from pathlib import Path

import pytest

import tunix_like as tl
from tests import tiny
from tunix_like.cli.commands import COMMANDS

ROOT = Path(__file__).parent.parent
PAGES = [
    path
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if "```python" in path.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_a_pages_code_runs_on_a_tiny_model(page, tmp_path, monkeypatch):
    load, config, loads = tl.load, tl.TrainingConfig, []

    def tiny_model(name, **options):
        loads.append(name)
        return load(name if Path(name).is_dir() else tiny.folder(), mesh=tiny.ONE_DEVICE, **options)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tl, "load", tiny_model)
    monkeypatch.setattr(
        tl,
        "TrainingConfig",
        lambda **options: config(**options | {"max_steps": 1, "batch_size": 2}),
    )
    exec(
        "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)),
        {"__name__": __name__},
    )
    assert loads


def test_the_reference_names_every_command_setting_and_public_name():
    named = set(re.findall(r"`([\w-]+)", (ROOT / "docs/reference.md").read_text()))
    settings = [
        field.name
        for kind in (tl.TrainingConfig, tl.RolloutConfig)
        for field in dataclasses.fields(kind)
    ]
    assert {*COMMANDS, *settings, *tl.__all__} - named == set()


def test_every_link_leads_to_a_file_and_a_heading():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for target, heading in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)
            titles = (
                re.findall(r"(?m)^#+ (.*)", (page.parent / target).read_text()) if heading else [""]
            )
            assert heading in [
                title.lower().replace(",", "").replace(" ", "-") for title in titles
            ], (page, heading)
