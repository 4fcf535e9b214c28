"""The `tunix-like` command, which turns flags into settings objects and calls the library."""
