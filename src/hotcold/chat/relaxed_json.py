"""Gemma's notation and its like: JSON with bare keys, and quotes between which nothing is escaped.

`{key:<|"|>text<|"|>,other:[1,2]}`. A string that a control token opens ends only at a control
token, so its text may spell the quote.
"""

import re
from collections.abc import Container, Mapping
from typing import Any

from hotcold.chat.body import Body, Reading, Waiting
from hotcold.chat.patterns import ModelPattern
from hotcold.chat.readers import JSON, make_call
from hotcold.chat.values import DEEPEST

Quotes = Mapping[str, str]  # each closing quote, by its opening one

GEMMA_QUOTE = '<|"|>'
# A bare key may hold colons. Nothing after one may then look like the beginning of a value.
# The grammar has these patterns too, and quotes any other key.
KEY_START, KEY_AFTER_COLON = r'[^\s:}"][^:\n]*', r'[^:,{}\[\]"\n]+'
NOT_IN_A_BARE_KEY = r"<\||\|>"

_GEMMA_QUOTES = {GEMMA_QUOTE: GEMMA_QUOTE}
_GEMMA_SIGNS = re.compile(r'<\|"\|>|<tool_call\|>|<\|tool_call>')
_BARE_KEY = re.compile(f"{KEY_START}(?::(?:{KEY_AFTER_COLON})?)*")
_SPACE, _SEPARATOR, _COLON = re.compile(r"\s*"), re.compile(r"\s*,?\s*"), re.compile(r"\s*:\s*")
_NUMBERS = re.compile(r"\[[-+.\deE,\s]*\d\]")
_SCALAR = r"-?\d[-+.\deE]*|true|false|null|None"


def can_be_bare(key: str) -> bool:
    return bool(_BARE_KEY.fullmatch(key)) and not re.search(NOT_IN_A_BARE_KEY, key)


def read_gemma_arguments(body: Body) -> Reading:
    failure: type[Exception]
    try:
        yield from skip_to_end(body, _GEMMA_SIGNS, _GEMMA_QUOTES, len("<tool_call|>"))
        text, failure = body.text(0, body.place), ValueError
    except EOFError:  # the arguments may be whole, even so
        text, failure = body.text(), EOFError
    try:
        arguments, end = RelaxedJson(text, _GEMMA_QUOTES, body.controls).value_at(0)
    except ValueError as error:
        raise failure from error
    return [make_call(body.captured["name"], arguments)], end


def skip_to_end(
    body: Body, signs: re.Pattern[str] | ModelPattern, quotes: Quotes, longest: int
) -> Waiting[str]:
    """`signs` finds the opening quotes and the end. Goes past an end that is in no string."""
    closers = {opening: re.compile(re.escape(closing)) for opening, closing in quotes.items()}
    while (sign := (yield from body.find(signs, longest))) in quotes:
        by_control, length = body.place - len(sign) in body.controls, len(quotes[sign])
        yield from body.find(closers[sign], length)
        while by_control and body.place - length not in body.controls:
            yield from body.find(closers[sign], length)
    return sign


class RelaxedJson:
    """Parses a whole text. `controls` are the places of its control tokens."""

    def __init__(self, text: str, quotes: Quotes, controls: Container[int] = ()) -> None:
        self._text, self._quotes, self._controls = text, quotes, controls
        self._openings = tuple(quotes)
        value = "|".join([*map(re.escape, quotes), rf'[{{\["]|(?:{_SCALAR})\s*[,}}]'])
        self._bare_key = re.compile(rf"(?s)(.+?):\s*(?={value})")

    def value_at(self, at: int, depth: int = 0) -> tuple[Any, int]:
        """A value and its end."""
        text = self._text
        if depth > DEEPEST:
            raise ValueError("nested too deeply")
        if text.startswith(self._openings, at):
            return self._string_at(at)
        if text.startswith("{", at):
            return self._object_at(at, depth)
        if text.startswith("[", at) and not _NUMBERS.match(text, at):  # those are plain JSON
            return self._list_at(at, depth)
        if text.startswith("None", at):
            return None, at + len("None")
        return JSON.raw_decode(text, at)

    def _string_at(self, at: int) -> tuple[str, int]:
        for opening in self._openings:
            if self._text.startswith(opening, at):
                break
        start, closing = at + len(opening), self._quotes[opening]
        end = self._text.index(closing, start)
        while at in self._controls and end not in self._controls:
            end = self._text.index(closing, end + 1)
        return self._text[start:end], end + len(closing)

    def _list_at(self, at: int, depth: int) -> tuple[list[Any], int]:
        items, at = [], self._past(_SPACE, at + 1)
        while not self._text.startswith("]", at):
            item, at = self.value_at(at, depth + 1)
            items.append(item)
            at = self._past(_SEPARATOR, at)
        return items, at + 1

    def _object_at(self, at: int, depth: int) -> tuple[dict[str, Any], int]:
        members, at = {}, self._past(_SPACE, at + 1)
        while not self._text.startswith("}", at):
            key, at = self._key_at(at)
            members[key], at = self.value_at(at, depth + 1)
            at = self._past(_SEPARATOR, at)
        return members, at + 1

    def _key_at(self, at: int) -> tuple[str, int]:
        """A key, and the place of its value."""
        if self._text.startswith(self._openings, at) or self._text.startswith('"', at):
            key, at = self.value_at(at)
            return key, self._past(_COLON, at)
        if not (bare := self._bare_key.match(self._text, at)):
            raise ValueError("not a key")
        # Without quotes of its own, a notation is JavaScript's, where a key ends in no space.
        return bare[1] if self._quotes else bare[1].rstrip(), bare.end()

    def _past(self, pattern: re.Pattern[str], at: int) -> int:
        if not (match := pattern.match(self._text, at)):
            raise ValueError("not a value")
        return match.end()
