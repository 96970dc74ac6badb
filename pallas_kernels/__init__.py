"""Dual Causal Attention as a Pallas TPU kernel."""

from pallas_kernels.attention import dual_causal_attention

__all__ = ["dual_causal_attention"]
