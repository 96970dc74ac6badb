"""Makes a primer: teaches a base model to read, once for all corpora."""
