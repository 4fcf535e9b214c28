"""The rollout engine: a host scheduler, a cache, and decoding of many tokens in each device call."""
