"""Text: documents, memory units and questions. Nothing here needs JAX."""
