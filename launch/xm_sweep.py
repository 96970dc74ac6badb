"""Runs `ring train`, or a sweep over its gin bindings, as an XManager experiment.

python launch/xm_sweep.py --sweep 'SFT.epochs = [2, 4]' -- train --corpus docs.jsonl --base MODEL --out runs/sweep

It runs on this machine, or with --tpu on Vertex AI. Each run is a work unit, and they run one after another.
"""

import argparse
import asyncio
import importlib.util
from collections.abc import Sequence
from typing import Any

from ring_jax.errors import RingError, require
from ring_jax.parallel.tpus import Slice

import job
import remote
import sweeps

# XManager 0.8 maps no other TPU to Vertex AI, and its Kubernetes executor has no slices of several hosts.
_VERTEX_TPUS = ("v2-8", "v3-8")


def _check_reachable(tpu: str) -> None:
    if tpu not in _VERTEX_TPUS:
        launcher = "launch/gcloud.py" if Slice.named(tpu).generation.runtime else "launch/gke.py"
        raise RingError(
            f"XManager cannot reach {tpu}: it offers {' and '.join(_VERTEX_TPUS)} alone. Use {launcher}, which takes "
            "the same --sweep."
        )


def target(options: argparse.Namespace) -> tuple[Any, Any]:
    """What XManager packages, and the executor that runs it."""
    from xmanager import xm, xm_local

    if not options.tpu:
        python, *ring = job.RING
        return xm.binary(xm_local.Local.Spec(), path=python, args=ring), xm_local.Local(
            experimental_stream_output=False
        )
    generation, cores = options.tpu.split("-")
    requirements = xm.JobRequirements(**{f"tpu_{generation}": int(cores)})
    return xm.container(xm_local.Vertex.Spec(), image_path=options.image), xm_local.Vertex(requirements)


async def _run(commands: Sequence[job.Command], options: argparse.Namespace) -> None:
    from xmanager import xm, xm_local

    async with xm_local.create_experiment(experiment_title=options.title) as experiment:
        packageable, executor = target(options)
        [executable] = experiment.package([packageable])
        async with asyncio.timeout(3600 * options.max_hours):
            for command in commands:
                job.say(command.line())
                unit = await experiment.add(xm.Job(executable, executor, args=list(command.words)))
                try:
                    await unit.wait_until_complete()
                except asyncio.CancelledError:
                    if options.tpu:  # XManager ends local jobs itself, on exit.
                        unit.stop()
                    raise
                if options.tpu and not unit.get_status().is_completed:
                    raise xm.ExperimentUnitFailedError(unit.get_status().message)


def main() -> int:
    parser = job.parser(__doc__)
    parser.add_argument("--tpu", type=str.lower, metavar="TYPE", help=f"{' or '.join(_VERTEX_TPUS)}, on Vertex AI")
    parser.add_argument("--image", help="for --tpu: built from launch/Dockerfile, and named by its digest")
    parser.add_argument("--title", default="ring", help="of the experiment")
    options = parser.parse_args()

    typed, preparation = job.typed(options.words), None
    require(typed.parsed["command"] == "train", "This launcher runs `train` alone.")
    if options.tpu:
        _check_reachable(options.tpu)
        job.require_digest(options.image)
        preparation, commands = remote.commands(typed, options.sweep, options.prepare)
    else:
        typed.bindings()
        commands = sweeps.in_order(sweeps.families(typed.plus(f"--stopped-status={job.STOPPED}"), options.sweep))
    if options.dry_run:
        place = f"{options.tpu} on Vertex AI, from {options.image}" if options.tpu else "this machine"
        print("\n".join(["# Here, before a TPU is held.", preparation.line()]) + "\n" if preparation else "", end="")
        print(f"# A work unit each, in turn, on {place}, for at most {options.max_hours:g} hours.")
        print("\n".join(command.line() for command in commands))
        return 0

    require(importlib.util.find_spec("xmanager"), "XManager is not installed. Install it with: pip install xmanager")
    from absl import flags
    from xmanager import xm

    flags.FLAGS.mark_as_parsed()  # XManager reads flags of its own, whose defaults will do.
    remote.prepare_here(preparation)
    try:
        asyncio.run(_run(commands, options))
    except (xm.ExperimentUnitError, TimeoutError) as error:
        cause = "--max-hours has passed" if isinstance(error, TimeoutError) else f"A run did not finish ({error})"
        job.say(f"Error: {cause}, so the sweep has stopped. The same command resumes it.")
        return 1
    return 0


if __name__ == "__main__":
    job.run_launcher(main)
