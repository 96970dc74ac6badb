"""What docs/gpu.md measures. All but `cards` and `memory` need an NVIDIA GPU."""

from benchmarks.qwen3 import QWEN3

QWEN3_1_7B = QWEN3["1.7B"]
