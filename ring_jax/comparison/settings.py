"""The settings of a comparison. They are no part of a run."""

import dataclasses
import math
from typing import Literal

from ring_jax.errors import require


class _Checked:
    """No number is negative, and those that `_POSITIVE` names are not zero."""

    _POSITIVE: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, int | float) and name != "floor":
                least = "above 0" if name in self._POSITIVE else "0 or more"
                valid = 0 <= value < math.inf and (value or name not in self._POSITIVE)
                require(valid, f"{type(self).__name__}.{name} must be {least}, not {value}.")


@dataclasses.dataclass(frozen=True)
class Retrieval(_Checked):
    k: int = 1
    """Passages in the prompt."""
    sentences: int | None = None
    """Sentences in a passage. None keeps the run's own units."""
    order: Literal["best_first", "best_last"] = "best_first"
    floor: float | None = None
    """Passages that score less are left out. The score is BM25's, the cosine, the fused one, or the reranker's."""
    copy_bonus: float | None = None
    """None reads every passage as the run reads its evidence, with its `Search.copy_bonus`. 0 is plain RAG."""
    encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    query_prefix: str = ""
    """E5 models need "query: " here, and "passage: " as the `passage_prefix`."""
    passage_prefix: str = ""
    reranker: str = "cross-encoder/ms-marco-MiniLM-L6-v2"
    candidates: int = 10
    """Passages that the reranker scores."""
    reranked: int = 1
    """Those that it keeps. A small model reads one passage far better than several."""
    query_tokens: int = 32
    """The longest query that HyDE or rewriting may write."""

    _POSITIVE = ("k", "sentences", "candidates", "reranked", "query_tokens")


@dataclasses.dataclass(frozen=True)
class Marginal(_Checked):
    """RAG-Sequence and RAG-Token."""

    k: int = 3
    temperature: float = 0.01
    """Cosines are divided by this before the softmax that gives p(z|x)."""
    thorough: bool = True
    """RAG-Sequence sums a candidate over every passage. False takes only the passages that led to it."""
    steps: int = 0
    """Of joint training. At 0 the pretrained encoder and generator are used as they are."""
    questions: int = 1
    """In each step."""
    rank: int | None = 16
    """The generator trains through LoRA of this rank, or else all its weights do."""
    learning_rate: float = 3e-4
    encoder_learning_rate: float = 1e-5

    _POSITIVE = ("k", "temperature", "questions", "rank")


@dataclasses.dataclass(frozen=True)
class Tuning(_Checked):
    """Full tuning and LoRA: CPT on the units, and then questions with their answers."""

    minutes: float | None = None
    """How long each trains for. None is as long as the run did."""
    qa_share: float = 0.7
    """The second stage's share of that time."""
    cpt_epochs: float | None = None
    """A stage that is given epochs takes as long as they need."""
    qa_epochs: float | None = None
    least_steps: int | None = None
    """Of a stage that is given epochs; None is 100, which Adam needs. With no `minutes`, this asks for epochs too."""
    probes_per_unit: float = 32
    full_learning_rate: float | None = None
    lora_learning_rate: float | None = None
    """None leaves either to `rate`."""
    qa_rate: float = 0.3
    """The second stage's learning rate, as a share of the first's."""
    rank: int = 16
    alpha: float = 32

    _POSITIVE = ("rank", "minutes")

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.qa_share <= 1, f"Tuning.qa_share must be between 0 and 1, not {self.qa_share}.")

    def rate(self, embed: int, *, low_rank: bool) -> float:
        """Unless bound, the rate that did best at a width of 576, lowered in proportion for a wider model."""
        bound, best = (self.lora_learning_rate, 1e-2) if low_rank else (self.full_learning_rate, 1.6e-3)
        return best * min(1, 576 / embed) if bound is None else bound


@dataclasses.dataclass(frozen=True)
class Parametric(_Checked):
    """P-RAG's adapters. Its paper has k = 3, epochs = 1, drills = 0 and a rate of 3e-4."""

    k: int = 1
    rank: int = 2
    alpha: float = 32
    epochs: int = 0
    """Over the paper's five sequences."""
    drills: int = 14
    """Steps on new questions that come with no passage, as a user's will."""
    learning_rate: float = 3e-3

    _POSITIVE = ("k", "rank")

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.epochs or self.drills, "Parametric.epochs or Parametric.drills must be above 0.")


@dataclasses.dataclass(frozen=True)
class Translation(_Checked):
    """DyP-RAG's translator. It is solved for, unless a setting from `epochs` on asks for its paper's training."""

    width: int | None = None
    """Left alone, a solved one is as wide as it has passages, and a trained one has 32."""
    passages: int = 200
    """It learns from the adapters of at most this many units."""
    merge: Literal["average_factors", "sum_updates"] = "average_factors"
    """Its authors' code averages, where P-RAG sums."""
    epochs: int | None = None
    learning_rate: float | None = None
    mse_weight: float | None = None
    kl_weight: float | None = None
    scaled: bool | None = None
    """Multiplies a trained one's adapters by alpha / rank, which its authors' code does not."""

    _POSITIVE = ("width", "passages")

    @property
    def solved(self) -> bool:
        return {self.epochs, self.learning_rate, self.mse_weight, self.kl_weight, self.scaled} == {None}


@dataclasses.dataclass(frozen=True)
class Measures(_Checked):
    """How many of the questions each further measure takes. 0 leaves it out."""

    timed: int = 3
    stressed: int = 16
    layers: int = 4


@dataclasses.dataclass(frozen=True)
class Comparison:
    retrieval: Retrieval = dataclasses.field(default_factory=Retrieval)
    marginal: Marginal = dataclasses.field(default_factory=Marginal)
    tuning: Tuning = dataclasses.field(default_factory=Tuning)
    parametric: Parametric = dataclasses.field(default_factory=Parametric)
    translation: Translation = dataclasses.field(default_factory=Translation)
    measures: Measures = dataclasses.field(default_factory=Measures)
