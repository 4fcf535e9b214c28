"""Turns files into rows."""
