"""One small file a model family. Importing this package registers them."""

from tunix_like.models.families import gemma, llama, qwen

__all__ = ["gemma", "llama", "qwen"]
