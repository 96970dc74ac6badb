"""RL for the answer adapter: GSPO on responses that are each a pick among candidates, and then a sampled answer."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from ring_jax.answering.read import FINDER_WEIGHT
from ring_jax.corpus.records import Lesson
from ring_jax.data.key_table import KeyTable
from ring_jax.data.lessons import Course
from ring_jax.data.responses import Context, Marker, log_odds
from ring_jax.data.trees import Branch, Leaf, Trees, as_one_microbatch
from ring_jax.decode import passages
from ring_jax.decode.prefill import Prompts
from ring_jax.decode.sampler import Rules
from ring_jax.evaluation.judges import Judge
from ring_jax.model.attention import Prefix
from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import Routing
from ring_jax.parallel import hosts
from ring_jax.parallel.sharding import batch_shards, everywhere, round_up, shaped
from ring_jax.settings.default_recipe import Reading
from ring_jax.settings.training import RL
from ring_jax.training import gspo, rewards
from ring_jax.training.answering import ROW_LENGTH, Syllabus, forward
from ring_jax.training.losses import Metrics
from ring_jax.training.searching import Choices

CANDIDATES = 2
"""A sitting's own passage, and the one that it is most easily mistaken for."""
_SAMPLED_TOKENS, _ROW_STRIDE, _SLOT_STRIDE, _SHORT_ROW = 24, 8, 128, 64
_VERDICT_WEIGHT = 0.3


class Groups(struct.PyTreeNode):
    trees: Trees
    forks: Int[Array, "*microbatch question candidate"]
    """Where each prompt ends, counted through all the rows."""
    answerable: Float[Array, "*microbatch question candidate"]
    """1 or 0, and NaN where it is not known."""
    markers: Int[Array, "*microbatch marker"]
    old_log_probs: Float[Array, "*microbatch row length"] | None = None
    """None for the first update after sampling, when they are the model's own."""
    searches: Choices | None = None
    """In a run with keys, the search has its say in the pick, and so is rewarded for the unit that is drawn."""

    @classmethod
    def abstract(cls, trees: Trees, questions: int, mesh: Mesh) -> Self:
        forks, answerable = (shaped((1, questions, CANDIDATES), dtype, mesh) for dtype in (np.int32, np.float32))
        return cls(trees, forks, answerable, shaped((1, len(Marker)), np.int32, mesh), trees.weights)

    @property
    def weights(self) -> Array:
        return self.trees.weights

    @property
    def size(self) -> Array:
        return self.trees.size

    def normalised(self) -> Self:
        return self.replace(trees=self.trees.normalised())


def _log_probs(model: Decoder, groups: Groups, temperature: float) -> tuple[Array, Array]:
    """Each token's log-probability, with that of the pick added to a response's first; and each candidate's odds."""
    trees, hidden = groups.trees, forward(model, groups.trees)
    at_forks = hidden.reshape(-1, hidden.shape[-1])[groups.forks]
    odds = log_odds(model.logits_of(at_forks, jnp.tile(groups.markers, (len(at_forks), 1, 1))))
    merits = odds if groups.searches is None else odds + FINDER_WEIGHT * groups.searches.scores(model)
    picks = jnp.pad(jax.nn.log_softmax(merits / temperature).ravel(), (1, 0))
    return model.log_probs(hidden, trees.targets, trees.weights > 0, temperature) + picks[trees.picks], odds


_scores = jax.jit(Choices.scores)


@functools.partial(jax.jit, static_argnames="temperature")
def with_old_log_probs(model: Decoder, groups: Groups, temperature: float) -> Groups:
    """They come from the training forward pass: the sampler's differ by more than the clip range."""
    return groups.replace(old_log_probs=_log_probs(model, groups, temperature)[0])


@dataclasses.dataclass(frozen=True)
class AnswerGSPO:
    """Reward alone would drive every confidence to 0 or 1, so SFT's loss on whether a passage answers is kept."""

    temperature: float
    clip_low: float
    clip_high: float

    def __call__(self, model: Decoder, groups: Groups, routing: Routing) -> tuple[Array, Metrics]:
        trees, (log_probs, odds) = groups.trees, _log_probs(model, groups, self.temperature)
        old = jax.lax.stop_gradient(log_probs) if groups.old_log_probs is None else groups.old_log_probs
        ratios = gspo.sequence_ratios(log_probs, old, trees.leaves, trees.weights > 0)
        objective = gspo.clipped_objective(ratios, trees.advantages, self.clip_low, self.clip_high)
        known = ~jnp.isnan(groups.answerable)
        verdict = -jnp.sum(jax.nn.log_sigmoid(jnp.where(groups.answerable > 0, odds, -odds)) * known) / known.sum()
        metrics = {
            "ratio": jnp.sum(trees.weights * ratios),
            "clipped": jnp.sum(trees.weights * (objective < ratios * trees.advantages)),
            "verdict_loss": verdict,
        }
        return _VERDICT_WEIGHT * verdict - jnp.sum(trees.weights * objective), metrics


@dataclasses.dataclass(frozen=True)
class _Asked:
    lesson: Lesson
    prompt: list[int]
    passages: tuple[int, ...]
    """The numbers of its candidates, its own first."""
    units: tuple[int, ...]
    """And of their units."""
    has_rival: bool
    """If no other unit lacks its answer, the second is its own again."""


class AnswerRollouts:
    """Every host samples the whole batch together, and the first scores it."""

    def __init__(
        self, syllabus: Syllabus, reading: Reading, settings: RL, judge: Judge, table: KeyTable | None = None
    ) -> None:
        self._table = table
        self._syllabus, self._reading, self._settings, self._judge, self._drawn = syllabus, reading, settings, judge, 0
        self._responses = syllabus.responses

    def get_state(self) -> int:
        return self._drawn

    def set_state(self, state: int) -> None:
        self._drawn = state

    def draw(self, model: Decoder) -> tuple[list[Groups], dict[str, Any]]:
        numbers = range(self._drawn, self._drawn + self._reading.minibatches)
        batches, logs = zip(*(self._sampled(model, number) for number in numbers), strict=True)
        self._drawn, temperature = numbers.stop, self._settings.temperature
        later = [with_old_log_probs(model, one, temperature) for one in batches[1:]]
        means = {name: np.mean([one[name] for one in logs]) for name in logs[0] if name != "rollouts"}
        return [*map(as_one_microbatch, (batches[0], *later))], logs[0] | means

    def _questions(self, number: int, rng: np.random.Generator) -> tuple[list[Context], list[_Asked]]:
        """As many as make one update. A sitting's questions share their candidates."""
        contexts, asked, wanted = list[Context](), list[_Asked](), self._reading.rl_questions
        for place in itertools.count(number * (wanted // 2)):
            course, sitting = self._syllabus.sittings[place]
            rival = _rival(course, sitting.units, sitting.lessons, rng)
            own = tuple(range(len(contexts), len(contexts) + CANDIDATES))
            contexts += [course.context(sitting.units), course.context(rival or sitting.units)]
            for lesson in map(course.lessons.__getitem__, sitting.lessons):
                asked.append(
                    _Asked(
                        lesson,
                        self._responses.prompt(lesson.question, lesson.history),
                        own,
                        (lesson.unit, [*rival, lesson.unit][0]),
                        bool(rival),
                    )
                )
            if len(asked) >= wanted:
                break
        return contexts, asked[:wanted]

    def _sampled(self, model: Decoder, number: int) -> tuple[Groups, dict[str, Any]]:
        responses, size, mesh = self._responses, self._reading.group, model.execution.mesh
        rng, temperature = np.random.default_rng([self._syllabus.seed, number]), self._settings.temperature
        contexts, asked = self._questions(number, rng)
        texts, pairs = [*map(responses.passage, contexts)], [passage for one in asked for passage in one.passages]
        rows = round_up(len(pairs), batch_shards(mesh))
        slots = round_up(max(2 * _SLOT_STRIDE, *map(len, texts)), _SLOT_STRIDE)
        prefix = passages.encode(model.adapted(None), texts, np.resize(pairs, rows).tolist(), slots)
        prompts = [one.prompt for one in asked for _ in one.passages]
        padded, adapted = (
            Prompts.of(prompts, rows, round_up(max(map(len, prompts)), 32), mesh),
            model.adapted(model.adapter),
        )
        filled, logits = passages.ask(adapted.for_decoding(), prefix, padded, responses.markers, _SAMPLED_TOKENS)

        odds = log_odds(hosts.to_numpy(logits)[: len(pairs)]).reshape(len(asked), 1, CANDIDATES)
        choices = None
        if self._table is not None:
            units = np.array([one.units for one in asked])
            choices = Choices.of([one.lesson for one in asked], units, self._table, responses.chat, mesh)
            odds += FINDER_WEIGHT * hosts.to_numpy(_scores(choices, model))[:, None]
        picks = np.argmax(odds / temperature + rng.gumbel(size=(len(asked), size, CANDIDATES)), axis=-1)
        drawn = (picks + CANDIDATES * np.arange(len(asked))[:, None]).ravel().tolist()
        rules = Rules.of(
            responses.chat.stop_ids, routing=Routing.BASIC, temperature=temperature, seed=int(rng.integers(2**32))
        )
        any_first = [-1] * len(drawn), _SAMPLED_TOKENS, rules, responses.markers[0]
        written = [tokens for tokens, _ in passages.respond(adapted, filled, drawn, *any_first)]

        attempts = []
        for pair, tokens in zip(drawn, written, strict=True):
            one, context = asked[pair // CANDIDATES], contexts[pairs[pair]]
            attempts.append(
                rewards.Attempt(one.lesson, contexts[one.passages[0]], context, responses.parse(tokens, context))
            )
        scores = hosts.on_primary(lambda: rewards.score_attempts(attempts, self._settings.rewards, self._judge))
        totals = np.array([np.nan if one is None else one["total"] for one in scores]).reshape(len(asked), size)
        advantages = gspo.group_advantages(totals).ravel()

        same = collections.Counter(zip(drawn, map(tuple, written), advantages.tolist(), strict=True))
        leaves = collections.defaultdict(list)
        for (pair, response, advantage), count in same.items():
            if advantage:
                leaves[pair].append(Leaf(response, [count / len(response)] * len(response), advantage, pair))
        judged = [one for one in scores if one is not None]
        logs = {f"reward/{name}": np.mean([one[name] for one in judged]) for name in (judged[0] if judged else ())}
        logs["groups_without_variance"] = np.mean(~advantages.reshape(len(asked), size).any(1))
        shown = (
            f"[advantage {x:+.2f}] {one.response.marker.name} {one.response.text}"
            for x, one in zip(advantages[:size], attempts, strict=False)
        )
        return self._groups(model, prefix, asked, pairs, leaves).replace(searches=choices), logs | {
            "rollouts": "\n\n".join([asked[0].lesson.question, *shown])
        }

    def _groups(
        self,
        model: Decoder,
        prefix: Prefix,
        asked: Sequence[_Asked],
        pairs: Sequence[int],
        leaves: dict[int, list[Leaf]],
    ) -> Groups:
        """Each prompt gets a leaf of no weight, where its odds are read. What overflows a row goes in the next."""
        mesh, rows, owners, forks = model.execution.mesh, list[list[Branch]](), list[int](), dict[int, int]()
        fits = max(len(one.prompt) for one in asked) + _SAMPLED_TOKENS <= _SHORT_ROW
        length = _SHORT_ROW if fits and not model.backend.pads_cheaply else ROW_LENGTH
        for pair in sorted(range(len(pairs)), key=pairs.__getitem__):
            prompt, is_open = asked[pair // CANDIDATES].prompt, False
            for leaf in (Leaf([0], [0.0]), *leaves[pair]):
                needed = len(leaf.tokens) + (0 if is_open else len(prompt) - 1)
                if not rows or pairs[owners[-1]] != pairs[pair] or sum(map(len, rows[-1])) + needed > length:
                    rows, owners, is_open = [*rows, []], [*owners, pair], False
                earlier = rows[-1].pop().leaves if is_open else ()
                rows[-1].append(Branch(prompt, [*earlier, leaf]))
                forks.setdefault(pair, (len(rows) - 1) * length + sum(map(len, rows[-1])) - 1)
                is_open = True
        count = round_up(
            len(rows), np.lcm(batch_shards(mesh), len(pairs) if model.backend.pads_cheaply else _ROW_STRIDE)
        )
        trees = Trees.of(passages.take(prefix, np.resize(owners, count)), rows, length, mesh)
        answerable = np.array([[bool(one.lesson.answers), 0 if one.has_rival else np.nan] for one in asked], np.float32)
        places = np.array([forks[pair] for pair in range(len(pairs))], np.int32).reshape(answerable.shape)
        return Groups(trees, *everywhere((places, answerable, self._responses.markers), mesh))


def _rival(course: Course, own: Sequence[int], lessons: Sequence[int], rng: np.random.Generator) -> list[int]:
    """The unit that these lessons rank highest, of those that answer none of them."""
    ranked = [unit for unit in course.rivals[[*lessons]].T.ravel().tolist() if unit >= 0]
    others = (unit for unit in (*ranked, *rng.integers(len(course.units), size=8).tolist()) if unit not in own)
    return next(([unit] for unit in others if all(course.lacks([unit], course.lessons[i]) for i in lessons)), [])
