"""What a job records of the model that it trains, so that a rerun with another one is refused."""

from typing import Any

from flax import nnx

from tunix_like import digests
from tunix_like.config.training import TrainingConfig
from tunix_like.models import token_rows, trainable
from tunix_like.models.decoder import Decoder
from tunix_like.models.fingerprint import config_fingerprint, tokenizer_fingerprint
from tunix_like.models.hf.folder import Tokenizer
from tunix_like.models.language_model import LanguageModel
from tunix_like.models.split_module import for_evaluation
from tunix_like.models.variables import dotted
from tunix_like.runs import run_folder
from tunix_like.runs.settings import fields_of
from tunix_like.training.trainer import Trainer


def settings(model: LanguageModel) -> dict[str, Any]:
    """Returns how the model was loaded."""
    lora = fields_of(model.source.lora)
    return {
        "model": model.source.origin or model.source.name,
        **{f"lora.{name}": value for name, value in lora.items()},
        "compute_dtype": model.compute_dtype.name,
        "failed_kernels": list(model.source.failed_kernels),
    }


def fingerprints(trainer: Trainer, tokenizer: Tokenizer) -> dict[str, Any]:
    """Returns digests of which weights are trained, and of the model's files."""
    model = trainer.model
    is_default = trainer.config.trainable is None
    is_default = is_default or trainer.trained == trainable.trained_names(model)
    return {
        "trained weights": None if is_default else digests.of_data(trainer.trained),
        "chat template": digests.of_data(tokenizer.chat_template),
        "tokenizer": tokenizer_fingerprint(tokenizer),
        "model config": config_fingerprint(model.source.config),
    }


def user_code(model: nnx.Module) -> dict[str, nnx.Module]:
    """Returns each module of a model that the user wrote, by its path."""
    if isinstance(model, LanguageModel):
        return {}
    return {
        dotted(("model", *path)): node
        for path, node in nnx.iter_graph(for_evaluation(model))
        if isinstance(node, nnx.Module)
    }


def tokens_to_train(model: Decoder, tokenizer: Tokenizer, config: TrainingConfig) -> list[int]:
    """Returns the tokens whose rows LoRA trains too. A resumed run keeps those that it had."""
    stored = run_folder.stored_job(config)
    if stored is None:
        return token_rows.never_trained(model, tokenizer)
    # The folder may hold another model's job, which is refused only later.
    return [i for i in stored.get("trained tokens", []) if i < model.vocab_size]
