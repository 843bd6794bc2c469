"""Checks on the JSON values that tools, calls and template options are made of."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

from hotcold.errors import InputError
from hotcold.text.tokenizer import checked_text

Json = dict[str, Any]

DEEPEST = 64  # levels of lists and objects; far below Python's limit on recursion
MOST_VALUES = 100_000


def checked_json(value: object, name: str) -> Any:
    """A copy of `value` in plain lists and dicts, which can be written as JSON in UTF-8."""
    count = 0

    def copy(item: object, depth: int) -> Any:
        nonlocal count
        count += 1
        if count > MOST_VALUES:
            raise InputError(f"{name} may hold {MOST_VALUES:,} values")
        if depth > DEEPEST:
            raise InputError(f"{name} may be nested {DEEPEST} levels deep")
        if isinstance(item, str):
            return checked_text(item, name)
        if isinstance(item, Mapping):
            return {
                checked_text(k, f"a key in {name}"): copy(v, depth + 1) for k, v in item.items()
            }
        if isinstance(item, list | tuple):
            return [copy(inner, depth + 1) for inner in item]
        if isinstance(item, float) and not math.isfinite(item):
            raise InputError(f"{name} holds {item}, which is not JSON")
        if item is None or isinstance(item, int | float):
            return item
        raise InputError(f"{name} holds a {type(item).__name__}, which is not JSON")

    return copy(value, 0)


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy with every string changed, keys included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {change(key): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, change) for item in value]
    return value


def to_json(value: object) -> str:
    """On one line and without needless escapes, as models write it."""
    return json.dumps(value, ensure_ascii=False)
