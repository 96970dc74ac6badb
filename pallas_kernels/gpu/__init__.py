"""The kernels for NVIDIA GPUs, which Triton compiles: attention, and a grouped matrix product."""
