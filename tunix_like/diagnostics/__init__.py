"""`tunix-like check`: tests this machine, and prints what a bug report needs."""
