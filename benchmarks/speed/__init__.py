"""ring-jax beside PyTorch, transformers and splash attention. `make bench` runs it."""
