"""Reads safetensors files a slice at a time, and writes them a file at a time."""

import functools
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from tunix_like.devices import arrays, simulation
from tunix_like.errors import UserError, require
from tunix_like.models.hf.folder import read_json

# A model's weights are in one file, or in several that an index lists.
SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
# `write` starts a new file before one would grow past this size.
FILE_BYTES = 4 * 2**30
# A model that was saved after `torch.compile` has this in its tensors' names.
COMPILED = "_orig_mod."
DTYPES = {"F64": jnp.float64, "F32": jnp.float32, "F16": jnp.float16, "BF16": jnp.bfloat16}


class _LazyTensor(Protocol):
    """The result of safetensors' `get_slice`, which reads only the part that is indexed."""

    def get_shape(self) -> list[int]: ...

    def get_dtype(self) -> str: ...

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray: ...


def weight_files(folder: Path) -> list[Path]:
    """Returns the files that transformers would read, which prefers a single file to an index."""
    if (folder / SINGLE).is_file():
        return [folder / SINGLE]
    if (folder / INDEX).is_file():
        file_names = set(read_json(folder / INDEX)["weight_map"].values())
        # Only the last part of a name counts, so an index can't point outside the folder.
        return [folder / Path(name).name for name in sorted(file_names)]
    return []


class StoredTensors:
    """The tensors of some safetensors files, by name. Nothing is read until it is asked for.

    Attributes:
        metadata: The metadata of all of the files.
        dtypes: Each tensor's dtype, or None if it is not one of `DTYPES`.
    """

    def __init__(self, files: list[Path]) -> None:
        self._tensors: dict[str, _LazyTensor] = {}
        self._readers: dict[str, Callable[[], np.ndarray]] = {}
        self.metadata: dict[str, str] = {}
        for path in files:
            file = _open(path)
            for key in file.keys():  # noqa: SIM118  (not a dict)
                name = key.replace(COMPILED, "")
                self._tensors[name] = file.get_slice(key)
                self._readers[name] = functools.partial(file.get_tensor, key)
            self.metadata |= file.metadata() or {}
        self.dtypes = {
            name: DTYPES.get(tensor.get_dtype()) for name, tensor in self._tensors.items()
        }

    def host(self, name: str) -> np.ndarray:
        """Reads a whole tensor into the host's memory."""
        return self._readers[name]()

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._tensors[name].get_shape())

    def read(
        self, names: list[str], shape: tuple[int, ...], placement: NamedSharding, dtype: DTypeLike
    ) -> jax.Array:
        """Reads one tensor onto devices, or several that are stacked along a new first axis.

        `shape` is that of the result. Each process reads only the slices that its devices hold.
        """
        is_stacked = len(names) > 1
        tensors = [self._tensors[name] for name in names]
        for name in names:
            self._require_readable(name, shape[1:] if is_stacked else shape)

        def read_shard(index: tuple[slice, ...]) -> np.ndarray:
            if not is_stacked:
                return tensors[0][index].astype(dtype, copy=False)
            slices = [tensor[index[1:]] for tensor in tensors[index[0]]]
            return np.stack(slices).astype(dtype, copy=False)

        return arrays.read_weight(shape, dtype, placement, read_shard)

    def read_transposed(
        self, name: str, shape: tuple[int, ...], placement: NamedSharding, dtype: DTypeLike
    ) -> jax.Array:
        """Reads the transpose of a matrix onto devices. `shape` is that of the result."""
        self._require_readable(name, shape[::-1])
        matrix = self.host(name).T.astype(dtype, order="C")
        return arrays.read_weight(shape, dtype, placement, matrix.__getitem__)

    def _require_readable(self, name: str, expected_shape: tuple[int, ...]) -> None:
        tensor = self._tensors[name]
        stored_shape = self.shape(name)
        require(
            stored_shape == expected_shape,
            f"The weight {name} has shape {stored_shape}, but the config implies {expected_shape}.",
        )
        require(
            self.dtypes[name],
            f"The weight {name} is {tensor.get_dtype()}. Supported: {', '.join(DTYPES)}.",
        )


def _open(path: Path) -> safetensors.safe_open:
    require(path.is_file(), f"{path} is missing.")
    try:
        return safetensors.safe_open(path, framework="numpy")
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged or incomplete: {error}") from error


@dataclass
class AssumedTensors:
    """Stands in for `StoredTensors` in a dry run, which needs no weight files."""

    dtypes: dict[str, DTypeLike]

    def read(
        self, names: list[str], shape: tuple[int, ...], placement: NamedSharding, dtype: DTypeLike
    ) -> jax.Array:
        """Returns a placeholder, which takes the tensor's memory in the dry run."""
        dry_run = simulation.current()
        assert dry_run
        return dry_run.allocate(shape, dtype, placement, arrays.WEIGHTS)


Tensors = StoredTensors | AssumedTensors


def write_file(path: Path, tensors: Mapping[str, np.ndarray], **metadata: str) -> None:
    """Writes one safetensors file, with the permissions that any new file would get."""
    path.touch()
    default_mode = path.stat().st_mode
    # safetensors writes an array's buffer as it lies, whatever its strides.
    contiguous = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    safetensors.numpy.save_file(contiguous, path, metadata={"format": "pt"} | metadata)
    path.chmod(default_mode)  # safetensors has put a private temporary file in the place of ours


def write(folder: Path, sizes: Mapping[str, int], fetch: Callable[[str], np.ndarray]) -> None:
    """Writes a model's tensors, holding one file's worth of them in memory at a time.

    Args:
        folder: The folder to write to.
        sizes: The bytes of each tensor, by name.
        fetch: Returns a tensor, given its name. It is called once for each, in the order of
            `sizes`.
    """
    groups = _group_into_files(sizes)
    if len(groups) == 1:
        write_file(folder / SINGLE, {name: fetch(name) for name in sizes})
        return

    weight_map: dict[str, str] = {}
    for number, names in enumerate(groups, start=1):
        file_name = f"model-{number:05d}-of-{len(groups):05d}.safetensors"
        write_file(folder / file_name, {name: fetch(name) for name in names})
        weight_map |= dict.fromkeys(names, file_name)
    index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
    (folder / INDEX).write_text(json.dumps(index, indent=2))


def _group_into_files(sizes: Mapping[str, int]) -> list[list[str]]:
    """Cuts the names into runs of at most `FILE_BYTES`. A larger tensor gets a file of its own."""
    groups: list[list[str]] = [[]]
    group_bytes = 0
    for name, size in sizes.items():
        if groups[-1] and group_bytes + size > FILE_BYTES:
            groups.append([])
            group_bytes = 0
        groups[-1].append(name)
        group_bytes += size
    return groups
