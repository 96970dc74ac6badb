"""Nested dictionaries as dataclasses, so that a wrong type fails now and not an hour into training."""

import dataclasses
import difflib
from collections.abc import Mapping
from typing import Any, TypeVar

import cattrs

from ring_jax.errors import RingError, require

T = TypeVar("T")
_GONE = dict.fromkeys(
    ("Addressing.enabled", "Addressing.single_pass"), "Choose a recipe, with Settings.recipe = 'default' or 'paper'."
)


def _as_it_is(value: Any, kind: type) -> Any:
    """cattrs would make 1 of True, and 6.0 of 6, which a stored digest would tell apart."""
    if type(value) is not kind and (kind, type(value)) != (float, int):
        raise TypeError
    return value


_converter = cattrs.Converter(forbid_extra_keys=True)
for _kind in (bool, int, float, str):
    _converter.register_structure_hook(_kind, _as_it_is)


def structured(kind: type[T], values: Any) -> T:
    require(isinstance(values, (Mapping, kind)), f"{kind.__name__} takes a dictionary, not {values!r}.")
    try:
        return _converter.structure(_converter.unstructure(values), kind)
    except cattrs.ClassValidationError as error:
        raise _explained(error, values) from None


def _explained(error: cattrs.ClassValidationError, values: Any) -> RingError:
    """The first fault, in the words of a binding."""
    name, (noted, others) = error.cl.__name__, error.group_exceptions()
    for other in others:
        if isinstance(other, cattrs.ForbiddenExtraKeysError):
            typed, fields = min(other.extra_fields), [field.name for field in dataclasses.fields(error.cl)]
            if instead := _GONE.get(f"{name}.{typed}"):
                return RingError(f"{name}.{typed} is no longer a setting. {instead}")
            hint = "".join(f"Did you mean {one}? " for one in difflib.get_close_matches(typed, fields, 1))
            return RingError(f"{name} has no setting {typed!r}. {hint}It has: {', '.join(fields)}.")
    if not noted:  # The class has refused its own values.
        return RingError(str(others[0]))
    cause, note = noted[0]
    if note.name not in values:
        return RingError(f"{name}.{note.name} must be set too.")
    if isinstance(cause, cattrs.ClassValidationError) and isinstance(values[note.name], dict):
        return _explained(cause, values[note.name])
    expected = note.type.__name__ if isinstance(note.type, type) else str(note.type).replace("typing.", "")
    hint = " Write True or False." if expected.startswith("bool") else ""
    return RingError(f"{name}.{note.name} must be of type {expected}, not {values[note.name]!r}.{hint}")
