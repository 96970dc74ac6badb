"""Nested dictionaries as dataclasses, so that a wrong type fails now and not an hour into training."""

import dataclasses
from typing import Any, TypeVar

import cattrs

from ring_jax.errors import RingError

T = TypeVar("T")


def _as_it_is(value: Any, kind: type) -> Any:
    """cattrs would make 1 of True, and 6.0 of 6, which a stored digest would tell apart."""
    if type(value) is not kind and (kind, type(value)) != (float, int):
        raise TypeError
    return value


_converter = cattrs.Converter(forbid_extra_keys=True)
for _kind in (bool, int, float, str):
    _converter.register_structure_hook(_kind, _as_it_is)


def structured(kind: type[T], values: Any) -> T:
    try:
        return _converter.structure(_converter.unstructure(values), kind)
    except cattrs.ClassValidationError as error:
        raise _explained(error, values) from None


def _explained(error: cattrs.ClassValidationError, values: Any) -> RingError:
    """The first fault, in the words of a binding."""
    name, (noted, others) = error.cl.__name__, error.group_exceptions()
    for other in others:
        if isinstance(other, cattrs.ForbiddenExtraKeysError):
            fields = ", ".join(field.name for field in dataclasses.fields(error.cl))
            return RingError(f"{name} has no setting {min(other.extra_fields)!r}. It has: {fields}.")
    if not noted:  # The class has refused its own values.
        return RingError(str(others[0]))
    cause, note = noted[0]
    if note.name not in values:
        return RingError(f"{name}.{note.name} must be set too.")
    if isinstance(cause, cattrs.ClassValidationError) and isinstance(values[note.name], dict):
        return _explained(cause, values[note.name])
    expected = note.type.__name__ if isinstance(note.type, type) else str(note.type).replace("typing.", "")
    return RingError(f"{name}.{note.name} must be of type {expected}, not {values[note.name]!r}.")
