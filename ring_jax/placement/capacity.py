"""What a corpus of a given size needs, in parameters and in chips. This is arithmetic, and needs no compiler."""

import math

from ring_jax.config import recipe
from ring_jax.config.settings import Settings
from ring_jax.model import costs
from ring_jax.model.config import Architecture
from ring_jax.model.query_encoder import USUAL_KEY_WIDTH
from ring_jax.platform.chips import Chip

TOKENS_A_UNIT = 214
"""The paper's mean, for a corpus that is known only by its number of units."""
_SHARE_FOR_STATE = 0.7  # Of a chip's memory. Activations and gathered layers take the rest.


def pieces_of(settings: Settings, units: int, tokens: int) -> int:
    """A unit's last piece is half full, on average."""
    return math.ceil(tokens / settings.addressing.piece_tokens + units / 2)


def capacity(settings: Settings, arch: Architecture, units: int, tokens: int, chip: Chip) -> dict[str, int]:
    """For resolved settings."""
    experts, addressed = recipe.experts_for(settings, arch, tokens), bool(settings.addressing.enabled)
    held, trained = (costs.expert_parameters(arch, experts, names) for names in (None, settings.cpt.trains))
    addresses, finder = addressed * pieces_of(settings, units, tokens) * arch.embed, addressed * units * USUAL_KEY_WIDTH
    # CPT holds the most: a gradient and its sum over microbatches for all that trains, and two moments for the experts.
    state = 2 * costs.base_parameters(arch) + 4 * (held + 4 * trained + 3 * addresses + finder)
    return {
        "units": units,
        "tokens": tokens,
        "experts": experts.count,
        "expert_parameters": held,
        "address_parameters": addresses,
        "finder_parameters": finder,
        "least_chips": math.ceil(state / (_SHARE_FOR_STATE * chip.memory)),
    }
