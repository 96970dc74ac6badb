"""The one training loop: resume, update, validate, save."""

import contextlib
import dataclasses
import math
import threading
import time
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from ring_jax.console import say, warn
from ring_jax.errors import require
from ring_jax.model.decoder import Decoder
from ring_jax.parallel import hosts
from ring_jax.run import checkpoints, migrate
from ring_jax.run.folder import RunFolder
from ring_jax.settings.training import Checkpointing
from ring_jax.training.monitor import Monitor
from ring_jax.training.step import Stage, initial_optimizer, make_update, mean_loss, optimizer_shapes

_MOST_SKIPS_IN_A_ROW = 20


@dataclasses.dataclass
class Progress:
    """What a checkpoint records beside its arrays."""

    step: int = 0
    finished: bool = False
    batches: Any = None
    best_loss: float | None = None
    stale: int = 0
    """Validations since the best one."""
    skipped: int = 0
    skipped_in_a_row: int = 0
    report: dict[str, Any] | None = None
    """What the stage's check found."""


class _Trainer:
    """The state of a stage in training. It changes `model` in place."""

    def __init__(self, model: Decoder, stage: Stage, folder: RunFolder) -> None:
        self.model, self.stage = model, stage
        self.progress = Progress(**folder.progress(stage.name))
        self.best: nnx.State | None = None
        if latest := folder.latest(stage.name):
            say(f"Resuming {stage.name.upper()} from step {self.progress.step}.")
            checkpoints.restore_learned(latest, model, stage.stored)
            self.optimizer = _restore_leaves(latest, "optimizer", optimizer_shapes(model, stage.objective))
            if self.progress.best_loss is not None:
                self.best = _restore_leaves(latest, "best", self.params)
            stage.batches.set_state(self.progress.batches)
        else:
            self.optimizer = initial_optimizer(model, stage.objective)
        self._update = make_update(model, stage.objective)
        self._unread: tuple[int, Any] | None = None

    @property
    def params(self) -> nnx.State:
        return nnx.state(self.model, self.stage.objective.trainable)

    @property
    def done(self) -> bool:
        stopping = self.stage.early_stopping
        return self.progress.step >= self.stage.steps or (
            stopping is not None and self.progress.stale >= stopping.patience
        )

    def update(self, batch: Any, monitor: Monitor) -> None:
        self.model.backend.drop_decoding_copies()
        params, frozen = nnx.state(self.model, self.stage.objective.trainable, ...)
        params, self.optimizer, metrics = self._update(params, self.optimizer, frozen, batch)
        nnx.update(self.model, params)
        self.read_metrics(monitor)  # The last step's, so that the host prepares a batch while the devices work.
        self.progress.step += 1
        self._unread = self.progress.step, metrics
        stopping = self.stage.early_stopping
        if stopping and (self.progress.step % stopping.every == 0 or self.done):
            self.read_metrics(monitor)
            loss = mean_loss(self.model, stopping.batches, self.stage.objective.loss, self.stage.objective.routing)
            monitor.log(self.progress.step, {"validation_loss": loss})
            self.progress.stale += 1
            if loss < (math.inf if self.progress.best_loss is None else self.progress.best_loss):
                self.progress.best_loss, self.progress.stale, self.best = loss, 0, jax.tree.map(jnp.copy, params)

    def read_metrics(self, monitor: Monitor) -> None:
        if self._unread is None:
            return
        (step, metrics), self._unread = jax.device_get(self._unread), None
        monitor.step_done(step, metrics)
        self.progress.skipped += int(metrics["skipped"])
        self.progress.skipped_in_a_row = self.progress.skipped_in_a_row + 1 if metrics["skipped"] else 0
        require(
            self.progress.skipped_in_a_row < _MOST_SKIPS_IN_A_ROW,
            f"{self.stage.name.upper()} gave {_MOST_SKIPS_IN_A_ROW} updates in a row that were not finite. "
            f"Train a new run with a lower {self.stage.name.upper()}.learning_rate.",
        )

    def save(self, writer: checkpoints.CheckpointWriter) -> None:
        self.progress.batches = self.stage.batches.get_state()
        arrays = {"optimizer": self.optimizer} | ({} if self.best is None else {"best": self.best})
        leaves = {name: jax.tree.leaves(tree) for name, tree in arrays.items()}
        writer.save(self.model, dataclasses.asdict(self.progress), None, **leaves)

    def finish(self, writer: checkpoints.CheckpointWriter) -> None:
        if self.best is not None:
            nnx.update(self.model, self.best)
        if self.stage.early_stopping and self.progress.step < self.stage.steps:
            say(
                f"{self.stage.name.upper()} stopped early, at step {self.progress.step}, and keeps its best parameters."
            )
        if self.progress.skipped:
            warn(f"{self.progress.skipped} updates were not finite, and were skipped.")
        if self.stage.check:
            self.progress.report = self.stage.check(self.model)
        writer.save(self.model, dataclasses.asdict(dataclasses.replace(self.progress, finished=True, batches=None)))


def _restore_leaves(checkpoint: Any, item: str, like: Any) -> Any:
    leaves, structure = jax.tree.flatten(like)
    if len(stored := checkpoints.shapes(checkpoint, item, leaves[0].sharding)) == len(leaves):
        return jax.tree.unflatten(structure, checkpoints.restore(checkpoint, item, leaves))
    restored = checkpoints.restore(checkpoint, item, stored)
    return jax.tree.unflatten(structure, migrate.optimizer_leaves(restored, leaves, int(checkpoint.name)))


def run_stage(
    model: Decoder, stage: Stage, folder: RunFolder, checkpointing: Checkpointing, stop: threading.Event
) -> bool:
    """Trains `model` in place, from the stage's last checkpoint. Returns False, having saved, if `stop` was set."""
    trainer = _Trainer(model, stage, folder)
    progress = trainer.progress
    saved_step, saved_time = progress.step, time.monotonic()
    with (
        contextlib.closing(checkpoints.CheckpointWriter(folder.checkpoints(stage.name), stage.stored)) as writer,
        Monitor(folder.logs, stage.name, progress.step, stage.steps, model.experts.layers(model.arch)) as monitor,
    ):
        while not trainer.done:
            if change := stage.before_step.get(progress.step):
                change(model)
            batches, logs = stage.batches.draw(model)
            monitor.log(progress.step, logs)
            if not batches:
                progress.step += 1  # The last checkpoint needs a number that no earlier one has.
                break
            overdue = time.monotonic() - saved_time > 60 * checkpointing.minutes
            stopping, overdue = map(any, zip(*hosts.exchange([stop.is_set(), overdue]), strict=True))
            for batch in batches:
                if not trainer.done:
                    trainer.update(batch, monitor)
            overdue |= progress.step - saved_step >= (checkpointing.steps or math.inf)
            if (stopping or overdue) and not trainer.done:
                trainer.read_metrics(monitor)
                trainer.save(writer)
                saved_step, saved_time = progress.step, time.monotonic()
                if stopping:
                    return False
        trainer.read_metrics(monitor)
        trainer.finish(writer)
    return True
