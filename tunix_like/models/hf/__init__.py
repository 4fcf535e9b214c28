"""Loads and exports Hugging Face folders."""
