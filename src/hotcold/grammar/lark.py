"""A grammar in llguidance's Lark syntax, in the making.

Its lexer never goes back: it follows all the terminals that may come next for as long as one of
them can go on. So two alternatives must either be one terminal each, or be cut at the same places.
A lazy terminal ends at its first match, and all others end with it.
"""

import json
import re
from collections.abc import Callable, Hashable, Mapping

from hotcold.errors import InputError

TEXT = "/(?s:.+)/?"  # any text, but no control token

_LONGEST_SOURCE = 4_000_000  # characters


class Lark:
    """Its methods return expressions for use in further rules. Equal rules are written once."""

    def __init__(self, control_tokens: Mapping[str, int]) -> None:
        self._controls = control_tokens
        self._lines: list[str] = []
        self._known: dict[Hashable, str] = {}
        self._pieces: dict[str, list[str]] = {}  # a vocabulary can have a thousand control tokens
        self._names = self._length = 0

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines, ""])

    def new_name(self) -> str:
        self._names += 1
        return f"r{self._names}"

    def define(self, name: str, body: str) -> None:
        self._length += len(body)
        if self._length > _LONGEST_SOURCE:
            raise InputError("the schemas are too large to be compiled")
        self._lines.append(f"{name}: {body}")

    def once(self, key: Hashable, write: Callable[[], str]) -> str:
        """What `write` returned when it was first given this key."""
        if key not in self._known:
            self._known[key] = write()
        return self._known[key]

    def add(self, body: str) -> str:
        return body if body.isalnum() else self._named(body, self.new_name)

    def terminal(self, body: str) -> str:
        """One lexeme, of texts, patterns and other terminals. Only here do `&` and `~` work."""
        return self._named(body, lambda: self.new_name().upper(), kind="terminal")

    def is_control(self, text: str) -> bool:
        return text in self._controls

    def literal(self, text: str) -> str:
        """Of a format's own text, in which control text stands for its token."""
        return " ".join(map(self._piece, self._split(text)))

    def ended_by(self, marker: str, before: str) -> str:
        """What the terminal expression `before` matches, and then `marker`."""
        first, *rest = self._split(marker)
        if first in self._controls:
            return f"{self.terminal(before)} {self.literal(marker)}"
        return " ".join([self.terminal(f"{before} {quoted(first)}"), *map(self._piece, rest)])

    def until(self, marker: str, before: str = TEXT) -> str:
        """As `ended_by`, but only to the first `marker`, so that free text cannot run over it."""
        first, *rest = self._split(marker)
        if first in self._controls:
            return self.ended_by(marker, before) if before else self.literal(marker)
        lazy = self._named(f"{before} {quoted(first)}", self.new_name, kind="[lazy]")
        return " ".join([lazy, *map(self._piece, rest)])

    def _named(self, body: str, new_name: Callable[[], str], kind: str = "") -> str:
        if (kind, body) not in self._known:
            name = self._known[kind, body] = new_name()
            self.define(name + kind if kind == "[lazy]" else name, body)
        return self._known[kind, body]

    def _split(self, text: str) -> list[str]:
        if text not in self._pieces:
            names = [re.escape(name) for name in self._controls if name in text]
            pieces = re.split(f"({'|'.join(names) or '(?!)'})", text)
            self._pieces[text] = [piece for piece in pieces if piece]
        return self._pieces[text]

    def _piece(self, text: str) -> str:
        return f"<[{self._controls[text]}]>" if text in self._controls else quoted(text)


def quoted(text: str) -> str:
    """Ordinary text, even where it spells a control token."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def pattern(regular_expression: str) -> str:
    escaped = re.sub(r"(?s)\\.|[/\n]", _escaped, regular_expression)
    return f"/{escaped}/"


def holding(regular_expression: str) -> str:
    """A terminal expression for any text in which it is found."""
    return pattern(f"(?s:.*)(?:{regular_expression})(?s:.*)")


def _escaped(match: re.Match[str]) -> str:
    return {"/": r"\/", "\n": r"\n"}.get(match[0], match[0])
