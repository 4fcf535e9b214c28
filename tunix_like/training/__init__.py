"""One update: gradients and the optimizer."""
