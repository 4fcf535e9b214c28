"""Thin classes that choose the rows, the objective and the roles."""
