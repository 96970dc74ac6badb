"""Trains one arm on one world, and scores it."""

import dataclasses
import pathlib
import random
import statistics
from collections.abc import Sequence
from typing import Any

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import ring_jax
from benchmarks.facts.arms import Arm, Study
from benchmarks.facts.world import Query, World
from ring_jax.ring import Ring
from ring_jax.scoring.matching import has_answer
from ring_jax.search.reading import Request
from ring_jax.search.records import Answer, Evidence

Result = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Bench:
    """What all the arms of one command share."""

    folder: pathlib.Path
    study: Study
    questions: int
    gin_params: tuple[str, ...] = ()

    @property
    def base(self) -> pathlib.Path:
        return self.folder / "base"

    def run_folder(self, arm: str, seed: int) -> pathlib.Path:
        return self.folder / f"seed{seed}" / arm


def measure(bench: Bench, arm: Arm, seed: int, needed: Result | None) -> Result:
    """`needed` is the result of the arm that this one waited for."""
    world, folder = World.generate(seed, arm.units), bench.run_folder(arm.name, seed)
    params = [f"Settings.seed = {seed}", *bench.gin_params, *arm.gin_params]
    if arm.time_of:
        assert needed is not None
        params.append(f"SFT.steps = {equal_time_steps(needed)}")
    inputs = world.write(folder / "inputs")
    ring = ring_jax.train(
        inputs["corpus"],
        bench.base,
        folder / "run",
        questions=inputs["questions"],
        general=inputs["general"],
        start_from=f"{bench.run_folder(arm.parent, seed) / 'run'}:{arm.after}" if arm.parent else None,
        gin_files=["runs/facts.gin", *arm.gin_files],
        gin_params=params,
    )

    held_out = world.held_out_queries(bench.study.split, bench.questions)
    trained = random.Random(seed).choices(world.training_queries(), k=len(held_out))
    steps = {stage: getattr(ring.settings, stage).steps for stage in ("cpt", "sft", "rl")}
    seconds = {stage: _seconds(ring, stage) for stage in steps if (ring.folder.logs / stage).exists()}
    result = {
        "arm": arm.name,
        "seed": seed,
        "units": arm.units,
        "steps": steps,
        "seconds": (needed["seconds"] if needed else {}) | seconds,
        **_single_pass(ring, held_out),
        "trained": _single_pass(ring, trained)["accuracy"],
    }
    if arm.wide:
        answers = ring.ask_all([query.question for query in held_out], single_pass=False)
        result["wide"] = _share(_right(held_out, [answer.answer for answer in answers]))
        result["wide_recall"] = _share(_recalled(held_out, answers))
        result |= _base_model(ring, held_out)
    return result


def equal_time_steps(result: Result) -> int:
    """The SFT steps that would take as long as this run's SFT and RL did together."""
    seconds = result["seconds"]
    return round(result["steps"]["sft"] * (1 + seconds["rl"] / seconds["sft"]))


def _single_pass(ring: Ring, queries: Sequence[Query]) -> dict[str, float | None]:
    answers = ring.ask_all([query.question for query in queries], single_pass=True)
    right = _right(queries, [answer.answer for answer in answers])
    scores = {"accuracy": _share(right), "recall": _share(_recalled(queries, answers))}
    scores["verified"] = _share([answer.verified for answer in answers])
    for taught, facts in ((True, "taught"), (False, "untaught")):
        for reverse, direction in ((False, "forward"), (True, "reverse")):
            chosen = [(query.fact.taught, query.reverse) == (taught, reverse) for query in queries]
            scores[f"{facts}_{direction}"] = _share([one for one, its in zip(right, chosen, strict=True) if its])
    return scores


def _base_model(ring: Ring, queries: Sequence[Query]) -> dict[str, float | None]:
    """The floor and the ceiling. The Basic Expert is the base model, whatever the run has learned."""
    requests = {
        "closed_book": [Request(query.question) for query in queries],
        "open_book": [Request(query.question, query.fact.unit) for query in queries],
    }
    limit = ring.settings.search.max_answer_tokens
    return {name: _share(_right(queries, ring.memory.respond(prompts, limit))) for name, prompts in requests.items()}


def _right(queries: Sequence[Query], responses: Sequence[str]) -> list[bool]:
    return [has_answer(response, [query.answer]) for query, response in zip(queries, responses, strict=True)]


def _recalled(queries: Sequence[Query], answers: Sequence[Answer]) -> list[bool]:
    gold = (Evidence(query.fact.unit.title, query.fact.unit.content) for query in queries)
    return [answer.evidence == evidence for answer, evidence in zip(answers, gold, strict=True)]


def _share(flags: Sequence[bool]) -> float | None:
    return round(statistics.fmean(flags), 4) if flags else None


def _seconds(ring: Ring, stage: str) -> float:
    """A stage's wall time, from its log. The first tenth is extrapolated, because it holds the compiling."""
    times = [
        event.wall_time
        for path in sorted((ring.folder.logs / stage).iterdir())
        for event in LegacyEventFileLoader(str(path)).Load()
        if any(value.tag == "loss" for value in event.summary.value)
    ]
    timed = times[len(times) // 10 :]
    return round((timed[-1] - timed[0]) * len(times) / (len(timed) - 1), 2) if len(timed) > 1 else 0.0
