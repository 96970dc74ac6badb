"""Which questions train, which validate, and which documents get none. Triples are chosen by boolean masks."""

import numpy as np

from ring_jax.errors import require


def share(fraction: float, count: int) -> int:
    """That fraction of `count`, but at least one and never all, so that neither side of a split is empty."""
    return min(max(round(fraction * count), 1), count - 1) if fraction and count else 0


def hold_out(documents: int, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """A mask over documents."""
    require(documents > 1 or not fraction, "held_out_documents needs a corpus of two or more documents. Set it to 0.")
    return rng.permutation(documents) < share(fraction, documents)


def choose_groups(keys: np.ndarray, wanted: int, rng: np.random.Generator) -> np.ndarray:
    """Picks at random whole groups of equal keys, never all of them, that hold about `wanted` items.

    It goes over `wanted` only when every group is larger than that, and then takes the smallest.
    """
    _, group_of, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    chosen = np.zeros(len(sizes), bool)
    if wanted and len(sizes) > 1:
        room = min(wanted, len(keys) - 1)
        for group in rng.permutation(len(sizes)):
            if sizes[group] <= room:
                chosen[group] = True
                room -= sizes[group]
        if not chosen.any():
            chosen[sizes.argmin()] = True
    return chosen[group_of]


def choose_spare(units: np.ndarray, allowed: np.ndarray, wanted: int, rng: np.random.Generator) -> np.ndarray:
    """Picks at random up to `wanted` of the `allowed` triples, and leaves every unit at least one."""
    order = rng.permutation(len(units))
    order = order[np.argsort(allowed[order], kind="stable")]  # A triple that must stay is the best one to keep.
    _, kept = np.unique(units[order], return_index=True)
    spare = allowed.copy()
    spare[order[kept]] = False
    chosen = np.zeros(len(units), bool)
    chosen[rng.permutation(np.flatnonzero(spare))[:wanted]] = True
    return chosen
