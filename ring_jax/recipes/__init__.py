"""The two recipes. Each is one file that says which stages it trains, how large they are, and how it answers."""

import dataclasses
from typing import Any

from ring_jax.errors import require
from ring_jax.recipes import default, paper
from ring_jax.recipes.protocol import Recipe
from ring_jax.run.manifest import Manifest
from ring_jax.settings import Settings
from ring_jax.settings.data import Teacher
from ring_jax.settings.ownership import require_own

_BY_NAME: dict[str, Any] = {"default": default, "paper": paper}


def recipe_of(settings: Settings) -> Recipe:
    return _BY_NAME[settings.recipe]


def resolved(settings: Settings) -> Settings:
    """With what follows from the recipe alone filled in. Resolving twice changes nothing."""
    return recipe_of(settings).resolved(settings)


def check(asked: Settings) -> None:
    require_own(asked)
    for name, stage in (("CPT", asked.cpt), ("SFT", asked.sft), ("RL", asked.rl)):
        require(
            stage.router_learning_rate is None or "router" in stage.trains,
            f"{name}.router_learning_rate has no effect, since {name}.trains names no router. Leave it out.",
        )


def as_asked(manifest: Manifest) -> Settings:
    """A run's settings for training more.

    Its hardware is left out. So are its endpoints: a run from elsewhere must not choose where a key or a corpus goes.
    """
    asked = Settings.from_dict(manifest.asked | {"hardware": {}, "judge": None})
    return dataclasses.replace(asked, teacher=Teacher()) if asked.teacher.endpoint else asked


def kept(settings: Settings, manifest: Manifest) -> Settings:
    """These settings, if they are fit to train this run further."""
    own = manifest.asked["recipe"]
    require(settings.recipe == own, f"The run has the {own} recipe, which cannot change. Train a new run.")
    require_own(settings)
    return settings
