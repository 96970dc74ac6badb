"""Trains in each precision and recites in each, as a run that moves between an accelerator and a CPU does.

python -m benchmarks.rounding nq-1k/corpus.jsonl.gz --documents 115 --out runs/rounding
"""

import argparse
import itertools
import json
import pathlib

import numpy as np

import ring_jax
from ring_jax.answering.rehearsal import rehearse
from ring_jax.bundled import DEMO_BASE
from ring_jax.cli.allocator import keep_freed_memory
from ring_jax.cli.commands import keep_compiled_programs
from ring_jax.corpus import readers
from ring_jax.corpus.store.prepared import Prepared
from ring_jax.data.streams import Streams
from ring_jax.parallel.devices import Placement
from ring_jax.ring import Ring
from ring_jax.training.margins import least_margins
from ring_jax.training.memorising import layout_of

_PRECISIONS = ("bfloat16", "float32")


def _margins(ring: Ring) -> np.ndarray:
    [memory], settings = ring.memories, ring.settings
    assert memory.directory is not None
    streams = Streams(Prepared(ring.folder.prepared), memory.chat, memory.shape, 1, 0, memory.directory)
    layout = layout_of(settings.cpt, memory.directory, Placement(memory.model.execution, 1024, 1))
    memory.model.address_table = memory.address_table
    return least_margins(memory.model, streams, range(len(memory.directory.owners)), layout, lambda batch, _: batch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("--documents", type=int, required=True)
    parser.add_argument("--out", type=pathlib.Path, required=True)
    args = parser.parse_args()
    keep_freed_memory()
    keep_compiled_programs()
    args.out.mkdir(parents=True, exist_ok=True)
    documents = itertools.islice(readers.read_documents(args.corpus), args.documents)
    rows = (json.dumps({"id": one.id, "title": one.title, "text": one.text}) + "\n" for one in documents)
    (corpus := args.out / "corpus.jsonl").write_text("".join(rows))
    lines = []
    for trained in _PRECISIONS:
        run, margins = args.out / trained, {}
        ring_jax.train(
            corpus,
            DEMO_BASE,
            run,
            stages="cpt",
            gin_params=[f"Hardware.dtype = '{trained}'", "Addressing.embedder = None"],
        )
        for asked in sorted(_PRECISIONS, key=trained.__ne__):
            ring = ring_jax.load(run, gin_params=[f"Hardware.dtype = '{asked}'"])
            units = ring.library.shape.units
            recited, margins[asked] = len(rehearse(ring.memories[0], units, 0)), _margins(ring)
            fall = np.max(margins[trained] - margins[asked])
            lines.append(f"| {trained} | {asked} | {recited} of {units} | {margins[asked].min():.2f} | {fall:.2f} |")
    print("| trained in | asked in | word for word | least margin | most that a margin fell |\n" + "| --- " * 5 + "|")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
