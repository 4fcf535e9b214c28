from pathlib import Path

import pytest

from tests import tiny

pytestmark = pytest.mark.interfaces
ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "path", sorted((ROOT / "colabs").glob("*.ipynb")), ids=lambda path: path.stem
)
@pytest.mark.xdist_group("pip")
def test_a_notebook_installs_trains_plots_shows_answers_and_exports(path, folder, files):
    import papermill

    sizes = {
        "SOURCE": str(ROOT),
        "MODEL": str(folder),
        "STEPS": 2,
        "MAX_TOKENS": 4,
        "OUTPUT": "run",
    }
    sizes |= (
        dict.fromkeys(("TRAIN_DATA", "TEST_DATA"), "gsm8k.jsonl") if "gsm8k" in path.name else {}
    )
    done = papermill.execute_notebook(
        path, files / "done.ipynb", sizes, progress_bar=False, cwd=files
    )
    outputs = [output for cell in done.cells for output in cell.get("outputs", [])]
    kinds = {kind for output in outputs for kind in output.get("data", {})}
    assert {"image/png", "application/vnd.jupyter.widget-view+json"} <= kinds
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    assert sum(output.get("text", "").count("\n--> ") for output in outputs) == 6
    assert sum(output.get("text", "").count("\ngold") for output in outputs) == 6
    assert (
        tiny.weights(tiny.load(files / "run/export")[0]).keys()
        == tiny.weights(tiny.load()[0]).keys()
    )
