"""What the rivals are built from, on the model, loop and sampler that RING uses."""
