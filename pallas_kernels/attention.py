"""The public function."""

from jaxtyping import Array

from pallas_kernels.reference import reference_attention


def dual_causal_attention(
    q: Array,
    k: Array,
    v: Array,
    segment_ids: Array,
    is_context: Array,
    *,
    sealed: bool = True,
    interpret: bool = False,
    shared_prefix: int = 0,
) -> Array:
    return reference_attention(q, k, v, segment_ids, is_context, sealed=sealed, shared_prefix=shared_prefix)
