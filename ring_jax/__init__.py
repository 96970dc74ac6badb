"""RING: documents in, a model that answers with no retriever out."""
