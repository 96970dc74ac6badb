"""How training grows with the corpus: the default steps, the time of one, and the peak memory of a few.

python -m benchmarks.growth wiki-dev/corpus.jsonl xquad.en.json

Both go without CPT's cache, which only a small corpus fits in. The minutes are for CPT's and SFT's steps alone.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ring_jax.bundled import DEMO_BASE
from ring_jax.model.base import Base
from ring_jax.workflows import defaults, estimates, preparing
from ring_jax.workflows.settings import Settings

_BRIEFLY = ["STEPS=6", "CPT.required_gain=0", "SFT.validations=0", "Settings.scorecard_questions=0"]
_BRIEFLY += ["Hardware.cache_megabytes=0"]


def _row(corpus: str, scratch: str) -> str:
    base = Base.find(DEMO_BASE)
    streams = estimates.streams_of(base, Settings(), corpus, None, f"{scratch}/data")
    size = defaults.CorpusSize.of(streams)
    full = defaults.with_shapes(Settings(), base.architecture, size, 1, "xla")
    full = defaults.with_steps(full, streams, preparing.read_general(None))
    words = ["train", f"--corpus={corpus}", f"--base={DEMO_BASE}", f"--out={scratch}/run", "--stages=cpt,sft"]
    process = subprocess.Popen(
        [sys.executable, "-m", "ring_jax", *words, *(f"--gin.{one}" for one in _BRIEFLY)], stdout=sys.stderr
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    cells, total = [f"{size.total:,}"], 0.0
    for name, stage in (("cpt", full.cpt), ("sft", full.sft)):
        log = EventAccumulator(f"{scratch}/run/logs/{name}").Reload()
        pairs = zip(log.Scalars("tokens"), log.Scalars("tokens_per_second"), strict=True)
        seconds = statistics.median(tokens.value / rate.value for tokens, rate in pairs)
        cells.append(f"{stage.steps:,} x {seconds:.1f} s")
        total += (stage.steps or 0) * seconds
    return " | ".join([*cells, f"{total / 60:.0f}", f"{usage.ru_maxrss / 1e6:.1f}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpora", nargs="+")
    print("| tokens | CPT | SFT | minutes, estimated | peak GB |\n" + "| --- " * 5 + "|")
    for corpus in parser.parse_args().corpora:
        with tempfile.TemporaryDirectory() as scratch:
            print("|", _row(corpus, scratch), "|", flush=True)


if __name__ == "__main__":
    main()
