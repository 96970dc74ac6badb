"""Gives every layer of a checkpoint heads of one width and number, so that the layers can be stacked and scanned.

A narrower head has each of its halves repeated, which changes neither its norm nor its rotation. The query's norm and
the output then divide by the number of repeats. The model's results are the same, for some more weights and work.
"""

from collections.abc import Callable

import numpy as np

from ring_jax.model.config import Architecture

PARAMETERS = ("query", "key", "value", "output", "query_norm", "key_norm")


def evened(arch: Architecture, parameter: str, layer: int, read: Callable[[str, list[int]], np.ndarray]) -> np.ndarray:
    """`read(parameter, shape)` gives a tensor as it is stored, and so is the result: a matrix is [out, in]."""
    width, kv_heads = arch.stored_heads[layer]
    repeats = arch.head_dim // width
    in_head = np.tile(np.arange(width).reshape(2, -1), repeats).ravel()
    if parameter.endswith("_norm"):
        return read(parameter, [width])[in_head] / (repeats if parameter == "query_norm" else 1)
    stored, wanted = (kv_heads, arch.kv_heads) if parameter in ("key", "value") else (arch.heads, arch.heads)
    places = (width * np.repeat(np.arange(stored), wanted // stored)[:, None] + in_head).ravel()
    if parameter == "output":
        return read(parameter, [arch.embed, stored * width])[:, places] / repeats
    is_shared = parameter == "value" and arch.keys_are_values and layer not in arch.local_layers
    return read("key" if is_shared else parameter, [stored * width, arch.embed])[places]
