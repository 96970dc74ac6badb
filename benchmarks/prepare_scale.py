"""Times `prepare` on generated corpora, each size in a fresh process so that its peak memory is its own.

python benchmarks/prepare_scale.py --units 400000 1600000 --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import concurrent.futures
import itertools
import json
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from pathlib import Path

from tokenizers import Tokenizer

from ring_jax.corpus.prepare import DataSettings, prepare
from ring_jax.corpus.readers import read_documents, read_questions
from ring_jax.corpus.text.units import Measure

UNITS_PER_DOCUMENT = 10
WORDS = (
    "the of and in to a for with on by from at that was were had council river market winter harbour railway school "
    "report member company season village bridge museum station minister festival factory island treaty engine garden "
    "opened closed built moved reported signed visited bought studied crossed northern early public second annual "
    "local former private eastern modern after before during between against near under"
)


def generate(folder: Path, units: int, questions_per_unit: float, words: int, name_documents: bool) -> None:
    """Writes corpus.jsonl and questions.jsonl. Every sentence holds a number of its own, which a question asks for."""
    rng, vocabulary, numbers = random.Random(0), WORDS.split(), itertools.count(1000)
    with (folder / "corpus.jsonl").open("w") as corpus, (folder / "questions.jsonl").open("w") as questions:
        for index in range(units // UNITS_PER_DOCUMENT):
            identifier, sentences = f"report-{index}", []
            for number in itertools.islice(numbers, 3 * UNITS_PER_DOCUMENT):
                body = rng.choices(vocabulary, k=words)
                sentences.append(f"{' '.join(body).capitalize()} in case {number}.")
                if rng.random() < questions_per_unit / 3:
                    row = {
                        "question": f"In which case is {' '.join(body[:8])}?",
                        "answers": [str(number)],
                        "document": identifier if name_documents else None,
                        "reference": sentences[-1],
                    }
                    print(json.dumps(row), file=questions)
            print(json.dumps({"id": identifier, "title": f"Report {index}", "text": " ".join(sentences)}), file=corpus)


def token_counter(name: str) -> Measure:
    tokenizer = Tokenizer.from_pretrained(name)
    return lambda texts: [len(encoding) for encoding in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]


def run(folder: Path, tokenizer: str | None) -> str:
    measure = token_counter(tokenizer) if tokenizer else None
    questions = read_questions(folder / "questions.jsonl") if (folder / "questions.jsonl").stat().st_size else ()
    settings = DataSettings(max_unit_length=None if tokenizer else 2048)  # So that units are seldom split either way.
    start = time.perf_counter()
    report = prepare(
        read_documents(folder / "corpus.jsonl"), folder / "out", questions=questions, settings=settings, measure=measure
    ).report
    seconds = time.perf_counter() - start
    usage = resource.getrusage(resource.RUSAGE_SELF)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    counts, lengths = report["counts"], report["lengths"]
    return (
        f"{counts['units']:,} units ({lengths['total_unit']:,} {lengths['unit']}), "
        f"{counts['train'] + counts['validation']:,} of {counts['questions']:,} questions kept: "
        f"{seconds:.1f} s ({usage.ru_utime + usage.ru_stime:.1f} s of CPU), {counts['units'] / seconds:,.0f} units/s, "
        f"peak RSS {peak / 1e9:.2f} GB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--units", type=int, nargs="+", default=[10_000, 50_000], help="corpus sizes")
    parser.add_argument("--tokenizer", help="a Hugging Face name; without one, lengths are in characters")
    parser.add_argument("--questions-per-unit", type=float, default=0.32, help="the paper has 517,000 for 1.6 million")
    parser.add_argument("--words", type=int, default=55, help="in a sentence; 55 gives the paper's 214 tokens a unit")
    parser.add_argument("--unnamed", action="store_true", help="questions name no document, so all units are searched")
    parser.add_argument("--scratch", help="where to write; about 7 GB for each million units")
    args = parser.parse_args()
    for units in args.units:
        with (
            tempfile.TemporaryDirectory(dir=args.scratch) as folder,
            concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        ):
            generate(Path(folder), units, args.questions_per_unit, args.words, not args.unnamed)
            print(pool.submit(run, Path(folder), args.tokenizer).result(), flush=True)


if __name__ == "__main__":
    main()
