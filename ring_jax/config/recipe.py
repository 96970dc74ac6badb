"""Chooses between the addressed recipe and the paper's, and fills in the settings that follow from that choice."""

import dataclasses
import math
import re

from ring_jax.config.settings import Settings, Teacher
from ring_jax.console import warn
from ring_jax.errors import require
from ring_jax.model import costs
from ring_jax.model.config import SINGLE_PASS_LAYER_SHARE, Architecture, Experts
from ring_jax.run.manifest import Manifest, changes
from ring_jax.search import by_opening, find
from ring_jax.training.settings import CPT

_ALONE = {"layer_share": 1 / 8, "epochs": 6}
_WITH_SINGLE_PASS = {"layer_share": SINGLE_PASS_LAYER_SHARE, "epochs": 12}
_OF_DCA = ("trains", "views", "every_view", "by_length", "sealed", "documents")
_READ_ANYWAY = re.compile("^Search|rewards|warmup|max_gradient_norm")
_FEWEST_TOKENS_AN_EXPERT = 2**15


def bound_for_the_paper(settings: Settings) -> list[str]:
    """The bindings that would have no effect without the paper's stages. Whoever sets one is asking for those."""
    given, plain = settings.to_dict(), Settings().to_dict()
    names = [f"CPT.{name}" for name in _OF_DCA if given["cpt"][name] != plain["cpt"][name]]
    for stage in ("sft", "rl"):
        names += [f"{stage.upper()}.{name}" for name, _, _ in changes(plain[stage], given[stage]) if name != "steps"]
    return (
        names
        + ["Experts.routed"] * (not settings.experts.routed)
        + ["Search.single_pass"] * settings.search.single_pass
    )


def _rules_out_addresses(settings: Settings) -> bool:
    """An addressed memory is written behind the base model's gate, and must not change after CPT."""
    later = {*settings.sft.trains, *settings.rl.trains}
    return not settings.experts.routed or "search_gate" in settings.cpt.trains or not later.isdisjoint(CPT.trains)


def resolved(settings: Settings) -> Settings:
    """Resolving twice changes nothing."""
    addressing, paper = settings.addressing, bool(bound_for_the_paper(settings))
    enabled = addressing.enabled
    if enabled is None:
        enabled = (
            not paper
            if addressing.single_pass is None
            else not (addressing.single_pass and _rules_out_addresses(settings))
        )
    single_pass = addressing.single_pass
    if single_pass is None:
        single_pass = paper or not enabled
    usual = _WITH_SINGLE_PASS if single_pass else _ALONE
    filled = {
        "addressing": {"enabled": enabled, "single_pass": single_pass},
        "experts": {"layer_share": settings.experts.layer_share or usual["layer_share"]},
        "cpt": {"epochs": usual["epochs"] if settings.cpt.epochs is None else settings.cpt.epochs},
        "search": {"width": settings.search.width or (find if enabled else by_opening).WIDTH},
    }
    return settings.updated(filled)


def as_asked(manifest: Manifest) -> Settings:
    """A run's settings for training more, with its recipe fixed.

    Its hardware is left out. So are its endpoints: a run from elsewhere must not choose where a key or a corpus goes.
    """
    asked = Settings.from_stored(manifest.asked | {"hardware": {}, "judge": None})
    asked = dataclasses.replace(asked, teacher=Teacher()) if asked.teacher.endpoint else asked
    return asked.updated({"addressing": vars(resolved(asked).addressing)})


def kept(settings: Settings, manifest: Manifest) -> Settings:
    """These settings, in the recipe of a run that they are to train further."""
    own, given = as_asked(manifest).addressing, settings.addressing
    if given.enabled not in (None, own.enabled):
        warn(f"Addressing.enabled is fixed by the run, and stays {own.enabled}.")
    addressing = dataclasses.replace(given, enabled=own.enabled, single_pass=own.single_pass)
    if "by_structure" not in manifest.asked["data"]:  # Its units are to be cut as they were.
        settings = settings.updated({"data": {"by_structure": False}})
    return dataclasses.replace(settings, addressing=addressing if own.enabled else own)


def check(asked: Settings) -> None:
    settings = resolved(asked)
    require(
        not (settings.addressing.enabled and _rules_out_addresses(settings)),
        "An addressed memory is written behind the base model's gate and must not change after CPT. Leave "
        "Experts.routed and each stage's `trains` alone, or set Addressing.enabled = False.",
    )
    bound = bound_for_the_paper(asked)
    if settings.addressing.alone and (idle := [name for name in bound if not _READ_ANYWAY.search(name)]):
        warn(
            f"This run teaches no single pass, so these settings have no effect on its training: {', '.join(idle)}. "
            "They are for runs that start with --gin_file runs/single_pass.gin."
        )
    for reason, names in _without_effect(asked, settings).items():
        if names:
            warn(f"These settings have no effect, since {reason}: {', '.join(names)}.")


def _without_effect(asked: Settings, settings: Settings) -> dict[str, list[str]]:
    def bound(section: str, name: str) -> list[str]:
        return [f"{name}.{key}" for key, _, _ in changes(Settings().to_dict()[section], asked.to_dict()[section])]

    stages = {"CPT": asked.cpt, "SFT": asked.sft, "RL": asked.rl}
    unrouted = [
        name for name, one in stages.items() if one.router_learning_rate is not None and "router" not in one.trains
    ]
    of_addresses = [name for name in bound("addressing", "Addressing") if not name.endswith(("enabled", "single_pass"))]
    return {
        "their stages train no router": [f"{name}.router_learning_rate" for name in unrouted],
        "a run with a single pass has no answer adapter": bound("reading", "Reading") * (not settings.addressing.alone),
        "the run has no addresses": of_addresses * (not settings.addressing.enabled),
    }


def experts_for(settings: Settings, arch: Architecture, tokens: int) -> Experts:
    """As many as the corpus needs. A single pass must choose among experts token by token, so it gets no more."""
    experts, each = settings.experts, settings.addressing.parameters_per_token
    if not (settings.addressing.alone and each):
        return experts
    capacity = costs.expert_parameters(arch, dataclasses.replace(experts, count=1), CPT.trains) / each
    return dataclasses.replace(
        experts, count=max(experts.count, math.ceil(tokens / max(capacity, _FEWEST_TOKENS_AN_EXPERT)))
    )
