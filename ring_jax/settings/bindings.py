"""Reads gin files and bindings into `Settings`.

It uses gin's parser and not its global registry, so a notebook cell can run twice, and a user's own gin
configuration is left alone.
"""

import dataclasses
import pathlib
import tokenize
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import gin.config_parser as config_parser
from etils import epath

from ring_jax.errors import RingError, require
from ring_jax.files.storage import is_remote
from ring_jax.settings import Settings

# Each name that a binding can have, with its place in `Settings`.
SECTIONS: dict[str, tuple[str, ...]] = {
    "Settings": (),
    "DataSettings": ("data",),
    "Teacher": ("teacher",),
    "teacher/Endpoint": ("teacher", "endpoint"),
    "judge/Endpoint": ("judge",),
    "Experts": ("experts",),
    "Addressing": ("addressing",),
    "Reading": ("reading",),
    "Priming": ("priming",),
    "CPT": ("cpt",),
    "SFT": ("sft",),
    "RL": ("rl",),
    "RewardWeights": ("rl", "rewards"),
    "Hardware": ("hardware",),
    "Checkpointing": ("checkpointing",),
    "Search": ("search",),
}
# Macros that stand for bindings.
MACROS = {
    "STEPS": ("CPT.steps", "SFT.steps", "RL.steps", "Priming.steps", "Priming.search_steps"),
    "MESH": ("Hardware.mesh",),
}

_PACKAGE = pathlib.Path(__file__).parents[1]
_SHIPPED = _PACKAGE / "gin" if (_PACKAGE / "gin").is_dir() else _PACKAGE.parent / "gin"


@dataclasses.dataclass(frozen=True)
class _Macro:
    name: str


class _Values(config_parser.ParserDelegate):
    def macro(self, macro_name: str) -> _Macro:
        return _Macro(macro_name)

    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> None:
        raise RingError(f"@{scoped_configurable_name} cannot be a setting: settings are plain values.")


@dataclasses.dataclass(frozen=True)
class Bindings:
    changes: dict[str, Any]
    """What was bound, nested as `Settings.from_dict` takes it."""
    text: str
    """The same as gin text, for the record."""


def read_bindings(
    files: Sequence[epath.PathLike] = (), params: Sequence[str] = (), sections: Mapping[str, tuple[str, ...]] = SECTIONS
) -> Bindings:
    """Later bindings win, and `params` come after `files`."""
    statements = [statement for file in files for statement in _file_statements(file, (epath.Path("."),))]
    statements += [statement for param in params for statement in _statements(param, repr(param), (epath.Path("."),))]
    macros = {name: value for name, value in statements if "." not in name}
    used = set(MACROS)

    def evaluated(value: Any, within: tuple[str, ...] = ()) -> Any:
        if isinstance(value, _Macro):
            require(value.name in macros and value.name not in within, f"The macro %{value.name} has no value. Set it.")
            used.add(value.name)
            return evaluated(macros[value.name], (*within, value.name))
        if isinstance(value, dict):
            return {key: evaluated(item, within) for key, item in value.items()}
        return [evaluated(item, within) for item in value] if isinstance(value, list | tuple) else value

    bound = {
        name: evaluated(value)
        for written, value in statements
        for name in MACROS.get(written, (written,))
        if "." in name
    }
    for name in macros:
        require(name in used, f"Nothing uses the macro {name}. The built-in ones are {' and '.join(MACROS)}.")
    changes: dict[str, Any] = {}
    for name, value in bound.items():
        section, _, field = name.rpartition(".")
        require(section in sections, f"Cannot bind {name}: there is no {section}. There are: {', '.join(sections)}.")
        target = changes
        for key in sections[section]:
            target = target.setdefault(key, {})
        target[field] = value
    return Bindings(changes, "".join(f"{name} = {value!r}\n" for name, value in sorted(bound.items())))


def _file_statements(name: epath.PathLike, folders: tuple[epath.Path, ...]) -> Iterator[tuple[str, Any]]:
    places = (
        [epath.Path(name)] if is_remote(name) else [folder / name for folder in (*folders, _SHIPPED, _SHIPPED.parent)]
    )
    path = next((epath.Path(place) for place in places if place.exists() and not place.is_dir()), None)
    if path is None:
        shipped = ", ".join(sorted(str(file.relative_to(_SHIPPED)) for file in _SHIPPED.glob("*/*.gin")))
        raise RingError(f"There is no gin file {name}. These are shipped: {shipped}.")
    require(len(folders) < 32, f"The gin file {name} includes itself.")
    return _statements(path.read_bytes().decode("utf-8-sig", "replace"), str(path), (path.parent, *folders))


def _statements(text: str, origin: str, folders: tuple[epath.Path, ...]) -> Iterator[tuple[str, Any]]:
    try:
        parsed = list(config_parser.ConfigParser(text, _Values()))
    except (SyntaxError, ValueError, tokenize.TokenError) as error:
        line = f", line {error.lineno}" if isinstance(error, SyntaxError) and "\n" in text else ""
        raise RingError(
            f"{origin}{line} is not valid gin. Write `Name.setting = value`, with text in quotes."
        ) from None
    for statement in parsed:
        if isinstance(statement, config_parser.IncludeStatement):
            yield from _file_statements(statement.filename, folders)
        elif isinstance(statement, config_parser.BindingStatement):
            section = "/".join(filter(None, (statement.scope, statement.selector)))
            yield ".".join(filter(None, (section, statement.arg_name))), statement.value
        elif isinstance(statement, config_parser.ImportStatement):
            raise RingError(f"{origin} imports {statement.module}. Settings need no imports: remove the line.")


def configure(gin_files: Sequence[epath.PathLike] = (), gin_params: Sequence[str] = ()) -> Settings:
    """Settings from gin files, such as `runs/paper.gin`, and from bindings, such as `CPT.epochs = 8`."""
    return Settings.from_dict(read_bindings(gin_files, gin_params).changes)
