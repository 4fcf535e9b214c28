"""What a model was loaded from, as far as sampling and export need it."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from tunix_like.config.lora import LoRAConfig
from tunix_like.models.hf.folder import Tokenizer
from tunix_like.models.history import History


@dataclass(frozen=True, eq=False, kw_only=True)
class Source:
    """The origin of a model. For a user's own module, it has only a name and a tokenizer."""

    name: str  # The hub id, the folder's absolute path, or the name of the user's class.
    origin: str = ""  # What was loaded. For an adapter or a checkpoint, `name` is its base.
    history: History = field(default=History(), repr=False)
    folder: Path = field(default=Path(), repr=False)
    config: dict[str, Any] = field(default_factory=dict, repr=False)
    generation_config: dict[str, Any] = field(default_factory=dict, repr=False)
    stop_ids: frozenset[int] = frozenset()
    # The tokenizer that `load` returned with the model, and how many of its tokens are not new.
    tokenizer: Tokenizer = field(default=None, repr=False)
    token_count: int = field(default=0, repr=False)
    lora: LoRAConfig | None = None
    # With LoRA, each base weight's checksum as loaded. If one changes, adapters are not the model.
    base_checksums: Mapping[str, int] = field(default_factory=dict, repr=False)
    # An adapter may give a tied head a weight of its own, and may bring its own frozen tables.
    was_untied: bool = field(default=False, repr=False)
    has_own_tables: bool = field(default=False, repr=False)
    # A note on each kernel that failed its check, and that the reference stands in for.
    failed_kernels: tuple[str, ...] = field(default=(), repr=False)

    # The start of the names of the text model's tensors, and the type of each stored tensor.
    prefix: str = field(default="model.", repr=False)
    dtypes: dict[str, DTypeLike | None] = field(default_factory=dict, repr=False)
    # A function that reads each of the other tensors, such as those of a vision tower.
    other_tensors: Mapping[str, Callable[[], np.ndarray]] = field(default_factory=dict, repr=False)
    # Files that an export passes on. They are held, since the folder may be gone by then.
    processor_files: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    sentence_pieces: bytes | None = field(default=None, repr=False)

    def with_config(self, **settings: object) -> "Source":
        """Returns the source with other settings of the text model in its config."""
        config = dict(self.config)
        if "text_config" in config:
            config["text_config"] = config["text_config"] | settings
            settings = {key: value for key, value in settings.items() if key in config}
        return dataclasses.replace(self, config=config | settings)

    def untied_in_config(self) -> "Source":
        """Returns the source with a config under which an export has a head of its own."""
        untied = {"tie_word_embeddings": False}
        return dataclasses.replace(self, config=self.with_config(**untied).config | untied)

    def module_name(self, path: str) -> str:
        """Returns a module's name in transformers, which PEFT goes by."""
        if path in ("lm_head", "score"):
            return path
        # transformers renames Gemma 3's tensors as it loads them.
        return self.stored_name(path).replace("language_model.model.", "model.language_model.")

    def stored_name(self, name: str) -> str:
        """Returns the checkpoint's name for a variable of the decoder. Load and export share it."""
        if name.startswith("lm_head.") and self.prefix.endswith(".model."):
            return self.prefix.removesuffix("model.") + name
        if name.startswith(("lm_head.", "score.")):
            return name
        return self.prefix + name

    def stored_names(self, name: str, shape: tuple[int, ...]) -> list[str]:
        """Returns the names of a variable's tensors. Stacked experts are stored one by one."""
        mlp, is_stacked, projection = self.stored_name(name).partition(".experts.")
        if not is_stacked:
            return [self.stored_name(name)]
        return [f"{mlp}.experts.{i}.{projection}.weight" for i in range(shape[0])]
