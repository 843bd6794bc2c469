"""The text of a call as it arrives, and the ways in which a reader moves through it.

A reader is a generator, which yields when it needs more text, so it looks at each character once.
If the reply ends instead, EOFError is raised at that yield.
"""

import re
from collections.abc import Callable, Generator, Mapping
from io import StringIO
from typing import TypeVar

from hotcold.chat.patterns import ModelPattern
from hotcold.chat.schemas import Shapes
from hotcold.chat.tools import ToolCall
from hotcold.chat.values import Json

T = TypeVar("T")
Waiting = Generator[None, None, T]
Reading = Waiting[tuple[list[ToolCall], int]]  # the calls, and the length of their text
Reader = Callable[["Body"], Reading]  # raises ValueError if the text is no call

_NOT_SPACE = re.compile(r"\S")
# Outside a string, `<` can only begin a marker, so the value before it was never closed.
_JSON_SIGNS = re.compile(r'[][{}"<]')
_PYTHON_SIGNS = re.compile(r"""[][{}"'<]""")
_INSIDE_STRING = {
    '"': re.compile(r'(?s)(?:[^"\\]+|\\.)*'),
    "'": re.compile(r"(?s)(?:[^'\\]+|\\.)*"),
    '"""': re.compile(r'(?s)(?:[^"\\]+|\\.|"(?="?[^"]))*'),
    "'''": re.compile(r"(?s)(?:[^'\\]+|\\.|'(?='?[^']))*"),
}


class Signatures:
    """The schemas of the tools that a reply may name. Each is worked out when it is first used."""

    def __init__(self, schemas: Mapping[str, Json]) -> None:
        self._schemas = schemas
        self._shapes: dict[str, Shapes] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._schemas

    def shapes(self, name: str) -> Shapes:
        if name not in self._shapes:
            try:
                self._shapes[name] = Shapes(self._schemas.get(name, {}))
            except (ValueError, RecursionError):  # too large, so its calls are held to nothing
                self._shapes[name] = Shapes({})
        return self._shapes[name]


class Body:
    """All that follows a call's opening marker, and the reader's place in it."""

    def __init__(
        self, captured: Mapping[str, str], signatures: Signatures, controls: dict[int, str]
    ) -> None:
        self.captured = captured  # the named groups of the opening pattern, such as `name`
        self.signatures = signatures
        self.controls = controls  # the control tokens, by their place
        self.last = False  # no more text will come
        self.ended = False  # the model has ended its turn, so a missing closing tag is forgiven
        self.length = 0
        self._whole = StringIO()
        self._window, self._at = "", 0  # the end of the text, and the reader's place in that

    @property
    def place(self) -> int:
        return self.length - len(self._window) + self._at

    def add(self, text: str) -> None:
        self.length += self._whole.write(text)
        self._window, self._at = self._window[self._at :] + text, 0

    def text(self, start: int = 0, end: int | None = None) -> str:
        self._whole.seek(start)
        text = self._whole.read(None if end is None else end - start)
        self._whole.seek(self.length)
        return text

    def move_to(self, place: int) -> None:
        self._window, self._at = self.text(place), 0

    def find(self, pattern: re.Pattern[str] | ModelPattern, longest: int) -> Waiting[str]:
        """Goes past the next match, which has at most `longest` characters, and returns it."""
        while not (match := pattern.search(self._window, self._at)):
            if (passed := len(self._window) - longest) > self._at:
                self._at = passed
            yield
        self._at = match.end()
        return match[0]

    def takes(self, text: str) -> Waiting[bool]:
        """Goes past `text` if that comes next."""
        while not self._window.startswith(text, self._at):
            if not text.startswith(self._window[self._at : self._at + len(text)]):
                return False
            try:
                yield
            except EOFError:
                return False
        self._at += len(text)
        return True

    def skip_space(self) -> Waiting[str]:
        """Returns the character at which it stops."""
        found = yield from self.find(_NOT_SPACE, longest=1)
        self._at -= 1
        return found

    def skip_value(self, python: bool = False) -> Waiting[None]:
        """Goes past an object, a list or a string, in JSON or in Python, without parsing it."""
        if (yield from self.skip_space()) not in '{["':
            raise ValueError("not a value")
        signs, depth = _PYTHON_SIGNS if python else _JSON_SIGNS, 0
        while True:
            while not (match := signs.search(self._window, self._at)):
                self._at = len(self._window)
                yield
            sign, self._at = match[0], match.end()
            if sign in "{[":
                depth += 1
            elif sign in "}]":
                depth -= 1
            elif sign == "<":
                self._at -= 1
                raise ValueError("not closed")
            elif python and (yield from self.takes(sign * 2)):
                yield from self._skip_string(sign * 3)
            else:
                yield from self._skip_string(sign)
            if depth == 0:
                return

    def _skip_string(self, quote: str) -> Waiting[None]:
        inside = _INSIDE_STRING[quote]
        while match := inside.match(self._window, self._at):
            self._at = match.end()
            if self._window.startswith(quote, self._at):
                self._at += len(quote)
                return
            yield
