"""One decoder built from per-layer specs, with loading from and export to Hugging Face folders."""
