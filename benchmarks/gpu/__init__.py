"""What docs/gpu.md measures. It needs an NVIDIA GPU."""
