"""Translates each model family's config.json into a `ModelSpec`. Importing this registers them."""

from tunix_like.models.families import gemma, llama, qwen

__all__ = ["gemma", "llama", "qwen"]
