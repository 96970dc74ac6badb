"""The YAML or TOML that opens a Markdown file."""

import contextlib
import re
import tomllib
from typing import Any

import yaml

from ring_jax.corpus.readers.unstructured import FRONT_MATTER, FRONT_TITLE

_FENCED = re.compile(r"\s*(---|\+\+\+)[ \t]*\n((?:.*\n){0,1000}?)(?:\1|\.\.\.)[ \t]*\n")


def front_matter(text: str) -> tuple[dict[str, Any], int]:
    """Its fields, by their names in lower case, and where it ends."""
    if fenced := _FENCED.match(text):
        with contextlib.suppress(yaml.YAMLError, ValueError, RecursionError):
            # The base loader leaves `1.10` and `No` as they were typed.
            values = tomllib.loads(fenced[2]) if fenced[1] == "+++" else yaml.load(fenced[2], yaml.BaseLoader)
            if isinstance(values, dict) and any(len(str(name).split()) <= 3 for name in values):
                return {str(name).lower(): value for name, value in values.items()}, fenced.end()
    if loose := FRONT_MATTER.match(text):  # People write `title: Ferry: a guide`, which YAML forbids.
        named = FRONT_TITLE.search(loose[1])
        return {"title": named[2]} if named and named[2][0] not in "|>" else {}, loose.end()
    return {}, 0
