"""Settings, as plain dataclasses. Nothing here imports JAX, so that `--help` is quick."""
