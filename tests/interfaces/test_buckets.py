"""Runs with their folder, data and model at gs://, against an emulator on this machine."""

import itertools
import json
import os
import signal
import subprocess
import sys
import time
import urllib.request

import portpicker
import pytest
import safetensors.numpy

from tests import jobs, tiny

pytestmark = [pytest.mark.interfaces, pytest.mark.xdist_group("buckets")]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """Every client is anonymous, and is told that all of Google's services are at the emulator."""
    port = portpicker.pick_unused_port()
    address = f"127.0.0.1:{port}"
    command = [sys.executable, "-m", "tests.interfaces.emulator", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        while portpicker.is_port_free(port) and server.poll() is None:
            time.sleep(0.05)
        yield os.environ | {
            "STORAGE_EMULATOR_HOST": f"http://{address}",
            "FSSPEC_GS": json.dumps({"token": "anon"}),
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "TENSORSTORE_GCS_HTTP_URL": f"http://{address}",
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "anonymous",
            "CLOUDSDK_CONFIG": str(tmp_path_factory.mktemp("no-credentials")),
            "NO_GCE_CHECK": "true",
            **dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"], address),
            "NO_PROXY": "127.0.0.1",
            "JAX_PLATFORMS": "cpu",
        }
        server.terminate()


def url_of(environment, name):
    return f"{environment['STORAGE_EMULATOR_HOST']}/bucket/{name}"


def read(environment, name):
    with urllib.request.urlopen(url_of(environment, name)) as response:
        return response.read()


def write(environment, name, content):
    request = urllib.request.Request(url_of(environment, name), content, method="PUT")
    request.add_header("Content-Type", "application/octet-stream")
    urllib.request.urlopen(request).close()


def start(environment, machine, *arguments):
    """Starts Python on a new machine, which has an empty working folder and no copies of models."""
    machine.mkdir()
    return subprocess.Popen(
        [sys.executable, *arguments],
        cwd=machine,
        env=environment | {"XDG_CACHE_HOME": f"{machine}/cache", "TMPDIR": str(machine)},
        stderr=subprocess.PIPE,
        text=True,
    )


def test_a_killed_run_resumes_on_an_empty_machine_to_the_same_weights(environment, tmp_path):
    local = jobs.flags("sft", tmp_path, "--mesh", '{"fsdp": 1}', "--keep_best")
    command = ["-m", "tunix_like", *local, "--eval_fraction", "0.2", "--eval_every", "4"]
    for file in [*tiny.folder().iterdir(), tmp_path / "rows.jsonl"]:
        folder = "data" if file.suffix == ".jsonl" else "base"
        write(environment, f"{folder}/{file.name}", file.read_bytes())
    paths = {
        str(tiny.folder()): "gs://bucket/base",
        f"{tmp_path}/rows.jsonl": "gs://bucket/data/rows.jsonl",
    }
    remote = [*(paths.get(flag, flag) for flag in command), "--output_dir", "gs://bucket/run"]

    unbroken = start(environment, tmp_path / "unbroken", *command, "--output_dir", "out")
    with start(environment, tmp_path / "first", *remote) as first:
        said = list(itertools.takewhile(lambda line: "step 8/" not in line, first.stderr))
        first.kill()
        assert first.wait() == -signal.SIGKILL, "".join(said)
    said = jobs.finish(start(environment, tmp_path / "second", *remote))
    assert "Going on from step" in said and "The trained model is in gs://bucket/run/model" in said
    jobs.finish(unbroken)

    expected = tmp_path / "unbroken/out"
    for name in ("model/model.safetensors", "best/model.safetensors"):
        weights = safetensors.numpy.load(read(environment, f"run/{name}"))
        tiny.assert_close(weights, safetensors.numpy.load_file(expected / name), 0)
    logged = map(json.loads, read(environment, "run/metrics.jsonl").splitlines())
    assert [line["loss"] for line in logged] == [line["loss"] for line in jobs.logged(expected)]
    assert b"token_accuracy" in read(environment, "run/report.html")

    jobs.finish(start(environment, tmp_path / "third", "-c", LATER_COMMANDS))


LATER_COMMANDS = """
import contextlib, io, json, pathlib
import pytest
import tunix_like as tl
from tunix_like import buckets
from tunix_like.cli.main import main
from tunix_like.models.hf import bucket_models

def printed(command):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(command.split())
    return output.getvalue()

steps = {name.split("/")[0] for name in buckets.files("gs://bucket/run/checkpoints")}
assert steps == {"10", "12", "job.json"}, steps

results = json.loads(printed(
    "eval --config gs://bucket/run/config.yaml --model gs://bucket/run/checkpoints/12 "
    "--compare_to gs://bucket/run/model"
))
assert results["difference/loss"] == 0

printed("sft --branch_from gs://bucket/run/checkpoints/10 --output_dir gs://bucket/branch")
printed("report gs://bucket/run gs://bucket/branch")
assert "branch" in pathlib.Path("report.html").read_text()

# An export that is cut off after its commit is whole to a reader, and the next one tidies up.
def has_scalar_head():
    return tl.load("gs://bucket/run/model", mesh={"fsdp": 1})[0].has_scalar_head

model, tokenizer = tl.load("gs://bucket/base", mesh={"fsdp": 1})
tl.RewardLearner(model, tokenizer)
assert not has_scalar_head()
with pytest.MonkeyPatch.context() as patch:
    patch.setattr(bucket_models, "finish_interrupted", lambda folder: None)
    tl.export(model, tokenizer, "gs://bucket/run/model")
assert has_scalar_head()
tl.export(*tl.load("gs://bucket/base", mesh={"fsdp": 1}), "gs://bucket/run/model")
assert not has_scalar_head()
assert all("/" not in name for name in buckets.files("gs://bucket/run/model"))

with pytest.raises(tl.UserError, match="There is no bucket gs://absent"):
    tl.SFTLearner(*tl.load("gs://bucket/base"), None, tl.TrainingConfig(output_dir="gs://absent/a")
    ).train([{"text": "abc"}])
with pytest.raises(tl.UserError, match="There is no model at gs://bucket/absent"):
    tl.load("gs://bucket/absent")
"""
