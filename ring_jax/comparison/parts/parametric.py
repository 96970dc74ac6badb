"""P-RAG (Su et al., 2025): an adapter for each passage, and a reader that merges those that were retrieved."""

import dataclasses
import itertools
import json
import os
import pathlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors
from flax import nnx
from safetensors.numpy import load_file, save_file

from ring_jax.answering.generation import Request, ShowTexts, reading_prompt, respond
from ring_jax.answering.records import Answer, Watch
from ring_jax.comparison.parts import adapters, tuning
from ring_jax.comparison.parts.adapters import Factors
from ring_jax.comparison.parts.indexes import Hits
from ring_jax.comparison.parts.readers import Prompted, Trace, in_batches
from ring_jax.comparison.settings import Parametric
from ring_jax.console import say
from ring_jax.corpus.questions.probes import make_probe
from ring_jax.corpus.records import Triple, Unit
from ring_jax.corpus.store.catalog import unit_fingerprint
from ring_jax.data.batch import Batch, Layout
from ring_jax.data.packing import fixed_batches, single_row
from ring_jax.decode.prefill import chunked, padded_rows
from ring_jax.errors import require
from ring_jax.model.experts import Routing
from ring_jax.parallel.sharding import replicated, round_up
from ring_jax.training.step import Objective, initial_optimizer, make_update

PAIRS, SEQUENCES = 3, 5
_DRILL_TOKENS, _MOST_DRILLS_IN_A_ROW = 128, 12
Exchange = tuple[str, str]
"""A prompt, and its answer."""
_REWRITE = "{}\n\nRewrite the passage above in other words. Keep its names, numbers and facts."


@dataclasses.dataclass(frozen=True, eq=False)
class Helpers:
    """Who augments a passage. The base model rewrites, and probes ask, where these give nothing."""

    rewrite: Callable[[Sequence[str]], list[str | None]] | None = None
    ask: Callable[[Sequence[Unit]], Sequence[Triple]] | None = None


def exchanges(unit: Unit, rewrite: str, triples: Sequence[Triple]) -> list[Exchange]:
    """Two pairs with the passage, the same two with its rewrite, and one with neither."""
    passages = unit, dataclasses.replace(unit, content=rewrite or unit.content)
    shown = [(reading_prompt(one.question, passage), one.answer) for one in triples[:2] for passage in passages]
    return [*shown, (triples[2].question, triples[2].answer)]


def _optimizer(settings: Parametric) -> optax.GradientTransformation:
    """The rate is steady, but for the second half of the drills."""
    falling = settings.drills // 2
    steady = settings.epochs * SEQUENCES + settings.drills - falling
    schedule = optax.linear_schedule(settings.learning_rate, 0.0, falling, steady)
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule, b1=0.8, b2=0.95))


class PassageAdapters:
    """A folder with a file for each passage."""

    def __init__(self, folder: pathlib.Path, base: Prompted, settings: Parametric, helpers: Helpers, seed: int) -> None:
        self.folder, self.base, self.settings, self._helpers, self._seed = folder, base, settings, helpers, seed
        self.scale = settings.alpha / settings.rank
        self.initial = adapters.initial(base.model, adapters.MLP, settings.rank, seed)
        self._objective = Objective(nnx.LoRAParam, Routing.BASIC, tuning.NEXT_TOKEN, _optimizer(settings))
        model = adapters.adapted(base.model, self.initial, self.scale)
        self._update, self._optimizer = make_update(model, self._objective), initial_optimizer(model, self._objective)

    def file(self, unit: Unit) -> pathlib.Path:
        return self.folder / f"{unit_fingerprint(unit).hex()}.safetensors"

    def __call__(self, units: Sequence[Unit]) -> list[Factors]:
        """Read from disk, and trained first if they are new."""
        self.train(units)
        tensors = [load_file(self.file(unit)) for unit in units]
        found = [{name: (one[f"{name}.a"], one[f"{name}.b"]) for name in adapters.MLP} for one in tensors]
        return replicated(found, self.base.model.execution.mesh)

    def about(self, unit: Unit) -> dict[str, Any]:
        """The first `exchanges` that its adapter was trained on, and the `seconds` that it took."""
        with safetensors.safe_open(self.file(unit), "numpy") as file:
            return json.loads(file.metadata()["about"])

    def batch(self, prompt: str, answer: str) -> Batch:
        chat = self.base.chat
        row = single_row(tuning.plain_text([*chat.prompt(prompt), *chat.encode(answer), chat.stop_ids[0]]))
        length = round_up(len(row["tokens"]), 128)
        return Layout(1, length, self.base.model.execution.mesh, length).assemble({0: row})

    def train(self, units: Sequence[Unit]) -> None:
        missing = list({self.file(unit): unit for unit in units if not self.file(unit).exists()}.values())
        self.folder.mkdir(parents=True, exist_ok=True)
        for number, some in enumerate(chunked(missing, self.base.batch)):
            say(f"Training an adapter for each of {len(missing) - number * self.base.batch:,} more passages.")
            began, augmented = time.perf_counter(), self._augmented(some)
            share = (time.perf_counter() - began) / len(some)
            for unit, (pairs, drills) in zip(some, augmented, strict=True):
                began, factors = time.perf_counter(), jax.device_get(self._trained(pairs, drills))
                about = {"exchanges": [*pairs, *drills][:SEQUENCES], "seconds": share + time.perf_counter() - began}
                tensors = {f"{name}.{part}": x for name in factors for part, x in zip("ab", factors[name], strict=True)}
                save_file(tensors, partial := self.folder / f"partial-{os.getpid()}", {"about": json.dumps(about)})
                partial.replace(self.file(unit))

    def _augmented(self, units: Sequence[Unit]) -> list[tuple[list[Exchange], list[Exchange]]]:
        """For each unit, the paper's sequences, and more drills than its steps can hold."""
        settings, taught, augmented = self.settings, self._helpers.ask(units) if self._helpers.ask else [], []
        rewrites = self._rewrites(units) if settings.epochs else [None] * len(units)
        for index, (unit, rewrite) in enumerate(zip(units, rewrites, strict=True)):
            rng = np.random.default_rng([self._seed, *unit_fingerprint(unit)])
            probes = [make_probe(unit, index, rng) for _ in range(PAIRS + settings.drills * _MOST_DRILLS_IN_A_ROW)]
            triples = [one for one in taught if one.unit == index] + probes
            # A few steps can teach which sentence a question is about, but not each answer that the sentence holds.
            drills = [(one.question, one.reference) for one in triples] if settings.drills else []
            augmented.append((exchanges(unit, rewrite or "", triples) if settings.epochs else [], drills))
        return augmented

    def _rewrites(self, units: Sequence[Unit]) -> Sequence[str | None]:
        base, prompts = self.base, [_REWRITE.format(unit.content) for unit in units]
        if self._helpers.rewrite:
            return self._helpers.rewrite([prompt.replace("<", "< ") for prompt in prompts])  # No chat marker survives.
        limit = max(base.chat.measure([unit.content for unit in units]))
        return [text for text, _ in respond(base.model, base.chat, [*map(Request, prompts)], limit)]

    def _drill_batches(self, drills: Sequence[Exchange]) -> Iterator[Batch]:
        chat = self.base.chat
        length = round_up(len(chat.opening) + _DRILL_TOKENS, 32)
        layout = Layout(1, length, self.base.model.execution.mesh, length, tuple(chat.opening))
        once = fixed_batches([tuning.answering(chat, *drill) for drill in drills], layout)
        return itertools.islice(itertools.cycle(once), self.settings.drills)

    def _trained(self, pairs: Sequence[Exchange], drills: Sequence[Exchange]) -> Factors:
        factors, optimizer = jax.tree.map(jnp.copy, (self.initial, self._optimizer))  # An update uses these up.
        model = adapters.adapted(self.base.model, factors, self.scale)
        params, frozen = nnx.state(model, nnx.LoRAParam, ...)
        for batch in [*[self.batch(*pair) for pair in pairs] * self.settings.epochs, *self._drill_batches(drills)]:
            params, optimizer, metrics = self._update(params, optimizer, frozen, batch)
            require(not metrics["skipped"], "An adapter's update was not finite. Lower Parametric.learning_rate.")
        nnx.update(model, params)
        return adapters.factors_of(model, adapters.MLP)


@dataclasses.dataclass(frozen=True, eq=False)
class Adapting:
    """Each question's row of the batch gets the merged adapters of its own passages."""

    prompted: Prompted
    adapters_of: Callable[[Sequence[Unit]], list[Factors]]
    merge: Callable[[Sequence[Factors]], Factors]
    scale: float
    in_prompt: bool
    """The passages are in the prompt too, as in PT-RAG."""
    instead: Mapping[str, Hits] | None = None
    """For a control: the passages whose adapters each question gets, whatever was retrieved."""

    def read(self, questions: Sequence[str], found: Sequence[Hits], watch: Watch | None = None) -> list[Answer]:
        def texts(questions: list[str], found: list[Hits], show: ShowTexts | None) -> list[str]:
            return self._adapted(questions, found).texts(questions, [*map(self._shown, found)], show)

        return in_batches(texts, questions, found, self.prompted.batch, watch)

    def trace(self, answer: Answer, hits: Hits) -> Trace:
        return self._adapted([answer.question], [hits]).trace(answer, self._shown(hits))

    def _shown(self, hits: Hits) -> Hits:
        return hits if self.in_prompt else []

    def _adapted(self, questions: Sequence[str], found: Sequence[Hits]) -> Prompted:
        found, model = [self.instead[one] for one in questions] if self.instead else found, self.prompted.model
        units = list(dict.fromkeys(hit.unit for hits in found for hit in hits))
        if not units:
            return self.prompted
        own = dict(zip(units, self.adapters_of(units), strict=True))
        none = jax.tree.map(jnp.zeros_like, own[units[0]])
        rows = [self.merge([own[hit.unit] for hit in hits] or [none]) for hits in found]
        rows += [none] * (padded_rows(len(rows), model.execution.mesh) - len(rows))
        return dataclasses.replace(self.prompted, model=adapters.adapted(model, adapters.by_row(rows), self.scale))
