"""Meshes, hosts, memory, compiled programs and dry runs.

Only this package may import JAX's private modules.
"""
