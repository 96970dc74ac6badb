"""Brings the manifest of an earlier format up to today's, as it is read."""

from typing import Any

from ring_jax.corpus.store.catalogs import MAIN


def upgrade(fields: dict[str, Any]) -> None:
    """In place. `format_version` stays as it was until the run is next written to."""
    version = fields["format_version"]
    if version < 2:
        for corpus in fields["corpora"].values():
            corpus |= {"experts": MAIN, "catalog": MAIN, "added": None}
    if version < 4:
        for corpus in fields["corpora"].values():
            # A revision left the old rows in the checkpoints, to be skipped at load, and put new ones in a file.
            if corpus.get("withheld") or corpus.get("update"):
                corpus["unswept"] = True
        for settings in (fields["asked"], fields["settings"]):
            # False was the default, and tells nothing of what the user wanted.
            settings.get("search", {}).pop("decline", None)
