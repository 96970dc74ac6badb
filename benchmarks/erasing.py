"""What an expert can complete of forgotten units, with no address, before it is erased and after.

python -m benchmarks.erasing RUN --documents 20 --out runs/erased

It forgets documents in a copy of the run. Each piece of their units is begun with its first four tokens, and a token
counts as right if it is the likeliest, given the right ones before it.
"""

import argparse
import shutil
import time
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array

import ring_jax
from ring_jax.cli.allocator import keep_freed_memory
from ring_jax.cli.commands import keep_compiled_programs
from ring_jax.corpus.store.prepared import Prepared
from ring_jax.data.directory import unit_tokens
from ring_jax.decode.prefill import chunked
from ring_jax.evaluation.intervals import mean
from ring_jax.model.decoder import Decoder, causal
from ring_jax.model.experts import Routing

_GIVEN = 4


@jax.jit(static_argnames="routing")
def _right(model: Decoder, tokens: Array, expert: Array, routing: Routing) -> Array:
    hidden = model(tokens, *causal(tokens), routing, expert + 0 * tokens)[0]
    return model.logits(hidden).argmax(-1)[:, :-1] == tokens[:, 1:]


def _completed(model: Decoder, rows: np.ndarray, start: int, experts: Sequence[int]) -> np.ndarray:
    """[piece, token]. Whoever has the run can try every expert, so a piece gets its best. 0 is the base model."""

    def by(expert: int) -> np.ndarray:
        routing = Routing.RECITE if expert else Routing.BASIC
        parts = [_right(model, np.asarray(some), np.int32(expert), routing) for some in chunked([*rows], 16)]
        return np.concatenate(parts)[:, start - 1 :]

    each = np.stack([*map(by, experts)])
    return each[each.sum(-1).argmax(0), np.arange(len(rows))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("--documents", type=int, required=True, help="how many to forget, from the first")
    parser.add_argument("--out", required=True)
    args = parser.parse_args()
    keep_freed_memory()
    keep_compiled_programs()
    shutil.copytree(args.run, args.out)
    before = ring_jax.load(args.out)
    [memory], ids = before.memories, before.library.catalog.by_name["main"].ids[: args.documents]
    assert memory.directory is not None
    prompt, size = memory.directory.prompt.tolist(), memory.directory.piece_tokens
    units = [unit_tokens(memory.chat, unit) for unit in Prepared(before.folder.prepared).units if unit.source in ids]
    rows = np.array([[*prompt, *piece] for unit in units for piece in chunked(unit, size) if len(piece) == size])

    began = time.monotonic()
    ring_jax.forget(args.out, documents=ids, erase=False)
    dropped = time.monotonic()
    ring_jax.forget(args.out, erase=True)
    erased, after = time.monotonic(), ring_jax.load(args.out).memories[0].model

    print(f"| of {len(rows)} pieces | next tokens right | pieces completed |\n| --- | --- | --- |")
    for name, model, experts in (
        ("the base model", after, [0]),
        ("the old expert", memory.model, range(1, 1 + memory.model.experts.count)),
        ("the new expert", after, range(1, 1 + after.experts.count)),
    ):
        right = _completed(model, rows, len(prompt) + _GIVEN, experts)
        print(f"| {name} | {mean(right.mean(1))} | {right.all(1).sum()} |")
    print(f"Seconds to drop the text, addresses and rows: {dropped - began:.0f}")
    print(f"Seconds to erase: {erased - dropped:.0f}")


if __name__ == "__main__":
    main()
