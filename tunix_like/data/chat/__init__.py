"""Turns rows into token ids and loss masks."""
