"""Parses a request's body, and refuses one that would take long to validate."""

import gc
import re
from typing import Any

from pydantic_core import from_json

from hotcold.server.refusal import Refusal
from hotcold.server.settings import MOST_VALUES

_TOKEN_FIELDS = ("prompt", "tokens")  # their lists of ids are checked whole, not item by item
# An escaped backslash and a whole pair are matched too, so that no part of one is taken for a half.
_SURROGATE = re.compile(
    rb"\\(?:\\|ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(?P<lone>ud[89a-f][0-9a-f]{2}))",
    re.IGNORECASE,
)


def json_object(body: bytes, mends_text: bool = False) -> dict[str, Any]:
    """With `mends_text`, a lone surrogate becomes U+FFFD. JavaScript leaves one where it cuts a
    string in the middle of an emoji."""
    try:
        data = _parsed(body)
    except Refusal:
        if not mends_text:
            raise
        mended = _SURROGATE.sub(lambda found: rb"\ufffd" if found["lone"] else found[0], body)
        data = _parsed(mended)
    if not isinstance(data, dict):
        raise Refusal("the request body must be a JSON object")
    return data


def bounded_json(body: bytes, mends_text: bool = False) -> dict[str, Any]:
    data = json_object(body, mends_text)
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


def _parsed(body: bytes) -> object:
    # The parser holds the interpreter, and collections during it take ten times as long as it does.
    gc.disable()
    try:
        return from_json(body)  # it refuses nesting past 200 levels, and lone surrogates
    except ValueError as error:
        raise Refusal(f"the request body is invalid JSON: {error}") from None
    finally:
        gc.enable()
