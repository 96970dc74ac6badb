"""Makes a command ready for a TPU. What can be seen to fail is refused here, before any machine costs money."""

import math
import pathlib
import subprocess
import sys
from collections.abc import Sequence

from ring_jax.corpus.readers.datasets import Dataset
from ring_jax.corpus.store.prepared import Prepared
from ring_jax.errors import require
from ring_jax.files.storage import is_remote, shared
from ring_jax.parallel.tpus import Slice
from ring_jax.run.manifest import stages_named

import sweeps
from job import RING, ROOT, STOPPED, Command, say

_OF_THE_DATA = ("DataSettings.", "Teacher.", "teacher/Endpoint.")


def commands(
    typed: Command, sweep: Sequence[str], prepare: bool, tpu: Slice | None = None
) -> tuple[Command | None, list[Command]]:
    """The command that prepares the data here, if any, and those to run there, one after another."""
    _check_words(typed)
    preparation, command = None, _with_own_gin_files_inlined(typed)
    if typed.trains:
        command = command.plus(f"--stopped-status={STOPPED}")
    if typed.parsed["command"] == "train":
        preparation, command = _split(command, prepare)
    require(
        not preparation or not any(text.strip().startswith(_OF_THE_DATA) for text in sweep),
        "Data that is prepared here cannot follow a sweep of its own settings. Put the corpus in a bucket.",
    )
    _check_reachable(command)
    made = sweeps.in_order(sweeps.families(command, sweep))
    if tpu:
        for one in made:
            _check_mesh(one, tpu)
    return preparation, made


def check_hosts(commands: Sequence[Command], hosts: int) -> None:
    for command in commands:
        fix = "Add --prepare." if command.parsed["command"] == "train" else "Choose another teacher, or a smaller TPU."
        require(
            hosts == 1 or not command.parsed.get("corpus") or command.settings().teacher.kind != "base",
            f"Teacher.kind = 'base' runs on one host, and this TPU has {hosts}. {fix}",
        )


def prepare_here(preparation: Command | None) -> None:
    """Data from an earlier launch is kept as it is, since that launch's run reads it."""
    if preparation is None:
        return
    parsed = preparation.parsed
    if (shared(parsed["out"]) / "report.json").exists():
        from ring_jax.commands.train import experiment
        from ring_jax.settings import bindings as gin_config  # They import JAX, which takes seconds.
        from ring_jax.training import preparing  # They import JAX, which takes seconds.

        data = Prepared(parsed["out"])
        inputs = preparing.checksums(parsed["out"], corpus=parsed["corpus"], questions=parsed["questions"])
        settings = gin_config.configure(parsed["gin_files"], parsed["gin_params"])
        experiment.taken_from(data, inputs, settings)
        say(f"The data in {parsed['out']} is prepared already.")
    elif status := subprocess.run([*RING, *preparation.words], check=False).returncode:
        sys.exit(status)


def _check_words(command: Command) -> None:
    parsed = command.parsed
    for path in filter(None, map(parsed.get, ("out", "run"))):
        require(is_remote(path), f"{path} would be on the TPU's own disk, and lost with it. Give a gs:// path.")
        require(
            path.startswith("gs://") and "/" in path.removeprefix("gs://").strip("/"),
            f"{path} is not a folder in a bucket. Write it as gs://BUCKET/FOLDER.",
        )
    require(parsed["command"] != "ask" or parsed["question"] or parsed["file"], "Give `ask` a question or --file.")
    if parsed["command"] == "train":
        require(parsed["base"] or parsed["start_from"], "Give the pretrained model as --base.")
        require(parsed["corpus"] or parsed["data"] or parsed["start_from"], "Give the documents as --corpus or --data.")
        stages_named(parsed["stages"])


def _with_own_gin_files_inlined(command: Command) -> Command:
    bindings = command.bindings()
    own = [file for file in command.parsed.get("gin_files", []) if not is_remote(file) and not _is_shipped(file)]
    if not own:
        return command
    require(bindings is not None, f"{own[0]} is on this machine. Put it in the bucket with the other gin files.")
    return command.minus("--gin_file", "--gin_param", "--gin.", "--field").plus(
        *(f"--gin_param={b}" for b in bindings or ())
    )


def _split(train: Command, prepare: bool) -> tuple[Command | None, Command]:
    parsed = train.parsed
    if not (parsed["corpus"] and (prepare or _is_here(parsed["corpus"]) or _is_here(parsed["questions"]))):
        return None, train
    data = f"{parsed['out'].rstrip('/')}-data"
    flags = ("--out", "--general", "--data", "--stages", "--from", "--stopped-status")
    preparation = Command(("prepare", *train.minus(*flags).words[1:], f"--out={data}"))
    return preparation, train.minus("--corpus", "--questions", "--data").plus(f"--data={data}")


def _check_reachable(command: Command) -> None:
    parsed = command.parsed
    for path in map(parsed.get, ("corpus", "questions", "general", "data", "file", "start_from")):
        require(not _is_here(path), f"{path} is on this machine. Copy it to a bucket, and give its gs:// path.")
    base = parsed.get("base") or ""
    require(
        not (base.startswith(("/", ".", "~")) or (base and pathlib.Path(base).exists())),
        f"{base} is on this machine. Give a Hugging Face name, or copy the folder to a bucket.",
    )


def _check_mesh(command: Command, tpu: Slice) -> None:
    size = math.prod((command.settings().hardware.mesh or {}).values())
    require(
        size > 0 and tpu.devices % size == 0,
        f"MESH does not fit the {tpu.devices} devices of {tpu}. The product of its sizes must divide that number.",
    )


def _is_here(path: str | None) -> bool:
    """The module that registers a SeqIO Task is not sent to the TPU."""
    if dataset := Dataset.parse(path):
        return bool(dataset.module or (dataset.data_dir and not is_remote(dataset.data_dir)))
    return bool(path) and not is_remote(str(path))


def _is_shipped(file: str) -> bool:
    path = pathlib.Path(file)
    return not path.exists() and (ROOT / "gin" / path).is_file()
