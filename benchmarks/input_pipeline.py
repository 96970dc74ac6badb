"""How fast a host makes each stage's batches, with no model to wait for.

    python -m benchmarks.input_pipeline --corpus nq-all/corpus.jsonl.gz --questions nq-all/train.jsonl.gz \
        --general general/user_oriented_instructions.jsonl

A core's rate is by the processor time of the whole process, over the first batches drawn. Padding is not counted.
"""

import argparse
import dataclasses
import tempfile
import time
import types
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ring_jax.bundled import DEMO_BASE
from ring_jax.config import recipe
from ring_jax.config.bindings import configure
from ring_jax.config.settings import Settings
from ring_jax.data.batch import Layout
from ring_jax.data.chat import Chat
from ring_jax.data.packing import PackedBatches
from ring_jax.data.streams import Streams
from ring_jax.jobs.estimates import streams_of
from ring_jax.jobs.preparing import read_general
from ring_jax.model.base import Base
from ring_jax.platform.sharding import make_mesh
from ring_jax.training import stages
from ring_jax.training.finder import QueryBatches

_ROWS, _GROUP = 16, 4  # Packing finishes its rows in groups, so whole groups are timed.


def _tokens(source: PackedBatches) -> Callable[[], int]:
    return lambda: int(np.count_nonzero(source.draw(None)[0][0].segment_ids))


def _rate(draw: Callable[[], int], steps: int, clock: Callable[[], float]) -> float:
    """What is still being made ahead at the end counts against it."""
    began = clock()
    return sum(draw() for _ in range(steps)) / (clock() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--corpus", required=True)
    parser.add_argument("--questions")
    parser.add_argument("--general", required=True, help="requests that come with their responses")
    parser.add_argument("--base", default=DEMO_BASE)
    parser.add_argument("--workers", type=int, nargs="*", default=[2])
    parser.add_argument("--steps", type=int, default=6 * _GROUP)
    args = parser.parse_args()
    paper, mesh = recipe.resolved(configure(["runs/paper.gin"])), make_mesh({}, jax.devices()[:1])
    with tempfile.TemporaryDirectory() as folder:
        settings = recipe.resolved(Settings())
        base, general = Base.find(args.base, weights=False), read_general(args.general)
        planned = streams_of(base, settings, args.corpus, args.questions, folder)
        layout = Layout(_ROWS, paper.sft.length or 0, mesh, 4096, tuple(planned.chat.opening))

        def fresh(**changes: Any) -> Streams:
            """Nothing has been tokenised yet, not even a word."""
            return dataclasses.replace(planned, chat=Chat(base), **changes)

        def searching(workers: int = 0) -> PackedBatches:
            return PackedBatches(stages.searching(fresh(directory=None), general, paper.sft).items, layout, workers)

        def pieces() -> PackedBatches:
            own = dataclasses.replace(layout, rows=max(_ROWS, planned.experts), addressed=True)
            return PackedBatches([stream.items for stream in fresh().reciting()], own)

        sources: dict[str, Callable[[], PackedBatches]] = {
            "the paper's SFT": searching,
            "the paper's CPT": lambda: PackedBatches(stages.memorising(fresh(directory=None), paper.cpt).items, layout),
            "the default CPT": pieces,
        }
        print("| batches of | made by | a second |\n| --- | --- | --- |")
        for name, source in sources.items():
            print(f"| {name} | one core | {_rate(_tokens(source()), args.steps, time.process_time):,.0f} tokens |")

        size, model = settings.addressing.questions, types.SimpleNamespace(execution=types.SimpleNamespace(mesh=mesh))
        finder: Any = QueryBatches(planned.questions(settings.addressing.probes_per_unit).items, size)
        rate = _rate(lambda: finder.draw(model)[0][0].units.size, 2 * args.steps, time.process_time)
        print(f"| the finder's SFT | one core | {rate:,.0f} questions |")
        del finder

        for workers in args.workers:
            draw = _tokens(searching(workers))
            _rate(draw, _GROUP, time.perf_counter)  # The workers start.
            rate = _rate(draw, workers * args.steps, time.perf_counter)
            print(f"| the paper's SFT | {workers} worker{'s' * (workers > 1)}, by the clock | {rate:,.0f} tokens |")
            del draw


if __name__ == "__main__":
    main()
