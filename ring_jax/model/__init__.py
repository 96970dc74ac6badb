"""The decoder and its Mixture-of-Memory Experts."""
