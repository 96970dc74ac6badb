"""What people see of a stage: TensorBoard, a progress bar, and a line now and then where there is no terminal."""

import contextlib
import textwrap
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from etils import epath
from tensorboard.compat.proto import summary_pb2
from tensorboard.plugins.text.summary_v2 import text_pb

from ring_jax.console import clock, doing, progress_bar, say, shown
from ring_jax.parallel import hosts
from ring_jax.training.events import EventWriter

_SECONDS_BETWEEN_LINES = 7


class Monitor(contextlib.ExitStack):
    """Only the primary host writes anything."""

    def __init__(self, folder: epath.Path, name: str, step: int, steps: int, layers: range) -> None:
        super().__init__()
        self._name, self._steps, self._layers = name.upper(), steps, layers
        self._last_step = self._last_line = time.monotonic()
        self._seconds: list[float] = []
        self._reward: float | None = None
        self._writer = None
        self._work = self.enter_context(doing(f"starting {self._name}, which compiles its step"))
        if hosts.is_primary():
            self._writer = EventWriter(folder / name)
            self.callback(self._writer.flush)
            self._bar = self.enter_context(progress_bar())
            self._task = self._bar.add_task(self._name, total=steps, completed=step)

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        """A value is a number, a number for each layer with experts, or text."""
        if self._writer is None or not values:
            return
        self._reward = values.get("reward/total", self._reward)
        summary = summary_pb2.Summary()
        for tag, value in values.items():
            if isinstance(value, str):  # Indented, so that TensorBoard shows it as it is and not as Markdown.
                summary.value.extend(text_pb(tag, textwrap.indent(value, "    ")).value)
            elif np.ndim(value):
                for layer, entry in zip(self._layers, value, strict=True):
                    summary.value.add(tag=f"{tag}/layer_{layer:02d}", simple_value=float(entry))
            else:
                summary.value.add(tag=tag, simple_value=float(value))
        self._writer.add(step, summary)

    def step_done(self, step: int, metrics: Mapping[str, Any]) -> None:
        if self._writer is None:
            return
        now = time.monotonic()
        self._seconds = [*self._seconds[-20:], now - self._last_step]
        self._last_step = now
        later = self._seconds[1:]  # The first step compiles, and says nothing of the others.
        left = f", {clock(float(np.mean(later)) * (self._steps - step))} left" if later else ""
        self._work.label = f"in {self._name}, after step {step:,} of {self._steps:,}{left}"
        self.log(step, {**metrics, "tokens_per_second": metrics["tokens"] / max(self._seconds[-1], 1e-6)})
        # Advantages sum to zero, and so does GSPO's loss, nearly. Where there is a reward, it says more.
        figure = f"loss {metrics['loss']:.3f}" if self._reward is None else f"reward {self._reward:.2f}"
        self._bar.update(self._task, completed=step, description=f"{self._name} {figure}")
        if not self._bar.disable:
            shown()
        if step == self._steps or (self._bar.disable and now - self._last_line > _SECONDS_BETWEEN_LINES):
            say(f"{self._name} step {step}/{self._steps}: {figure}{left}")
            self._last_line = now
