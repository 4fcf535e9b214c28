"""A training run: its rows, folder, checkpoints and logs, and the callbacks that watch it."""
