"""Flags to objects. The logic is elsewhere."""
