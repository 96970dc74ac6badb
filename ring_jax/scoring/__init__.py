"""Answer matching and judges, for rewards and evaluation alike."""
