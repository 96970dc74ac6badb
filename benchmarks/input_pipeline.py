"""How fast a host makes each stage's batches, with no model to wait for.

    python -m benchmarks.input_pipeline --corpus nq-all/corpus.jsonl.gz --questions nq-all/train.jsonl.gz \
        --general general/user_oriented_instructions.jsonl

A core's rate is by the processor time of the whole process, over the first --steps batches and then as many more.
Padding is not counted.
"""

import argparse
import dataclasses
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ring_jax import recipes
from ring_jax.bundled import DEMO_BASE
from ring_jax.commands.plan.estimates import streams_of
from ring_jax.corpus.records import Instruction
from ring_jax.data.batch import Layout
from ring_jax.data.chat import Chat
from ring_jax.data.packing import PackedBatches
from ring_jax.data.streams import Streams
from ring_jax.model.base import Base
from ring_jax.parallel.sharding import make_mesh
from ring_jax.settings import Settings
from ring_jax.settings.bindings import configure
from ring_jax.training import paper_stages
from ring_jax.training.preparing import read_general

_ROWS, _GROUP = 16, 4  # Packing finishes its rows in groups, so whole groups are timed.


def _tokens(source: PackedBatches) -> Callable[[], int]:
    return lambda: int(np.count_nonzero(source.draw(None)[0][0].segment_ids))


def _rate(draw: Callable[[], int], steps: int, clock: Callable[[], float]) -> float:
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
    paper, mesh = recipes.resolved(configure(["runs/paper.gin"])), make_mesh({}, jax.devices()[:1])
    with tempfile.TemporaryDirectory() as folder:
        settings = recipes.resolved(Settings())
        base, general = Base.find(args.base, weights=False), read_general(args.general)
        planned = streams_of(base, settings, args.corpus, args.questions, folder)
        layout = Layout(_ROWS, paper.sft.length or 0, mesh, 4096, tuple(planned.chat.opening))

        def fresh(**changes: Any) -> Streams:
            """Nothing has been tokenised yet, not even a word."""
            return dataclasses.replace(planned, chat=Chat(base), **changes)

        def searching(requests: Sequence[Instruction], workers: int = 0) -> PackedBatches:
            return PackedBatches(
                paper_stages.searching(fresh(directory=None), requests, paper.sft).items, layout, workers
            )

        def pieces() -> PackedBatches:
            own = dataclasses.replace(layout, rows=max(_ROWS, planned.experts), addressed=True)
            return PackedBatches([stream.items for stream in fresh().reciting()], own)

        def show(name: str, unit: str, draw: Callable[[], int], clock: Callable[[], float] = time.process_time) -> None:
            first, then = (_rate(draw, args.steps, clock) for _ in range(2))
            print(f"| {name} | {unit} | {first:,.0f} | {then:,.0f} |", flush=True)

        # Grain shuffles a short list at a fixed cost for each pass over it, which a large job does not pay.
        many, a_core = [*general] * -(-len(planned.data.units) // len(general)), "tokens a core"
        print("| batches of | a second | at first | then |\n| --- | --- | --- | --- |")
        show("the paper's SFT", a_core, _tokens(searching(many)))
        show(f"the same, from a list of {len(general):,} requests", a_core, _tokens(searching(general)))
        for workers in args.workers:
            show(f"the first, with {workers} workers", "tokens", _tokens(searching(many, workers)), time.perf_counter)
        memorising = paper_stages.memorising(fresh(directory=None), paper.cpt).items
        show("the paper's CPT", a_core, _tokens(PackedBatches(memorising, layout)))
        show("the default CPT", a_core, _tokens(pieces()))


if __name__ == "__main__":
    main()
