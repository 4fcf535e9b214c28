"""The numerical core: for each operation a plain reference and, where it pays, a platform's tuned path."""
