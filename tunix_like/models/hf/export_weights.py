"""Makes the tensors of an export: adapters merged, codes decoded and experts unstacked."""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from tunix_like.devices import arrays
from tunix_like.models import lora, token_rows
from tunix_like.models.decoder import Decoder
from tunix_like.models.hf import tensors

# These variables are merged into others, and have no tensor of their own.
MERGED = (".lora_A", ".lora_B", ".lora_magnitude", ".scales", "_rows.update")


class _Origin(NamedTuple):
    """The variable that a tensor comes from, and which of its stacked experts, if any."""

    path: str
    expert: int | None
    adapted_as: str | None = None  # The module whose adapter it gets, if that is not its own.


class ExportedWeights:
    """A decoder's tensors under their Hugging Face names. Each is made when it is asked for.

    Attributes:
        sizes: The most bytes that each tensor takes, by name.
        widest_dtype: The type to name in config.json, once all tensors have been fetched.
    """

    def __init__(self, model: Decoder, dtype: DTypeLike | None) -> None:
        self._model = model
        self._dtype = dtype
        self._linears = lora.linears(model)
        self._adapters = lora.adapters(model)
        self._variables = model.variables()
        # The experts of one variable come one after another, so it is fetched once for them all.
        self._on_host = functools.lru_cache(1)(self._fetch_variable)
        self.widest_dtype = jnp.dtype(dtype or jnp.bfloat16)

        self.sizes = {name: read().nbytes for name, read in model.source.other_tensors.items()}
        self._origins: dict[str, _Origin] = {}
        itemsize = jnp.dtype(dtype or jnp.float32).itemsize
        for path, variable in self._variables.items():
            if path.endswith(MERGED):
                continue
            linear = self._linears.get(path.removesuffix(".weight"))
            shape = linear.shape if linear else variable.get_value().shape
            names = model.source.stored_names(path, shape)
            for i, name in enumerate(names):
                self._origins[name] = _Origin(path, i if len(names) > 1 else None)
                self.sizes[name] = math.prod(shape) // len(names) * itemsize
        if model.tied_head is not None:  # Merging unties it.
            head = model.source.stored_name("lm_head.weight")
            self._origins[head] = _Origin("embed_tokens.weight", None, adapted_as=lora.HEAD)
            self.sizes[head] = math.prod(model.embed_tokens.shape) * itemsize

    def fetch(self, name: str) -> np.ndarray:
        """Returns a tensor in its stored type if that rounds nothing, and else in float32."""
        source = self._model.source
        if name in source.other_tensors:
            return source.other_tensors[name]()
        value = self._merged_value(name)
        if self._dtype:
            return value.astype(self._dtype, copy=False)
        as_stored = value.astype(source.dtypes.get(name, np.float32), copy=False)
        is_exact = as_stored is value or np.array_equal(as_stored, value)
        value = as_stored if is_exact else value.astype(np.float32, copy=False)
        if value.dtype != jnp.bfloat16 and self.widest_dtype.itemsize < 4:
            self.widest_dtype = value.dtype
        return value

    def _fetch_variable(self, path: str) -> np.ndarray:
        return arrays.fetch_weight(self._variables[path].get_value())

    def _merged_value(self, name: str) -> np.ndarray:
        path, expert, adapted_as = self._origins[name]
        module = path.removesuffix(".weight")
        linear = self._linears.get(module)
        if linear and linear.scales is not None:
            value = arrays.fetch_weight(linear.matrix(jnp.float32))
        else:
            value = self._on_host(path)
            stored_name = self._model.source.stored_name(path) if adapted_as else name
            value = self._unrounded(stored_name, value if expert is None else value[expert])

        value = token_rows.with_trained_rows(self._model, module, value)
        adapted = adapted_as or module
        if adapted in self._adapters:
            return self._adapters[adapted].merged(value, by_column=adapted == lora.EMBEDDING)
        return value

    def _unrounded(self, name: str, value: np.ndarray) -> np.ndarray:
        """Returns the stored tensor, if `value` is only that tensor rounded to the compute type."""
        was_rounded = value.dtype not in (np.float32, self._model.source.dtypes.get(name))
        if not was_rounded or name not in self._stored.dtypes:
            return value
        original = self._stored.host(name)
        if len(original) < len(value):  # A table has grown.
            original = np.concatenate([original, value[len(original) :].astype(original.dtype)])
        return original if np.array_equal(original.astype(value.dtype), value) else value

    @functools.cached_property
    def _stored(self) -> tensors.StoredTensors:
        """The checkpoint that the model was loaded from. It is empty if its files are gone."""
        return tensors.StoredTensors(tensors.weight_files(self._model.source.folder))
