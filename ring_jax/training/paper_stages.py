"""The paper's CPT, SFT and RL, as `Stage` values."""

import dataclasses
import math
from collections.abc import Callable, Sequence

from jax.sharding import Mesh

from ring_jax.console import say
from ring_jax.corpus.records import Instruction
from ring_jax.data.batch import Layout
from ring_jax.data.examples import Example, content_only, route_question, stress_decision
from ring_jax.data.packing import PackedBatches, fixed_batches
from ring_jax.data.streams import Stream, Streams, held_out_probes
from ring_jax.errors import require
from ring_jax.evaluation.judges import Judge
from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import BASIC, NO_ROUTE, Routing
from ring_jax.model.weights import named
from ring_jax.settings.training import CPT, RL, SFT
from ring_jax.training.activations import CachedBelowExperts
from ring_jax.training.losses import DCALoss, GSPOLoss, LossFn, SupervisedLoss
from ring_jax.training.optimizer import make_optimizer
from ring_jax.training.rollouts import Rollouts
from ring_jax.training.step import BatchSource, EarlyStopping, Objective, Stage, mean_loss

_CHECKED_UNITS = 16
_VALIDATION_PROBES = 48


def objective(settings: CPT | SFT | RL) -> Objective:
    loss: LossFn
    trains = settings.trains
    match settings:
        case CPT():
            routing, loss = Routing.KNOWLEDGE, DCALoss(sum(weight for _, weight in settings.views), settings.sealed)
        case SFT():
            margins = settings.router_margin or 0, settings.decision_margin or 0
            routing, loss = Routing.LEARNED, SupervisedLoss(settings.router_loss_weight, *margins)
        case RL():
            routing, loss = Routing.LEARNED, GSPOLoss(settings.temperature, settings.clip_low, settings.clip_high)
    return Objective(named(*trains), routing, loss, make_optimizer(settings))


def memorising(streams: Streams, settings: CPT) -> Stream:
    assert settings.length
    room = settings.length - len(streams.chat.opening)
    return streams.memorising(
        settings.views,
        every_view=settings.every_view,
        by_length=settings.by_length,
        documents=settings.documents,
        room=room,
    )


def searching(streams: Streams, general: Sequence[Instruction], settings: SFT) -> Stream:
    stream = streams.searching(
        general,
        probes_per_unit=settings.probes_per_unit,
        question_openings=settings.question_openings,
        general_ratio=settings.general_ratio,
    )
    items = stream.items.map(lambda example: stress_decision(_labelled(example, settings), settings.decision_weight))
    return Stream(items, stream.epoch)


def _labelled(example: Example, settings: SFT) -> Example:
    return route_question(example, BASIC) if settings.basic_questions else example


@dataclasses.dataclass(frozen=True)
class PaperStages:
    """Builds stages from settings that have been filled in."""

    streams: Streams
    mesh: Mesh
    device_tokens: int
    decode_batch: int
    cache_tokens: int = 0
    """For how many tokens CPT may keep the states below the experts."""
    memory_routing: Routing = Routing.KNOWLEDGE
    """`RECITE` for an expert whose search gate has trained, so that new units are written where units are recited."""
    workers: int = 0
    """The processes on this host that make batches."""

    def _layout(self, settings: CPT | SFT | RL, opening_route: int = NO_ROUTE) -> Layout:
        assert settings.rows and settings.length
        opening = tuple(self.streams.chat.opening)
        return Layout(settings.rows, settings.length, self.mesh, self.device_tokens, opening, opening_route)

    def cpt(self, settings: CPT) -> Stage:
        layout, steps = self._layout(settings), settings.steps or 0
        batches: BatchSource = PackedBatches(memorising(self.streams, settings).items, layout, self.workers)
        # Every example is cached, if they fit and come round again. A document shows a new window each time.
        tokens = len(settings.views) * self.streams.shape.units * self.streams.shape.longest_block
        if not settings.documents and tokens <= min(self.cache_tokens, steps * layout.rows * layout.room):
            batches = CachedBelowExperts(batches, self.streams.unit_views(settings.views), layout, settings.sealed)
        check = self._memorisation_check(layout, settings.required_gain) if steps and settings.required_gain else None
        return Stage(
            "cpt", dataclasses.replace(objective(settings), routing=self.memory_routing), batches, steps, check=check
        )

    def sft(self, settings: SFT, general: Sequence[Instruction]) -> Stage:
        streams, steps = self.streams, settings.steps or 0
        layout = self._layout(settings, BASIC if settings.label_opening else NO_ROUTE)
        validation = [streams.search_example(triple) for triple in streams.data.validation]
        if settings.probes_per_unit:
            probes = held_out_probes(
                streams.data, streams.data.searchable, _VALIDATION_PROBES, streams.seed, "validation"
            )
            validation += [streams.search_example(probe, short=True) for probe in probes]
        stopping = None
        if validation and settings.validations and steps:
            every = math.ceil(steps / settings.validations)
            held_out = fixed_batches([_labelled(example, settings) for example in validation], layout)
            stopping = EarlyStopping(list(held_out), every, settings.patience)
        batches = PackedBatches(searching(streams, general, settings).items, layout, self.workers)
        return Stage("sft", objective(settings), batches, steps, stopping)

    def rl(self, settings: RL, judge: Judge) -> Stage:
        return Stage(
            "rl",
            objective(settings),
            Rollouts(self.streams, self._layout(settings), settings, judge, self.decode_batch),
            settings.steps or 0,
        )

    def _memorisation_check(self, layout: Layout, required_gain: float) -> Callable[[Decoder], None]:
        def check(model: Decoder) -> None:
            units = self.streams.memorising(
                [(1.0, 1.0)], every_view=True, by_length=True, documents=False, room=layout.room
            )
            sample = [content_only(self.streams.chat, unit) for unit in units.items[: _CHECKED_UNITS * layout.rows]]
            batches = list(fixed_batches(sample, layout))
            before, after = (
                mean_loss(model, batches, DCALoss(1.0, True), r) for r in (Routing.BASIC, self.memory_routing)
            )
            say(f"Loss on the units' content: {before:.2f} for the base model, {after:.2f} after CPT.")
            require(
                after <= (1 - required_gain) * before,
                f"CPT memorised nothing: the loss on the units went from {before:.2f} to {after:.2f}, so there is "
                "nothing for SFT to search. Train a new run with more CPT.epochs, or with a CPT.learning_rate that "
                "is higher if the loss hardly moved and lower if it rose.",
            )

        return check
