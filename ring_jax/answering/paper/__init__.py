"""How the paper's recipe answers: by a beam search over units' openings, or in a single pass."""
