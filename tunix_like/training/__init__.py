"""Packing, the one training step, and the loop around it."""
