"""Turns sequences into micro-batches: the trie, packing, padded shapes and the memory budget."""
