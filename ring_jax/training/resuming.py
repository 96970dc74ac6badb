"""Trains the stages that a run has left, from its last sound checkpoint."""

import dataclasses
import functools
import signal
import time
from collections.abc import Callable, Mapping

from ring_jax.console import say
from ring_jax.errors import Damaged
from ring_jax.model.decoder import Decoder
from ring_jax.parallel import hosts
from ring_jax.run import checkpoints, migrate
from ring_jax.run.checkpoints import Held, restore_learned
from ring_jax.run.folder import RunFolder, record
from ring_jax.run.manifest import STAGES
from ring_jax.settings.training import Checkpointing
from ring_jax.training.interrupts import Interrupted, saving_on_signals
from ring_jax.training.loop import run_stage
from ring_jax.training.step import Stage


@dataclasses.dataclass(frozen=True)
class StageRunner:
    folder: RunFolder
    model: Decoder
    stages: Mapping[str, Callable[[], Stage]]
    """Those that were asked for, in order. Each is built when its turn comes."""
    begin: Callable[[], None]
    """Readies the model for the first step of a new run."""
    checkpointing: Checkpointing

    def train(self) -> None:
        """A damaged checkpoint is set aside, and what it held is trained again."""
        while True:
            try:
                return self._from_the_last_checkpoint()
            except Damaged as damaged:
                hosts.exchange(None)  # Every host must have seen it before it is moved.
                hosts.on_primary(functools.partial(checkpoints.set_aside, self.folder, damaged))

    def _from_the_last_checkpoint(self) -> None:
        folder = self.folder
        for name in STAGES:
            if name in folder.named:
                folder.checked(name)
            for newest in folder.written(name)[:1]:
                # Reading its record also keeps a damaged one from being passed over in silence.
                if not record(newest)["finished"] and name != "cpt" and migrate.is_retired(Held.by(newest).names):
                    hosts.on_primary(folder.checkpoints(name).rmtree)
        finished = folder.finished_stages()
        hosts.exchange(None)  # Every host must have read the manifest before it changes.
        rest = [name for name in self.stages if name not in finished]
        if finished:
            say(f"Already finished: {', '.join(finished).upper()}.")
        if not (rest and folder.latest(rest[0])):  # Or the stage resumes from its own checkpoint.
            if finished:
                restore_learned(folder.newest_checkpoint, self.model)
            else:
                self.begin()
        for name in rest:
            self._train(name)
            hosts.on_primary(functools.partial(checkpoints.settle, folder, STAGES[: STAGES.index(name)]))
        finished = folder.finished_stages()
        hosts.on_primary(lambda: checkpoints.settle(folder, finished))

    def _train(self, name: str) -> None:
        started, stage = time.monotonic(), self.stages[name]()
        with saving_on_signals() as (stop, received):  # Outside a stage there is nothing to save.
            done = run_stage(self.model, stage, self.folder, self.checkpointing, stop)
        if not done or any(hosts.exchange(stop.is_set())):
            say(f"Stopped in {name.upper()}, and saved. Run the same command to resume.")
            raise KeyboardInterrupt if signal.SIGINT in received else Interrupted(0)
        if stage.steps:
            say(f"{name.upper()} finished in {(time.monotonic() - started) / 60:.1f} minutes.")
