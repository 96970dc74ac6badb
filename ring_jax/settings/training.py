"""The settings of the three stages. A `None` is filled in from the corpus and the hardware at the first launch."""

import dataclasses
import math

from ring_jax.errors import require

LEARNED = ("router", "search_gate", "memory_up", "memory_down")
"""The parameters of the experts that a stage can train. They are kept in float32."""


@dataclasses.dataclass(frozen=True)
class Checkpointing:
    """A checkpoint is saved when either interval has passed, and at the end of each stage."""

    minutes: float = 5.0
    steps: int | None = None


@dataclasses.dataclass(frozen=True)
class RewardWeights:
    format: float = 0.1
    answer: float = 1.0
    search: float = 1.0
    title: float = 0.8
    content: float = 0.8
    exact: float = 1.0
    holds: float = 0.4
    """In the default recipe, the share of the answer's reward that is for holding a gold answer. The rest is F1, which
    alone would teach answers that are too short."""


@dataclasses.dataclass(frozen=True)
class StageSettings:
    trains: tuple[str, ...] = ("router", "search_gate")
    steps: int | None = None
    rows: int | None = None
    """Rows in the global batch."""
    length: int | None = None
    """Tokens in a row."""
    learning_rate: float | None = None
    router_learning_rate: float | None = None
    warmup: float = 0.05
    """The share of the steps over which the learning rate rises. A cosine then takes it to zero."""
    weight_decay: float = 0.0
    max_gradient_norm: float = 1.0

    def __post_init__(self) -> None:
        stage = type(self).__name__
        require(self.trains and set(self.trains) <= set(LEARNED), f"{stage}.trains must name some of {LEARNED}.")
        for name, value in vars(self).items():
            require(not isinstance(value, int | float) or value >= 0, f"{stage}.{name} must not be negative.")
        self._require_positive("rows", "length", "max_gradient_norm")
        require(self.warmup < 1, f"{stage}.warmup is a share of the steps, so it must be below 1.")

    def _require_positive(self, *names: str) -> None:
        for name in names:
            require(getattr(self, name) != 0, f"{type(self).__name__}.{name} must be above 0.")


@dataclasses.dataclass(frozen=True)
class CPT(StageSettings):
    """Continued pretraining: writes the units into the memory."""

    trains: tuple[str, ...] = ("memory_up", "memory_down")
    epochs: float | None = None
    """Left alone, it follows the recipe."""
    views: tuple[tuple[float, float], ...] = ((1.0, 1.0), (0.5, 0.3), (0.25, 0.1))
    """For each DCA view, the share of an example that is its target block, and the view's weight."""
    every_view: bool = False
    """Shows each view in every epoch, as the paper does, in place of drawing views in proportion to their weights."""
    by_length: bool = True
    """Weights each example by its tokens. Under the paper's mean for each example, long units are learned less well."""
    sealed: bool = True
    """False gives the mask as the paper prints it, which lets a target see itself through the context."""
    documents: bool = False
    """Adds whole documents to the units."""
    required_gain: float = 0.1
    """Training stops unless this share of the pieces is right or, in the paper's recipe, the loss falls by it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.views and all(0 < alpha <= 1 and weight > 0 for alpha, weight in self.views),
            "CPT.views must be pairs of a share above 0 and at most 1, and a weight above 0.",
        )


@dataclasses.dataclass(frozen=True)
class SFT(StageSettings):
    """Supervised fine-tuning: teaches the model when to search, and what for."""

    epochs: float = 2
    probes_per_unit: float = 32
    """Short probes for every unit in each epoch. Their responses stop after the unit's opening."""
    question_openings: float = 2
    """How often in each epoch a training question is also shown with such a short response."""
    general_ratio: float = 0.3
    """General requests for each example that searches."""
    general_tokens: int = 16
    """How much of the base model's response is written for a general request that comes without one."""
    router_loss_weight: float = 1.0
    decision_weight: float = 8.0
    """The weight, in both losses, of the token at which the model decides whether to search. The others have 1."""
    label_opening: bool = True
    """Sends the chat template's opening to the Basic Expert. False leaves those tokens without a label."""
    basic_questions: bool | None = None
    """Sends a question's own tokens to the Basic Expert. Until it ends, it looks like any other request."""
    router_margin: float | None = None
    """By how many nats a token labelled Basic should prefer that expert, so that unfamiliar text goes there too."""
    decision_margin: float | None = None
    """The same, for the token that decides whether to search. Too much would make the model slow to search."""
    validations: int = 8
    """How many times the validation loss is measured."""
    patience: int = 3
    """The stage ends, at its best parameters, after this many measurements with no improvement."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("general_tokens", "patience", "decision_weight")
        for name in ("router_margin", "decision_margin"):
            require(math.isfinite(getattr(self, name) or 0), f"SFT.{name} must be finite.")


@dataclasses.dataclass(frozen=True)
class RL(StageSettings):
    """GSPO. `rows` is the number of responses in one update."""

    group: int = 4
    """Responses sampled for each question."""
    minibatches: int = 4
    """Updates made from each batch of rollouts."""
    draws: int = 1
    """How many batches may be sampled in search of groups whose rewards vary. The others give no gradient."""
    min_spread: float = 0.0
    """Rewards vary only if they differ by more. Standardising would magnify a chance letter shared with the gold."""
    demonstrations: bool = False
    """Puts the gold response in every group, so that a question the model always fails still gives a gradient."""
    probes_per_unit: float = 0
    """Probes for every unit in each pass over the training questions."""
    hold_route: bool = True
    """As `Search.hold_route`, so that RL trains the single pass as it is used."""
    temperature: float = 1.0
    clip_low: float = 3e-4
    clip_high: float = 4e-4
    max_answer_tokens: int = 32
    rewards: RewardWeights = dataclasses.field(default_factory=RewardWeights)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("minibatches", "draws", "temperature")
        require(self.group >= 2, "RL.group must be at least 2: an advantage compares responses to one question.")
        require((self.rows or 0) % self.group == 0, "RL.rows must be a multiple of RL.group.")
