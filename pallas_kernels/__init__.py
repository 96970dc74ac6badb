"""Dual Causal Attention as Pallas kernels, for TPUs and GPUs."""

from pallas_kernels.attention import dual_causal_attention

__all__ = ["dual_causal_attention"]
