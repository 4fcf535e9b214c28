"""The rollout engine: a scheduler on the host, a KV cache, and the programs that fill it."""
