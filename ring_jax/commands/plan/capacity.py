"""What a corpus of a given size needs, in parameters and in chips. This is arithmetic, and needs no compiler."""

import math

from ring_jax.model import costs
from ring_jax.model.config import Architecture
from ring_jax.parallel.chips import Chip
from ring_jax.parallel.memory import pieces_of, table_parameters
from ring_jax.recipes import recipe_of
from ring_jax.settings import Settings

_SHARE_FOR_STATE = 0.7  # Of a chip's memory. Activations and gathered layers take the rest.


def capacity(settings: Settings, arch: Architecture, units: int, tokens: int, chip: Chip) -> dict[str, int]:
    """For resolved settings."""
    experts = recipe_of(settings).experts_for(settings, arch, tokens)
    held, trained = (costs.expert_parameters(arch, experts, names) for names in (None, settings.cpt.trains))
    addresses, finder = table_parameters(settings, arch, units, pieces_of(settings, units, tokens))
    # CPT holds the most: for the experts, a gradient, its sum over microbatches and two moments. Tables have none.
    state = 2 * costs.base_parameters(arch) + 4 * (held + 4 * trained + addresses + finder)
    return {
        "units": units,
        "tokens": tokens,
        "experts": experts.count,
        "expert_parameters": held,
        "address_parameters": addresses,
        "finder_parameters": finder,
        "least_chips": math.ceil(state / (_SHARE_FOR_STATE * chip.memory)),
    }
