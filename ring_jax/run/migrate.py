"""Converts a run of an earlier format as it is opened. Its files stay as they are."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from ring_jax.corpus.store.catalog import Catalog
from ring_jax.corpus.store.catalogs import MAIN
from ring_jax.data.directory import Directory
from ring_jax.data.word_table import Postings
from ring_jax.model.address_table import AddressTable
from ring_jax.model.decoder import Decoder
from ring_jax.parallel.hosts import to_numpy
from ring_jax.run.updates import Update, gathered, in_use, opened
from ring_jax.settings import Settings, merged
from ring_jax.settings.ownership import foreign

RETIRED_FIELDS = ("update", "unswept", "residue")
"""What a corpus's entry says of a store that format 3 revised. It goes when the store is next written."""
_BEFORE_FORMAT_3 = {
    "addressing": {"enabled": False},
    "sft": {"basic_questions": False, "router_margin": 0.0, "decision_margin": 0.0},
    "rl": {"hold_route": False},
    "search": {"hold_route": False, "copy_bonus": 0.0},
}
"""A run that is older than a setting goes on as it did without it."""
_GONE = {
    "search": ("decline", "opening_bonus", "respell", "coverage", "whole_words"),
    "addressing": (
        "enabled",
        "single_pass",
        "temperature",
        "repair_rate",
        "probes_per_unit",
        "questions",
        "finder_rate",
    ),
    "reading": ("cloze", "weight_decay", "steps", "cases", "learning_rate", "rl_rate"),
}
"""These no longer exist, or were for the span head and the word sketch."""
_OLD_DEFAULTS: dict[str, dict[str, float]] = {
    "search": {"threshold": 0.3, "max_answer_tokens": 48},
    "reading": {"passages": 250, "questions": 512},
    "addressing": {},
}
"""A setting that was left at its earlier default takes today's."""
_LEAST_MATCH = 0.45
"""A row of the sketch gives its own words 0.5 or more, and any other word noise with a spread of about 0.1."""


def upgrade(fields: dict[str, Any]) -> None:
    """A manifest's, in place. `format_version` stays as it was until the run is next written to."""
    version = fields["format_version"]
    if version >= 4:
        return
    for corpus in fields["corpora"].values():
        if version < 2:
            corpus |= {"experts": MAIN, "catalog": MAIN, "added": None}
        corpus["read_in_format"] = version
        # A revision left the old rows in the checkpoints, to be skipped at load, and put new ones in a file.
        if corpus.get("withheld") or corpus.get("update"):
            corpus["unswept"] = True
    # Its weights were trained on prompts that were tokenised another way.
    fields["base"].setdefault("unmended", "traits" not in fields["base"])
    if "sandwich_norms" in (config := fields["base"].get("traits", {}).get("config", {})):
        config["post_norms"] = config.pop("sandwich_norms")
    # A run with both addresses and a single pass keeps the single pass, and so its routers.
    addressing = merged(_BEFORE_FORMAT_3, fields["settings"])["addressing"]
    recipe = "default" if addressing["enabled"] and not addressing["single_pass"] else "paper"
    for name in ("asked", "settings"):
        fields[name] = _settings(fields[name], recipe, is_filled=name == "settings")


def _settings(stored: Mapping[str, Any], recipe: str, *, is_filled: bool) -> dict[str, Any]:
    own = merged(_BEFORE_FORMAT_3, stored) | {"recipe": recipe, "data": data_settings(stored["data"])}
    for section, gone in _GONE.items():
        usual = _OLD_DEFAULTS[section] if recipe == "default" else {}
        values = own.get(section, {}).items()
        own[section] = {name: x for name, x in values if name not in gone and (name not in usual or x != usual[name])}
    own["experts"] = own["experts"] | {"gated": recipe == "paper" or not is_filled}
    for section, name in foreign(Settings.from_dict(own)):
        if not (is_filled and section in ("cpt", "sft", "rl")):
            own[section] = {key: x for key, x in own[section].items() if key != name}
    return own


def data_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in stored.items() if name != "by_structure"}


def optimizer_leaves(stored: Sequence[jax.Array], like: Sequence[jax.ShapeDtypeStruct], step: int) -> list[jax.Array]:
    """CPT's optimiser in format 3 had the same moments, and other counters of the step."""
    moments = iter(x for x in stored if x.ndim)
    return [jax.device_put(next(moments) if x.ndim else jnp.full((), step, x.dtype), x.sharding) for x in like]


def is_retired(held: Sequence[str] | None) -> bool:
    """Whether an unfinished SFT or RL was training what nothing uses now, and so must start again."""
    return "finder" in (held or ()) or "reader" in (held or ())


def load_update(path: epath.Path) -> Update:
    directory, (_, addresses) = Directory.load_with(path, "finder", "addresses")
    return Update(dataclasses.replace(directory, in_expert=np.zeros(len(directory.lengths), bool)), addresses)


def in_use_alone(
    model: Decoder, trained: Directory, table: AddressTable, update: Update | None, catalogs: Sequence[Catalog]
) -> tuple[Directory, AddressTable]:
    """Of the units that the catalogs name. A store that format 3 revised has others, or an `update`."""
    whole = trained.joined(update.directory) if update else trained
    kept = np.flatnonzero(in_use(whole.fingerprints, catalogs))
    directory = opened(whole.keeping(kept), catalogs)
    if update is None and len(kept) == len(trained.lengths):
        return directory, table
    return directory, gathered(model, directory, whole, table, update, kept)


@dataclasses.dataclass(frozen=True, eq=False)
class Sketch:
    """Format 3's `Words`. A word has a random code, and a unit's row gives each of its words' codes a weight."""

    rows: np.ndarray

    @classmethod
    def of(cls, finder: jax.Array, trained: Directory, update: epath.Path | None, current: Directory) -> Self:
        rows, marks = to_numpy(finder)[: len(trained.lengths)], trained.fingerprints
        if update:
            later, (more, _) = Directory.load_with(update, "finder", "addresses")
            rows, marks = np.vstack([rows, more]), np.concatenate([marks, later.fingerprints])
        return cls(rows[np.isin(marks, current.fingerprints)])

    def __len__(self) -> int:
        return len(self.rows)

    def postings(self, term: str) -> Postings:
        width = self.rows.shape[1]
        bits = np.unpackbits(np.frombuffer(hashlib.shake_128(term.encode()).digest(width // 8), np.uint8))
        match = self.rows @ (2 * bits.astype(np.float32) - 1) / width**0.5
        return np.flatnonzero(match > _LEAST_MATCH), match[match > _LEAST_MATCH]
