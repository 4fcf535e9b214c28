"""One small file a model family. Importing this package registers them."""

from tunix_like.models.families import llama, qwen

__all__ = ["llama", "qwen"]
