"""The command `tunix-like check`, which tests this machine and prints what a bug report needs."""
