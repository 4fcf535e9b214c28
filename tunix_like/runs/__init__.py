"""What a training run leaves behind: its folder, checkpoints and logs, and the callbacks that watch it."""
