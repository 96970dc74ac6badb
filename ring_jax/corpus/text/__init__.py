"""Cutting text into units, words and quotations, and comparing them."""
