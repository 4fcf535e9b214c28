"""Settings, as plain dataclasses. Nothing here imports JAX, so the command line can describe them at once."""
