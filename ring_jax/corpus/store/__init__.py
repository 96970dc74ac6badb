"""Prepared data on disk, and the fingerprints that a run keeps of it."""
