"""What a stage needs of one device, counted from the model's shape. It needs no compiler, and is an estimate."""

import dataclasses
import math

from ring_jax.model import costs
from ring_jax.model.config import Architecture
from ring_jax.settings import Settings
from ring_jax.settings.data import MAX_UNIT_TOKENS
from ring_jax.settings.hardware import Hardware
from ring_jax.settings.training import CPT, SFT, StageSettings

TOKENS_A_UNIT = 214
"""The paper's mean, for a corpus that is known only by its number of units."""
USUAL_KEY_WIDTH = 384
"""For estimates that are made before the embedder is loaded."""
_QUESTION_TOKENS, _TAG_TOKENS = 64, 24
_LONGEST_DEFAULT_ROW, _SHORTEST_DEFAULT_ROW = 2048, 256
_LOGITS_OF_A_ROW = 128
_READING_BYTES = 2**29


def pieces_of(settings: Settings, units: int, tokens: int) -> int:
    """A unit's last piece is half full, on average."""
    return math.ceil(tokens / settings.addressing.piece_tokens + units / 2)


def table_parameters(settings: Settings, arch: Architecture, units: int, pieces: int) -> tuple[int, int]:
    """In the addresses, and in the keys. Experts that are chosen by routers have neither."""
    if settings.experts.gated:
        return 0, 0
    return pieces * min(settings.addressing.width, arch.embed), units * USUAL_KEY_WIDTH


@dataclasses.dataclass(frozen=True)
class Needs:
    """Of one device."""

    peak_bytes: int
    collective_bytes: int | None
    """None if the compiler refused the program as too large."""


@dataclasses.dataclass(frozen=True)
class MemoryEstimate:
    settings: Settings
    arch: Architecture
    hardware: Hardware
    """With every choice made."""
    on_gpu: bool
    units: int | None = None
    pieces: int | None = None
    """Until the corpus is known, it is taken to be just too large for one expert fewer."""

    def peak(self) -> int:
        return max(self.update(stage).peak_bytes for stage in (self.settings.cpt, self.settings.sft, self.settings.rl))

    def update(self, stage: StageSettings) -> Needs:
        arch, experts, tensor = self.arch, self.settings.experts, self._size("tensor")
        alone = not experts.gated
        if alone and not isinstance(stage, CPT):
            return Needs(int(self._weights + self._gathered + _READING_BYTES), 0)

        length = stage.length or (_SHORTEST_DEFAULT_ROW if alone else _LONGEST_DEFAULT_ROW)
        rows = max((self.hardware.device_tokens or 0) // length, 1)
        each = -(-stage.rows // self._shards) if stage.rows else 2 * rows
        rows = max(n for n in range(1, rows + 1) if each % n == 0)
        trained = costs.expert_parameters(arch, experts, stage.trains)
        # The gradient, its sum over microbatches, and two moments. SFT also keeps its best parameters.
        gradients = (2 if each > rows else 1) * trained
        state = 4 * (gradients + (2 + isinstance(stage, SFT)) * trained) / self._spread
        logits = 6 * rows * min(length, _LOGITS_OF_A_ROW) * arch.vocab / tensor
        peak = (
            self._weights
            + state
            + self._gathered
            + self._gathered_experts
            + logits
            + rows * length * self._activations(stage, length)
        )
        passes = arch.layers + len(experts.layers(arch)) * (1 + bool(self.hardware.remat))
        summed = 4 * trained / (experts.count * tensor) if self._shards > 1 else 0
        return Needs(int(peak), int(each // rows * (self._moved(passes, rows * length) + summed)))

    def sampling(self, slots: int | None = None) -> Needs:
        """Beside RL's optimiser. Its collectives are those of one token."""
        arch, settings = self.arch, self.settings
        unit = settings.data.max_unit_length or MAX_UNIT_TOKENS
        slots = slots or _QUESTION_TOKENS + unit + settings.rl.max_answer_tokens + _TAG_TOKENS
        rows = -(-(self.hardware.decode_batch or 1) // self._shards)
        moments = 8 * costs.expert_parameters(arch, settings.experts, settings.rl.trains)
        copies = self.on_gpu * self._width * costs.expert_parameters(arch, settings.experts)
        cache = self._width * 2 * arch.layers * arch.kv_heads * arch.head_dim * slots
        # A prefill holds the cache twice, and the states of its prompts.
        a_row = 2 * cache + self._width * _QUESTION_TOKENS * 4 * arch.mlp + 12 * arch.vocab
        held = self._weights + ((moments if settings.experts.gated else 0) + copies) / self._spread + self._gathered
        return Needs(int(held + rows * a_row / self._size("tensor")), int(self._moved(arch.layers, rows)))

    def _activations(self, stage: StageSettings, length: int) -> float:
        """For a token: what the layers with experts keep for the backward pass, and what one layer works in."""
        arch, tensor, layers = self.arch, self._size("tensor"), len(self.settings.experts.layers(self.arch))
        mlps = 1 if isinstance(stage, CPT) else 2  # Each token's routed expert has room for all the tokens.
        inner = mlps * self._size("expert") * arch.mlp / tensor
        products = (1 + mlps) * arch.embed + 2 * (arch.heads + arch.kv_heads) * arch.head_dim / tensor + 2 * inner
        scores = 5 * arch.heads * length / tensor if self.hardware.attention == "xla" else 0
        by_products = self.on_gpu and self.hardware.attention != "xla"
        kept = arch.embed if self.hardware.remat else products if by_products else 3 * products + scores
        return self._width * (layers * kept + 8 * arch.embed + 8 * inner + scores)

    def _moved(self, passes: int, tokens: int) -> float:
        """Through collectives, as some tokens pass through layers so many times."""
        arch, tensor, expert = self.arch, self._size("tensor"), self._size("expert")
        weights = (
            (passes * costs.layer_parameters(arch) + arch.vocab * arch.embed) / tensor if self._spread > tensor else 0
        )
        routed = (expert if expert > 1 else 0) * len(self.settings.experts.layers(arch)) / arch.layers
        return self._width * (weights + 2 * passes * tokens * arch.embed * ((tensor > 1) + routed))

    @property
    def corpus(self) -> tuple[int, int]:
        settings, addressing = self.settings, self.settings.addressing
        if self.units is not None and self.pieces is not None:
            return self.units, self.pieces
        if settings.experts.gated or not addressing.parameters_per_token:
            return 0, 0
        memory = costs.expert_parameters(self.arch, settings.experts, CPT.trains) * (1 - 1 / settings.experts.count)
        tokens = int(memory / addressing.parameters_per_token)
        return tokens // TOKENS_A_UNIT, pieces_of(settings, tokens // TOKENS_A_UNIT, tokens)

    @property
    def _weights(self) -> float:
        units, pieces = self.corpus
        learned = costs.expert_parameters(self.arch, self.settings.experts)
        learned += sum(table_parameters(self.settings, self.arch, units, pieces))
        frozen = self._width * costs.base_parameters(self.arch) / self._splitting("fsdp", "expert")
        return frozen / self._size("tensor") + 4 * learned / self._spread

    @property
    def _gathered(self) -> float:
        """A layer is gathered while the one before it runs, and so is the head."""
        arch = self.arch
        return self._width * (3 * costs.layer_parameters(arch) + arch.vocab * arch.embed) / self._size("tensor")

    @property
    def _gathered_experts(self) -> float:
        """A device's share of one layer's experts, and its gradient, which `fsdp` does not split while they run."""
        experts, arch = self.settings.experts, self.arch
        own = math.ceil(experts.count / self._size("expert")) * (3 if experts.gated else 2) * arch.embed * arch.mlp
        return 2 * self._width * own / self._size("tensor") if self._spread > 1 else 0

    @property
    def _width(self) -> int:
        return 4 if self.hardware.dtype == "float32" else 2

    @property
    def _spread(self) -> int:
        """How many devices share one copy of the experts."""
        return self._splitting("fsdp") * self._size("expert") * self._size("tensor")

    def _splitting(self, *axes: str) -> int:
        """The parts into which these axes cut the model's width. One that does not divide it cuts nothing."""
        parts = 1
        for size in map(self._size, axes):
            parts *= 1 if self.arch.embed % (parts * size) else size
        return parts

    @property
    def _shards(self) -> int:
        return self._size("data") * self._size("fsdp") * self._size("expert")

    def _size(self, axis: str) -> int:
        return max((self.hardware.mesh or {}).get(axis, 1), 1)
