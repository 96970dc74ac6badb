"""A run beside its rivals. `methods` lists them."""
