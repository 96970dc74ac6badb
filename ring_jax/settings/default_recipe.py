"""The settings that only the default recipe and its primer have."""

import dataclasses
import math

from ring_jax.errors import require


@dataclasses.dataclass(frozen=True)
class Addressing:
    """The default recipe's memory and search: a query finds a unit, which is recited from learned addresses."""

    piece_tokens: int = 16
    """The tokens at one address. A recital takes this many steps."""
    width: int = 384
    """The most numbers in an address. A fixed projection widens it to the base model's."""
    parameters_per_token: float = 64
    """Of an expert's memory. A corpus gets as many experts as it needs for this."""
    learning_rate: float = 0.25
    """The length of an address's first step, as a share of the length of the state that it is added to."""
    repair_steps: int | None = None
    """The most steps, after CPT's own, for pieces that are recited wrongly. 0 turns the check off."""
    embedder: str | None = "auto"
    """The sentence encoder that teaches the search. "auto" goes by the corpus's language. None leaves exact words."""
    probes_per_unit: float = 3
    """Scraps of each unit's text that the search trains on in SFT, beside the training questions."""
    questions: int = 64
    """In one of the search's batches."""
    finder_rate: float = 5e-4
    """Of the search gates."""
    update_epochs: int = 30
    """For the units that `ring update` brings. Their addresses get no help from the experts, and need more passes."""
    compact: bool = True
    """Rounds addresses and experts to a few bits before the recital is checked, so that the run is small."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            require(
                name == "embedder" or 0 <= (value or 0) < math.inf, f"Addressing.{name} must be a number from 0 up."
            )
        for name in ("piece_tokens", "update_epochs", "width", "questions"):
            require(getattr(self, name) > 0, f"Addressing.{name} must be above 0.")


@dataclasses.dataclass(frozen=True)
class Reading:
    """How the default recipe trains its answer adapter further, from the primer, on its own questions."""

    enabled: bool = True
    """False gives the run no adapter: the base model then picks and writes."""
    passages: int | None = None
    """How many of the bundled passages give lessons, where a primer has to be made. None is all of them."""
    questions: int | None = None
    """The most training questions that are used."""
    epochs: float = 3
    steps: int | None = None
    """Of SFT, for the adapter. Left alone, they follow from the epochs."""
    cases: int = 4
    """Passages in a batch of SFT, each with several questions."""
    learning_rate: float = 4e-4
    rl_epochs: float = 1.5
    rl_rate: float = 1e-4
    rl_questions: int = 8
    """In one update of RL."""
    group: int = 8
    minibatches: int = 2
    """As `RL`'s."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            require(0 <= (value or 0) < math.inf, f"Reading.{name} must be a number from 0 up.")
        for name, least in (("cases", 1), ("rl_questions", 2), ("group", 2), ("minibatches", 1)):
            require(getattr(self, name) >= least, f"Reading.{name} must be at least {least}.")


@dataclasses.dataclass(frozen=True)
class Priming:
    """How a primer is made. The sizes of its batches are `Reading`'s."""

    always: bool = False
    """Has `train` make an adapter even for a base model whose exam shows that it reads well by itself."""
    rank: int = 24
    epochs: float = 1.5
    steps: int | None = None
    learning_rate: float = 1e-3
    rl_steps: int | None = None
    """Left alone, a tenth of SFT's."""
    rl_rate: float = 1e-4
    search_steps: int | None = None
    """For the query encoder. Left alone, they make two passes over the lessons."""
    shares: tuple[float, ...] | None = None
    """Of the batches, for each set of questions and then the bundled one. Left alone, as the root of its size."""

    def __post_init__(self) -> None:
        for name in ("epochs", "steps", "learning_rate", "rl_steps", "rl_rate", "search_steps"):
            require(0 <= (getattr(self, name) or 0) < math.inf, f"Priming.{name} must be a number from 0 up.")
        require(self.rank >= 1, "Priming.rank must be at least 1.")
        require(all(0 < share < math.inf for share in self.shares or ()), "Priming.shares must be above 0.")
