"""Makes sure that a folder holds one job, and that one process at a time works on it."""

import contextlib
import dataclasses
import fcntl
import json
import os
import zlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from tunix_like.config.training import TrainingConfig
from tunix_like.devices import arrays, sharding
from tunix_like.devices.programs import program
from tunix_like.errors import UserError, require
from tunix_like.models.snapshot import Snapshot, Weights

JOB_FILE = "job.json"
OUTPUTS = (
    *("metrics.jsonl", "samples.jsonl", "eval.jsonl", "dropped.jsonl", "settings.json", "report.html", "trace.json"),
    *("model", "adapter", "best", "profile.txt"),
)
# Settings that change how long or how fast a job runs, or what it shows, but not what it learns at each step.
FREE_TO_CHANGE = {
    *("output_dir", "checkpoint_dir", "checkpoint_every", "max_steps", "num_epochs", "eval_every"),
    *("keep_best", "patience", "best_metric"),
    *("micro_batch_tokens", "recompute", "decode_batch_size", "max_skipped_steps"),
    *("compute_dtype", "failed_kernels"),
    *("model", "progress", "profile", "wandb_project"),  # a model is known by its weights, wherever they lie
}


def settings(*configs: Any) -> dict[str, Any]:
    """The fields of those configs that are not None."""
    fields = {field.name: getattr(one, field.name) for one in configs if one for field in dataclasses.fields(one)}
    return json.loads(_as_json(fields))


def digest(value: Any) -> int:
    return zlib.crc32(_as_json(value).encode())


def _as_json(value: Any) -> str:
    """An object that JSON has no form for stands as the name of its type."""
    return json.dumps(
        value, skipkeys=True, default=lambda x: x.item() if isinstance(x, np.generic) else type(x).__name__
    )


@program()
def _checksum(weights: Weights) -> jax.Array:
    bits = (jax.lax.bitcast_convert_type(w.astype(jnp.float32), jnp.uint32) for w in weights.values())
    return sum(((x ^ (x >> 16)).sum() for x in bits), jnp.uint32(0))


def fingerprint(model: Snapshot) -> int:
    """A sum of the weights' bits. Being a sum of integers, it is the same on any mesh."""
    with sharding.using(model.mesh):
        return sum(map(int, arrays.fetch([_checksum(part.trained | part.frozen) for part in model.parts.values()])))


def checkpoint_folder(config: TrainingConfig) -> epath.Path | None:
    """Where a run with these settings saves, if it does."""
    given = config.checkpoint_dir or (config.output_dir and f"{config.output_dir}/checkpoints")
    if not given:
        return None
    return epath.Path(given if "://" in given else Path(given).expanduser().resolve())


def stored_job(config: TrainingConfig) -> dict[str, Any] | None:
    """What identifies the job whose checkpoints a run with these settings would go on from, if there is one."""
    folder = checkpoint_folder(config)
    if folder is None or not folder.exists() or not any(path.name.isdigit() for path in folder.iterdir()):
        return None
    return json.loads((folder / JOB_FILE).read_text())


def claim(
    output: Path | None, checkpoints: epath.Path, job: dict[str, Any], recipe: str | None
) -> contextlib.ExitStack:
    """Refuses another job's folder without touching it. The lock lasts until the stack closes or the process dies."""
    job = {name: value for name, value in job.items() if name not in FREE_TO_CHANGE}
    records = [folder / JOB_FILE for folder in (checkpoints, output) if folder]
    saved = checkpoints.exists() and any(not path.name.startswith(JOB_FILE) for path in checkpoints.iterdir())
    # A job that failed before its first step has left nothing to protect.
    stepped = (saved and any(path.name.isdigit() for path in checkpoints.iterdir())) or (
        output and (output / "metrics.jsonl").exists()
    )
    for record in (record for record in records if stepped and record.exists()):
        stored = json.loads(record.read_text())
        changed = [
            f"{name} was {old!r} and is {job.get(name)!r}" for name, old in stored.items() if job.get(name) != old
        ]
        other_weights = any(text.startswith(("starting weights", "reference was", "teacher")) for text in changed)
        hint = " Weights that were rounded to another compute_dtype count as other weights." if other_weights else ""
        require(
            not changed, f"{record.parent} holds another job: {'; '.join(changed[:3])}. Choose another folder.{hint}"
        )
    taken = [str(checkpoints)] if saved and not records[0].exists() else []
    if output and not all(record.exists() for record in records):
        taken += [name for name in OUTPUTS if (output / name).exists()]
        for name, ours in {"config.yaml": recipe, JOB_FILE: json.dumps(job, indent=2)}.items():
            taken += (
                [name] if ours and (output / name).is_file() and (output / name).read_bytes() != ours.encode() else []
            )
    require(
        not taken, f"{output or checkpoints} already holds {', '.join(taken)} of another job. Choose another folder."
    )
    with contextlib.ExitStack() as stack:
        checkpoints.mkdir(parents=True, exist_ok=True)
        for folder in {output, None if "://" in str(checkpoints) else Path(checkpoints)} - {None}:
            assert folder
            folder.mkdir(parents=True, exist_ok=True)
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise UserError(f"{output or checkpoints} is in use by a job that is still running.") from error
        for record in records:
            (partial := record.with_suffix(".json.partial")).write_text(json.dumps(job, indent=2))
            partial.replace(record)
        if output and recipe:
            (output / "config.yaml").write_bytes(recipe.encode())
        return stack.pop_all()
