"""Parses a request's body, and refuses one that would take long to validate."""

import gc
from typing import Any

from pydantic_core import from_json

from hotcold.server.refusal import Refusal
from hotcold.server.settings import MOST_VALUES

_TOKEN_FIELDS = ("prompt", "tokens")  # their lists of ids are checked whole, not item by item


def bounded_json(body: bytes) -> dict[str, Any]:
    # The parser holds the interpreter, and collections during it take ten times as long as it does.
    gc.disable()
    try:
        data = from_json(body)  # it refuses nesting past 200 levels, and lone surrogates
    except ValueError as error:
        raise Refusal(f"the request body is invalid JSON: {error}") from None
    finally:
        gc.enable()
    if not isinstance(data, dict):
        raise Refusal("the request body must be a JSON object")
    count = len(data)
    waiting = [(value, name in _TOKEN_FIELDS) for name, value in data.items()]
    while waiting and count <= MOST_VALUES:
        value, may_hold_ids = waiting.pop()
        if not isinstance(value, list | dict):
            continue
        if may_hold_ids and isinstance(value, list) and {*map(type, value)} == {int}:
            continue
        count += len(value)
        if count <= MOST_VALUES:
            members = value.values() if isinstance(value, dict) else value
            waiting += [(member, may_hold_ids) for member in members]
    if count > MOST_VALUES:
        raise Refusal(f"a request may hold {MOST_VALUES:,} JSON values, apart from token ids")
    return data
