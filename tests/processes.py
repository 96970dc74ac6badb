"""The `ring` command in processes of its own."""

import contextlib
import os
import resource
import socket
import subprocess
import sys
import time
from unittest import mock

import jax
import numpy as np

from ring_jax.model.weights import load_decoder
from ring_jax.run.checkpoints import learned, restore_learned
from ring_jax.run.folder import RunFolder
from ring_jax.settings.experts import Experts
from tests import tiny

SMALL = ["--gin_file=runs/smoke.gin", "--gin.Settings.scorecard_questions=0"] + [
    f"--gin.{stage}.length=128" for stage in ("CPT", "SFT", "RL")
]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def files_of_at_most(size):
    """For this process. Python would leave the bytecode of what it imports meanwhile cut short, and then fail on it."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        with mock.patch.object(sys, "dont_write_bytecode", True):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def train_words(base_folder, inputs, out, *more):
    paths = inputs | {"base": base_folder, "out": out}
    return ["train", *(f"--{name}={path}" for name, path in paths.items()), *SMALL, *more]


def environment(**more):
    """The processes share the tests' compilation cache, and find this Python's commands, such as tensorboard."""
    shared = {
        "JAX_COMPILATION_CACHE_DIR": jax.config.jax_compilation_cache_dir,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
    }
    return os.environ | shared | more


@contextlib.contextmanager
def started(words, program=("-m", "ring_jax"), **variables):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, *program, *words], env=environment(**variables), text=True, **pipes) as one:
        try:
            yield one
        finally:
            one.kill()


@contextlib.contextmanager
def hosts(*commands, count=2, **options):
    address = f"127.0.0.1:{free_port()}"
    options |= {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(started(words, **options, JAX_NUM_PROCESSES=str(count), JAX_PROCESS_ID=str(index)))
            for index, words in enumerate(commands)
        ]


def ended(process):
    out, err = process.communicate(timeout=600)
    return process.returncode, out, err


def wait_for(condition, *processes):
    while not condition():
        for process in processes:
            assert process.poll() is None, ended(process)
        time.sleep(0.01)


def weights(run, base, stage="rl"):
    folder = RunFolder.at(run)
    model = load_decoder(base, Experts(**folder.manifest.settings["experts"]), tiny.on())
    restore_learned(folder.last_checkpoint(stage), model)
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(learned(model))])


def saved_steps(run, stage):
    folder = run / "checkpoints" / stage
    with contextlib.suppress(FileNotFoundError):
        return max((int(path.name) for path in folder.iterdir() if path.name.isdigit()), default=0)
    return 0


def events(folder, tag):
    from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
    from tensorboard.compat.proto.event_pb2 import Event

    found = (Event.FromString(raw) for file in sorted(folder.iterdir()) for raw in RawEventFileLoader(str(file)).Load())
    return [(event.step, value.simple_value) for event in found for value in event.summary.value if value.tag == tag]
