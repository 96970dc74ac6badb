"""What grows with the corpus: a step of training, a search, and the wait for the first step.

    python -m benchmarks.scale nq-all/corpus.jsonl.gz --out OUT [--parts steps finding start]

The model is tiny and random, so that the tables' cost stands out. It runs on 8 CPU devices. The corpus gives the words
from which larger ones are made up.
"""

import argparse
import json
import pathlib
import subprocess
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import transformers

from ring_jax import recipes
from ring_jax.answering.find import best_units
from ring_jax.bundled import DEMO_BASE
from ring_jax.commands.bench import first_and_usual
from ring_jax.commands.plan.ahead_of_time import Program, head_program, update_program
from ring_jax.corpus.readers import read_documents
from ring_jax.corpus.records import Unit
from ring_jax.corpus.text.words import terms
from ring_jax.data.batch import Layout
from ring_jax.data.key_table import KeyTable
from ring_jax.data.word_table import WordTable
from ring_jax.model.address_table import AddressTable
from ring_jax.model.base import Base
from ring_jax.model.query_encoder import quantised
from ring_jax.model.startup import start
from ring_jax.model.weights import abstract_decoder
from ring_jax.parallel.memory import USUAL_KEY_WIDTH
from ring_jax.settings import Settings
from ring_jax.settings.answering import Search

_SIZES, _PIECES_A_UNIT, _WORDS_A_UNIT, _STARTED = (10_000, 1_000_000), 6, 66, 100_000
_PARTS = ("steps", "finding", "start")


def _tiny_base(folder: pathlib.Path) -> pathlib.Path:
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEMO_BASE)
    sizes: Any = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 8, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _step_seconds(program: Program, rows: int) -> float:
    """Its batch names rows from all over the table. No other value affects the time."""

    def made(path: jax.tree_util.KeyPath, like: jax.ShapeDtypeStruct) -> jax.Array:
        if jax.tree_util.keystr(path).endswith((".address", ".keys.rows")):
            return jax.device_put(np.random.default_rng(0).choice(rows, like.shape).astype(like.dtype), like.sharding)
        return jnp.full(like.shape, 0.01 if like.dtype.kind == "f" else 1, like.dtype, device=like.sharding)

    update, (params, state, frozen, batch) = program[0], jax.tree.map_with_path(made, program[1])

    def step() -> Any:
        nonlocal params, state
        params, state, metrics = update(params, state, frozen, batch)
        return params, metrics

    return first_and_usual(step)[1]


def _steps(base: pathlib.Path, units: int) -> list[float]:
    rates = {"steps": 100, "learning_rate": 1e-3}
    settings = recipes.resolved(Settings.from_dict({"cpt": rates, "sft": rates, "experts": {"count": 8}}))
    arch, pieces = Base.find(base).architecture, _PIECES_A_UNIT * units
    execution = start(settings, arch).execution
    model = abstract_decoder(arch, settings.experts, execution)
    sft = _step_seconds(head_program(model, settings.sft, settings, 96, units), units)
    model.address_table = AddressTable(pieces, 1024, arch.embed, execution.mesh)
    layout = Layout(16, 256, execution.mesh, 1024, addressed=True)
    goal = recipes.recipe_of(settings).objective(settings, "cpt")
    return [_step_seconds(update_program(model, settings.cpt, layout, goal), pieces), sft]


def _finding(words: list[str], units: int) -> float:
    """The units' words repeat after 10,000 units, so even a rare word's holders grow in number. Keys are random."""
    rng = np.random.default_rng(0)
    texts = [" ".join(words[at : at + _WORDS_A_UNIT]) for at in range(0, _SIZES[0] * _WORDS_A_UNIT, _WORDS_A_UNIT)]
    held = WordTable.of(Unit("", text) for text in texts).keeping(np.arange(units) % len(texts))
    keys = quantised(rng.standard_normal((units, USUAL_KEY_WIDTH), np.float32) / USUAL_KEY_WIDTH**0.5)
    table, asked = KeyTable.of(held, keys), rng.choice(len(texts), 50).tolist()
    queries = [([keys[at] / np.linalg.norm(keys[at] / 1.0)], dict.fromkeys(terms(texts[at])[:6], 1.0)) for at in asked]
    return first_and_usual(lambda: [best_units([table], *one, Search()) for one in queries])[1] / len(queries)


def _start(base: pathlib.Path, words: list[str], out: pathlib.Path) -> float:
    """From the start of `ring train` on a file of documents, so with cutting them into units."""
    starts = np.random.default_rng(0).choice(len(words) - _WORDS_A_UNIT, _STARTED, replace=False)
    rows = ({"id": str(at), "text": " ".join(words[at : at + _WORDS_A_UNIT]).replace(".", "") + "."} for at in starts)
    (corpus := out / "corpus.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = ["--gin.Reading.passages=0", "--gin.Addressing.embedder=None", "--gin.Addressing.parameters_per_token=0"]
    command = [sys.executable, "-m", "ring_jax", "train", "--corpus", corpus, "--base", base, "--out", out / "run"]
    began = time.perf_counter()
    with subprocess.Popen([*map(str, command), *flags, "--gin.CPT.rows=16"], stderr=subprocess.PIPE, text=True) as job:
        for line in job.stderr or ():
            print(f"{time.perf_counter() - began:.0f} s. {line}", end="", file=sys.stderr)
            if line.startswith("CPT step"):
                job.kill()
                return time.perf_counter() - began
    raise RuntimeError("It took no step.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("--out", type=pathlib.Path, required=True)
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 8)
    base, words = _tiny_base(args.out / "base"), [x for one in read_documents(args.corpus) for x in one.text.split()]
    rows: dict[str, Any] = {}
    if "steps" in args.parts:
        rows["a step of CPT"], rows["a step of SFT"] = zip(*(_steps(base, units) for units in _SIZES), strict=True)
    if "finding" in args.parts:
        rows["a search, given its query"] = [_finding(words, units) for units in _SIZES]
    print(f"| milliseconds | {_SIZES[0]:,} units | {_SIZES[1]:,} units | times as long |\n" + "| --- " * 4 + "|")
    for name, (small, large) in rows.items():
        print(f"| {name} | {1000 * small:.1f} | {1000 * large:.1f} | {large / small:.2f} |", flush=True)
    if "start" in args.parts:
        print(f"Seconds to the end of the first step, with {_STARTED:,} units: {_start(base, words, args.out):.0f}")


if __name__ == "__main__":
    main()
