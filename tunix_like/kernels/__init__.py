"""The numerical core. Each operation has a plain reference and, where it pays, a tuned kernel."""
