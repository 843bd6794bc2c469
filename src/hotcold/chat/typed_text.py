"""The types of arguments in the notations that write the number 1 and the string "1" alike."""

from collections.abc import Collection, Sequence
from typing import Any

from hotcold.chat.patterns import holds
from hotcold.chat.readers import JSON, check_sendable
from hotcold.chat.schemas import STRING_FORMATS, TYPES, Scalar, Shape, type_of
from hotcold.chat.values import Json, to_json

_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
_FIRST_CHARACTERS = frozenset("-0123456789[{")  # of any other JSON but a string
_NEVER_A_SCALAR = [name for name in STRING_FORMATS if name != "hostname"]


def is_free_text(shapes: Sequence[Shape]) -> bool:
    """Whether it allows strings that it does not list."""
    return any(string.literals is None for string in _strings(shapes))


def typed(text: str, shapes: Sequence[Shape], python_spelling: bool = True) -> Any:
    """The value that `text` stands for. One that fits no other type stays text.

    `python_spelling` says that the template may print None, True and False.
    """
    types = {shape.type for shape in shapes} or set(TYPES)
    if types == {"string"}:
        return text
    try:
        value = _value_in(text)
    except (ValueError, RecursionError):
        return text
    if not _fits(value, types):
        return text
    strings = _strings(shapes) if shapes else [Scalar("string")]
    if any(text in (string.literals or ()) for string in strings):
        return text
    if not any(s.literals is None and _within(text, s.limits) for s in strings):
        return value
    # Both readings fit the schema. The value could be written in no other way, and its text is
    # seldom meant as a string, unless a template would print it otherwise, as for "1.50".
    if isinstance(value, list | dict):
        return value
    is_as_printed = text == to_json(value) or (python_spelling and text == str(value))
    return value if is_as_printed else text


def _value_in(text: str) -> Any:
    bare = text.strip()
    if bare[:1] not in _FIRST_CHARACTERS:
        if bare.lower() not in _CONSTANTS:
            raise ValueError("only text")
        return _CONSTANTS[bare.lower()]
    value = JSON.decode(bare)
    check_sendable(value)
    return value


def _fits(value: object, types: Collection[str]) -> bool:
    kind = type_of(value)
    if kind in ("integer", "number"):
        return "integer" in types or "number" in types
    return kind in types


def _strings(shapes: Sequence[Shape]) -> list[Scalar]:
    return [shape for shape in shapes if isinstance(shape, Scalar) and shape.type == "string"]


def _within(text: str, limits: list[Json]) -> bool:
    """For a text that is also JSON."""
    for limit in limits:
        least, most = limit.get("minLength"), limit.get("maxLength")
        if isinstance(least, int) and len(text) < least:
            return False
        if isinstance(most, int) and len(text) > most:
            return False
        if limit.get("format") in _NEVER_A_SCALAR or not holds(text, limit.get("pattern", "")):
            return False
    return True
