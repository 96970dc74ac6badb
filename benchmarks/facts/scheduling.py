"""Runs a study's arms in worker processes, each arm as soon as the one that it needs has finished."""

import concurrent.futures
import multiprocessing
import os
from collections.abc import Iterator, Sequence

from benchmarks.facts.measuring import Bench, Result, measure
from benchmarks.facts.pretraining import pretrain
from ring_jax.cli.allocator import keep_freed_memory
from ring_jax.console import say, warn


def run_study(bench: Bench, done: Sequence[Result], workers: int, pretraining_steps: int) -> Iterator[Result]:
    """Yields each new result. One arm's failure stops only the arms that need it, and is raised at the end."""
    # Workers inherit these. A tiny model leaves an accelerator mostly idle, so they all share one.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(bench.folder / "compiled"))
    results = {(result["arm"], result["seed"]): result for result in done}
    waiting = [(arm, seed) for arm in bench.study.arms for seed in bench.study.seeds if (arm.name, seed) not in results]
    failures, context = [], multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(workers, context, keep_freed_memory) as pool:
        if waiting and not (bench.base / "model.safetensors").exists():
            pool.submit(pretrain, bench.base, pretraining_steps).result()
        running: dict[concurrent.futures.Future[Result], str] = {}
        while True:
            ready = [(arm, seed) for arm, seed in waiting if not arm.needs or (arm.needs, seed) in results]
            # Only as many as can start, so that an earlier arm that becomes ready does not queue behind later ones.
            for arm, seed in ready[: workers - len(running)]:
                waiting.remove((arm, seed))
                future = pool.submit(measure, bench, arm, seed, results.get((arm.needs, seed)))
                running[future] = f"{arm.name}, seed {seed}"
            if not running:
                break
            for future in concurrent.futures.wait(running, return_when=concurrent.futures.FIRST_COMPLETED).done:
                name = running.pop(future)
                if isinstance(error := future.exception(), Exception):
                    warn(f"{name} failed: {error}")
                    failures.append(error)
                    continue
                result = future.result()
                results[result["arm"], result["seed"]] = result
                say(f"{name}: accuracy {result['accuracy']:.1%}")
                yield result
    if failures:
        raise ExceptionGroup("Some arms failed.", failures)
