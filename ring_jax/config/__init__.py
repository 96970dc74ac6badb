"""Settings: their values, gin, the choice of recipe, and the defaults that follow from a corpus."""
