"""What docs/gpu.md measures. All but `cards` and `memory` need an NVIDIA GPU."""

from benchmarks.plans import QWEN3

QWEN3_1_7B = QWEN3["0.6B"] | {"hidden_size": 2048, "intermediate_size": 6144}
