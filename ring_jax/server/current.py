"""The run that a server answers from, which follows its folder through updates."""

import time

from ring_jax import loading
from ring_jax.answering.description import Overview, overview
from ring_jax.console import say, warn
from ring_jax.errors import RingError
from ring_jax.files.storage import is_remote
from ring_jax.ring import Ring
from ring_jax.run.manifest import Manifest

_SECONDS_BETWEEN_REMOTE_LOOKS, _SECONDS_BEFORE_TRYING_AGAIN = 2.0, 5.0


class Current:
    def __init__(self, ring: Ring, stage: str | None = None, warm: bool = True) -> None:
        """`warm` compiles all that a request can need, before the first comes."""
        self.ring, self.search, self._stage = ring, ring.searching({}), stage and stage.lower()
        self.fault: str | None = None
        """Why the run cannot be read just now."""
        self.is_outdated = False
        """It is known to have changed. What it has forgotten since must not be served."""
        self.reloads, self._next_look = 0, 0.0
        self._overview: Overview | None = None
        self._warms = warm
        self._ready(ring)

    def _ready(self, ring: Ring) -> Ring:
        if self._warms:
            ring.recipe.warm(ring.library, self.search)
        return ring

    def overview(self) -> Overview:
        if self._overview is None:
            self._overview = overview(self.ring.library, lambda asked: self.ring.ask_all(asked, decline=True))
        return self._overview

    def refresh(self) -> None:
        """It comes before each search, so no request that arrives after a change is answered from before it."""
        if time.monotonic() < self._next_look:
            return
        ring = self.ring
        try:
            try:
                self.is_outdated = _contents(ring.folder.manifest) != _contents(ring.manifest)
            except RingError:  # It is gone, which is how a run's only corpus is forgotten.
                self.is_outdated = True
                raise
            if self.is_outdated:
                changed = self._ready(loading.reloaded(ring, self._stage))
                self.ring, self.reloads, self.is_outdated, self._overview = changed, self.reloads + 1, False, None
                say(f"The run has changed. It now has {changed.library.shape.units:,} units.")
            self.fault, pause = None, _SECONDS_BETWEEN_REMOTE_LOOKS if is_remote(ring.folder.root) else 0
        except Exception as error:  # A bucket's library has errors of its own.
            if self.fault != str(error):
                meanwhile = "Refusing requests" if self.is_outdated else "Answering as before"
                warn(f"{meanwhile}, until the run can be read. {error}")
            self.fault, pause = str(error), _SECONDS_BEFORE_TRYING_AGAIN if self.is_outdated else 0
        self._next_look = time.monotonic() + pause


def _contents(manifest: Manifest) -> tuple[object, ...]:
    return manifest.corpora, manifest.checkpoints
