"""Reads and writes safetensors files, single or sharded, a slice or a file at a time."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from jax.sharding import NamedSharding

from tunix_like.devices import arrays, simulation
from tunix_like.errors import UserError, require
from tunix_like.models.hf.folder import read_json

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
FILE_BYTES = 4 * 2**30
DTYPES = {"F64": jnp.float64, "F32": jnp.float32, "F16": jnp.float16, "BF16": jnp.bfloat16}


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers would read, which prefers a single file to an index."""
    if (folder / SINGLE).is_file():
        return [folder / SINGLE]
    if (folder / INDEX).is_file():
        return [
            folder / Path(name).name
            for name in sorted(set(read_json(folder / INDEX)["weight_map"].values()))
        ]
    return []


class StoredTensors:
    """The tensors of some files, by name. Nothing is read until it is asked for."""

    def __init__(self, files: list[Path]) -> None:
        self._slices: dict[str, Any] = {}
        self._files: dict[str, Any] = {}
        self.metadata: dict[str, str] = {}
        for path in files:
            require(path.is_file(), f"{path} is missing.")
            try:
                file = safetensors.safe_open(path, framework="numpy")
            except safetensors.SafetensorError as error:
                raise UserError(f"{path} is damaged or incomplete: {error}") from error
            self._slices |= {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118  (not a dict)
            self._files |= dict.fromkeys(file.keys(), file)
            self.metadata |= file.metadata() or {}
        self.dtypes = {
            name: DTYPES.get(tensor.get_dtype()) for name, tensor in self._slices.items()
        }

    def host(self, name: str) -> np.ndarray:
        return self._files[name].get_tensor(name)

    def read(
        self, names: list[str], shape: tuple[int, ...], placement: NamedSharding, dtype: Any
    ) -> jax.Array:
        """One tensor, or several stacked. It reads only the slices that this process's devices hold."""
        stacked, tensors = len(names) > 1, [self._slices[name] for name in names]
        for name, tensor in zip(names, tensors, strict=True):
            found, wanted = tuple(tensor.get_shape()), shape[stacked:]
            require(
                found == wanted,
                f"The weight {name} has shape {found}, but the config implies {wanted}.",
            )
            require(
                self.dtypes[name],
                f"The weight {name} is {tensor.get_dtype()}. Supported: {', '.join(DTYPES)}.",
            )

        def piece(index: Any) -> np.ndarray:
            found = (
                np.stack([tensor[index[1:]] for tensor in tensors[index[0]]])
                if stacked
                else tensors[0][index]
            )
            return found.astype(dtype, copy=False)

        return arrays.read_weight(shape, dtype, placement, piece)


@dataclass
class AssumedTensors:
    """Stands for the tensors in a dry run, which never reads a slice."""

    dtypes: dict[str, Any]

    def read(
        self, names: list[str], shape: tuple[int, ...], placement: NamedSharding, dtype: Any
    ) -> jax.Array:
        dry_run = simulation.current()
        assert dry_run
        return dry_run.allocate(shape, dtype, placement, arrays.WEIGHTS)


Tensors = StoredTensors | AssumedTensors


def write_file(path: Path, tensors: Mapping[str, np.ndarray], **metadata: str) -> None:
    """Writes one file, with the permissions that any new file would get."""
    path.touch()
    mode = path.stat().st_mode
    # safetensors writes an array's buffer as it lies, whatever its strides.
    contiguous = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    safetensors.numpy.save_file(contiguous, path, metadata={"format": "pt"} | metadata)
    path.chmod(mode)  # it puts a private temporary file in the place of ours


def write(folder: Path, sizes: Mapping[str, int], fetch: Callable[[str], np.ndarray]) -> None:
    """Writes the tensors named in `sizes` (their bytes), holding one file's worth in memory at a time."""
    groups: list[list[str]] = [[]]
    used = 0
    for name, size in sizes.items():
        if groups[-1] and used + size > FILE_BYTES:
            groups.append([])
            used = 0
        groups[-1].append(name)
        used += size
    places: dict[str, str] = {}
    for i, names in enumerate(groups, 1):
        file = SINGLE if len(groups) == 1 else f"model-{i:05d}-of-{len(groups):05d}.safetensors"
        write_file(folder / file, {name: fetch(name) for name in names})
        places |= dict.fromkeys(names, file)
    if len(groups) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
        (folder / INDEX).write_text(json.dumps(index, indent=2))
