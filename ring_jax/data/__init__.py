"""Tokens: the chat template, examples, packing and Grain pipelines."""
