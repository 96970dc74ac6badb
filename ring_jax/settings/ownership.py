"""Which settings belong to which recipe."""

import dataclasses
from collections.abc import Collection

from ring_jax.errors import require
from ring_jax.settings import Settings
from ring_jax.settings.default_recipe import Addressing, Reading
from ring_jax.settings.training import RL, SFT

_OF_ANY_STAGE = ("steps", "warmup", "max_gradient_norm")
_NAMES = {"cpt": "CPT", "sft": "SFT", "rl": "RL"}


def _all(section: type, but: Collection[str] = ()) -> list[str]:
    return [field.name for field in dataclasses.fields(section) if field.name not in but]


OWN = {
    "default": {
        "addressing": _all(Addressing),
        "reading": _all(Reading),
        "search": ["hops", "margin", "quote", "coverage"],
    },
    "paper": {
        "experts": ["routed"],
        "cpt": ["trains", "router_learning_rate", "views", "every_view", "by_length", "sealed", "documents"],
        "sft": _all(SFT, _OF_ANY_STAGE),
        "rl": _all(RL, (*_OF_ANY_STAGE, "temperature", "clip_low", "clip_high", "rewards")),
        "search": ["single_pass", "hold_route", "min_relevance"],
    },
}


def foreign(settings: Settings, sections: Collection[str] | None = None) -> list[tuple[str, str]]:
    """The settings that have been changed, though they belong to the other recipe."""
    plain, [theirs] = Settings(), (own for name, own in OWN.items() if name != settings.recipe)
    return [
        (section, name)
        for section, names in theirs.items()
        for name in names
        if (sections is None or section in sections)
        and getattr(getattr(settings, section), name) != getattr(getattr(plain, section), name)
    ]


def require_own(settings: Settings, sections: Collection[str] | None = None) -> None:
    names = [f"{_NAMES.get(section, section.capitalize())}.{name}" for section, name in foreign(settings, sections)]
    [other] = (name for name in OWN if name != settings.recipe)
    require(
        not names,
        f"{', '.join(names)} {'belongs' if len(names) == 1 else 'belong'} to the {other} recipe, and this run has the "
        f"{settings.recipe} one. Leave that out, or train a run with --gin.Settings.recipe={other}.",
    )
