"""The YAML or TOML that opens a Markdown file."""

import contextlib
import re
import tomllib
from typing import Any

import yaml

# A rule can open a file too, so every line of front matter must look like YAML or TOML.
_KEY, _MORE = r"""["']?[\w.-]+(?: [\w.-]+){0,2}["']? *[:=].*\n""", r"(?:[ \t#\[\]].*|- .*)?\n"
FRONT_MATTER = re.compile(rf"\s*(?:---|\+\+\+) *\n((?:\n|#.*\n)*+{_KEY}(?>{_KEY}|{_MORE})*+)(?:---|\.\.\.|\+\+\+) *\n")
FRONT_TITLE = re.compile(r"""^title *[:=] *(["']?)(\S.*?)\1 *$""", re.M | re.I)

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
