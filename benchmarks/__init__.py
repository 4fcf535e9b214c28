"""Times this library beside Tunix and TRL. Run `python -m benchmarks --help`."""
