import os
import subprocess
import sys

import pytest

from tests import jobs

pytestmark = pytest.mark.interfaces


def test_metrics_and_settings_reach_an_offline_run_which_a_resumed_job_continues(tmp_path):
    from wandb.proto.wandb_internal_pb2 import Record

    flags = jobs.flags(
        "sft", tmp_path, "--wandb_project", "trial", "--output_dir", str(tmp_path / "run")
    )
    for steps in ("2", "3"):
        command = [sys.executable, "-m", "tunix_like", *flags, "--max_steps", steps]
        done = subprocess.run(
            command, env=os.environ | {"WANDB_MODE": "offline"}, capture_output=True, text=True
        )
        assert done.returncode == 0 and "wandb" not in done.stderr.replace(str(tmp_path), ""), (
            done.stderr
        )

    def records(path):
        """After the file's header, each record has a checksum, a length and a kind.

        These few fit in one block.
        """
        data, at = path.read_bytes(), 7
        while at < len(data):
            size = int.from_bytes(data[at + 4 : at + 6], "little")
            yield Record.FromString(data[at + 7 : (at := at + 7 + size)])

    found = [
        record
        for path in sorted(tmp_path.glob("run/wandb/offline-*/*.wandb"))
        for record in records(path)
    ]
    runs = [record.run for record in found if record.HasField("run")]
    assert len({(run.project, run.run_id) for run in runs}) == 1 and runs[0].project == "trial"
    assert {item.key: item.value_json for item in runs[0].config.update}["batch_size"] == "4"
    logged = [
        {item.key or item.nested_key[0]: float(item.value_json) for item in one.history.item}
        for one in found
    ]
    expected = [(line["step"], line["loss"]) for line in jobs.logged(tmp_path / "run")]
    assert [(line["step"], line["loss"]) for line in logged if line] == expected and len(
        expected
    ) == 3
