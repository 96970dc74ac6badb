"""RL's batches: samples groups of responses from the current model, and scores them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import grain
import jax
import numpy as np

from ring_jax.corpus.records import Triple
from ring_jax.corpus.text.markup import LEAD_IN
from ring_jax.data import examples
from ring_jax.data.batch import Batch, Layout, Row
from ring_jax.data.packing import single_row
from ring_jax.data.streams import Streams
from ring_jax.decode.prefill import chunked
from ring_jax.decode.sampler import Rules, generate
from ring_jax.evaluation.judges import Judge
from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import ANY_KNOWLEDGE, NO_ROUTE, Routing
from ring_jax.parallel import hosts
from ring_jax.settings.training import RL
from ring_jax.training import rewards
from ring_jax.training.gspo import group_advantages
from ring_jax.training.losses import target_log_probs

QUESTION_TOKENS = 64
"""The room that a row keeps for its question by default. A longer question leaves less for its response."""


@functools.partial(jax.jit, static_argnames="temperature")
def with_old_log_probs(model: Decoder, batch: Batch, temperature: float) -> Batch:
    """They come from the training forward pass: the sampler's differ by more than the clip range."""
    log_probs = jax.lax.map(
        lambda one: target_log_probs(model, one, Routing.LEARNED, temperature=temperature)[0], batch
    )
    return batch.replace(old_log_probs=log_probs)


@dataclasses.dataclass(frozen=True)
class _Group:
    triple: Triple
    prompt: list[int]
    responses: Sequence[list[int]]
    rewards: Sequence[dict[str, float] | None]
    min_spread: float

    @functools.cached_property
    def advantages(self) -> np.ndarray:
        totals = np.array([np.nan if reward is None else reward["total"] for reward in self.rewards])
        varies = np.any(totals[:, None] - totals > self.min_spread)
        return varies * group_advantages(totals[None])[0]


class Rollouts:
    """Every host samples the whole batch together, and scores its own share of it."""

    def __init__(self, streams: Streams, layout: Layout, settings: RL, judge: Judge, decode_batch: int) -> None:
        self._streams, self._layout, self._settings, self._judge = streams, layout, settings, judge
        self._decode_batch = decode_batch
        self._questions: grain.MapDataset[Triple] = streams.questions(settings.probes_per_unit).items
        self._hold_after = streams.chat.encode(LEAD_IN) if settings.hold_route else []
        self._drawn = 0

    def get_state(self) -> int:
        return self._drawn

    def set_state(self, state: int) -> None:
        self._drawn = state

    def draw(self, model: Decoder) -> tuple[list[Batch], dict[str, Any]]:
        settings, layout = self._settings, self._layout
        wanted = settings.minibatches * layout.rows // settings.group
        groups: list[_Group] = []
        for _ in range(settings.draws):
            groups += self._sample(model, wanted)
            if sum(group.advantages.any() for group in groups) >= wanted:
                break
        kept = sorted(groups, key=lambda group: not group.advantages.any())[:wanted]
        batches = []
        for minibatch in range(settings.minibatches):
            members = [(group, i) for group in kept[minibatch :: settings.minibatches] for i in range(settings.group)]
            batch = layout.assemble({row: self._row(*members[row]) for row in layout.local_rows()}, ["advantages"])
            batches.append(with_old_log_probs(model, batch, settings.temperature))
        return batches, self._logs(groups)

    def _sample(self, model: Decoder, count: int) -> list[_Group]:
        chat, size = self._streams.chat, self._settings.group
        triples = [self._questions[index] for index in range(self._drawn, self._drawn + count)]
        seed = int(np.random.SeedSequence([self._streams.seed, self._drawn]).generate_state(1)[0])
        self._drawn += count
        prompts = [chat.prompt(triple.question) for triple in triples]
        limit = self._streams.shape.longest_response(self._settings.max_answer_tokens)
        responses: list[list[int]] = []
        for i, some in enumerate(chunked([prompt for prompt in prompts for _ in range(size)], self._decode_batch)):
            responses += generate(
                model,
                some,
                limit,
                Rules.of(
                    chat.stop_ids,
                    hold_after=self._hold_after,
                    temperature=self._settings.temperature,
                    seed=(seed + i) % 2**32,
                ),
                pad_to=len(chat.opening) + QUESTION_TOKENS,
            )
        if self._settings.demonstrations:
            gold = map(self._streams.search_example, triples)
            responses[::size] = [example["targets"][example["weights"] > 0].tolist() for example in gold]
        responses = [
            tokens[: max(1, self._layout.length - len(prompts[i // size]))] for i, tokens in enumerate(responses)
        ]
        ours = np.array_split(np.arange(len(responses)), jax.process_count())[jax.process_index()]
        rollouts = [
            rewards.Rollout(
                triples[i // size], self._streams.data.units[triples[i // size].unit], chat.decode(responses[i])
            )
            for i in ours
        ]
        with hosts.together():  # A judge may fail on one host alone.
            scored = rewards.score(rollouts, self._settings.rewards, self._judge)
        scores = [score for share in hosts.exchange(scored) for score in share]
        groups = zip(triples, prompts, chunked(responses, size), chunked(scores, size), strict=True)
        return [_Group(*group, self._settings.min_spread) for group in groups]

    def _row(self, group: _Group, member: int) -> Row:
        streams, response = self._streams, group.responses[member]
        example = examples.exchange(streams.chat, group.prompt, response, streams.route(group.triple.unit))
        example = examples.route_question(example, NO_ROUTE)  # Left out of the routing metrics, as held tokens are.
        if (hold := self._hold_after) and response[: len(hold)] == hold:
            example = examples.hold_route(example, len(hold), ANY_KNOWLEDGE)
        example["weights"] *= (group.rewards[member] is not None) / len(response)
        example["advantages"] = np.full_like(example["weights"], group.advantages[member])
        return single_row({name: values[: self._layout.room] for name, values in example.items()})

    def _logs(self, groups: list[_Group]) -> dict[str, Any]:
        scores = [score for group in groups for score in group.rewards]
        judged = [score for score in scores if score is not None]
        shown = groups[0]
        return {
            **{f"reward/{name}": np.mean([score[name] for score in judged]) for name in (judged[0] if judged else ())},
            "failed_judge_calls": len(scores) - len(judged),
            "groups_without_variance": np.mean([not group.advantages.any() for group in groups]),
            "response_tokens": np.mean([len(response) for group in groups for response in group.responses]),
            "rollouts": "\n\n".join(
                [shown.triple.question]
                + [
                    f"[advantage {advantage:+.2f}] {self._streams.chat.decode(response)}"
                    for advantage, response in zip(shown.advantages, shown.responses, strict=True)
                ]
            ),
        }
