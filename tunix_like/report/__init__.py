"""Shows what runs logged, as plots and as a page. It needs no JAX."""
