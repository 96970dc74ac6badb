"""RAG and the parametric rivals, on the model, loop and sampler that RING uses."""
