"""Sampling, searching the weights, and answering."""
