"""Finds the YAML files that a command line stands on: in a bucket, or beside a checkpoint."""

import os
from pathlib import Path

from tunix_like.cli.flags import first_values
from tunix_like.errors import require

# A branch takes its parent's flags, but must not write to where its parent does.
NOT_INHERITED = ("output_dir", "checkpoint_dir")


def with_parents_flags(flags: list[str]) -> list[str]:
    """Puts the config.yaml of the run that `--branch_from` names before the flags, if any."""
    given = first_values(flags)
    if not given.get("branch_from") or "config" in given:
        return flags
    from tunix_like import buckets  # `--help` should not wait for its imports.

    config = buckets.absolute(given["branch_from"]).parent.parent / "config.yaml"
    buckets.check(config)
    if not (config.exists() and config.with_name("job.json").exists()):
        require(
            "model" in given,
            f"There is no run's config.yaml at {config}. --branch_from takes a step's folder, such "
            "as out/checkpoints/300. If that is not in its run's folder, give the run's --config.",
        )
        return flags
    resets = [f"--{name}=null" for name in NOT_INHERITED]
    return ["--config", os.fspath(config), *resets, *flags]


def with_local_configs(flags: list[str], scratch: Path) -> list[str]:
    """Replaces each `--config` that is in a bucket by a copy in `scratch`."""
    flags = [part for flag in flags for part in _split_config_flag(flag)]
    for i in range(1, len(flags)):
        if flags[i - 1] == "--config" and flags[i].startswith("gs://"):
            from tunix_like import buckets

            folder, _, name = flags[i].rpartition("/")
            require(name in buckets.files(folder, 1), f"There is no file {flags[i]}.")
            buckets.download(folder, [name], scratch / str(i))
            flags[i] = str(scratch / str(i) / name)
    return flags


def _split_config_flag(flag: str) -> list[str]:
    return flag.split("=", 1) if flag.startswith("--config=") else [flag]
