"""Gathers the blocks or items of a request into the messages of a conversation.

Each value is checked here, where its place in the request is still known.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from hotcold.chat.messages import MOST_MESSAGES, read_messages
from hotcold.chat.parts import part_text
from hotcold.chat.tools import MOST_TOOLS
from hotcold.chat.values import Json, checked_json, to_json
from hotcold.errors import InputError
from hotcold.text.tokenizer import checked_text

_ROLES = ("user", "assistant", "system", "developer")


@dataclass
class _Reply:
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)

    def to_dict(self) -> Json:
        return {
            "role": "assistant",
            "content": "\n".join(filter(None, self.texts)),
            "reasoning_content": "\n".join(self.thoughts) or None,
            "tool_calls": self.calls,
        }


class History(ABC):
    """All that the assistant says, thinks and calls in a row makes one message."""

    def __init__(self, system: str | None) -> None:
        self._turns: list[Json | _Reply] = []
        self.has_reply = False
        if system:
            self.say("system", system)

    def read(self, items: list[object], place: str) -> list[Json]:
        """The messages, as `read_messages` gives them."""
        for index, item in enumerate(items):
            self.add(item, f"{place}[{index}]")
        if not self._turns:
            raise InputError(f"{place} must hold a message")
        return read_messages([t.to_dict() if isinstance(t, _Reply) else t for t in self._turns])

    @abstractmethod
    def add(self, item: object, place: str) -> None:
        """Takes one of a dialect's items apart, for the four methods below."""

    def say(self, role: str, text: str) -> None:
        if role == "assistant":
            self._reply().texts.append(text)
        else:
            self._add({"role": role, "content": text})

    def think(self, text: str) -> None:
        if text:
            self._reply().thoughts.append(text)

    def call(self, call_id: object, name: object, arguments: object, place: str) -> None:
        calls = self._reply().calls
        if len(calls) == MOST_TOOLS:
            raise InputError(f"{place}: one reply may have {MOST_TOOLS} tool calls")
        function = {
            "name": checked_text(name, f"{place}.name"),
            "arguments": checked_json(arguments, f"the arguments of {place}"),
        }
        calls.append({"id": _checked_id(call_id, place), "function": function})

    def result(self, call_id: object, text: str, place: str) -> None:
        self._add({"role": "tool", "tool_call_id": _checked_id(call_id, place), "content": text})

    def _reply(self) -> _Reply:
        if self._turns and isinstance(last := self._turns[-1], _Reply):
            return last
        self._add(reply := _Reply())
        self.has_reply = True
        return reply

    def _add(self, turn: Json | _Reply) -> None:
        if len(self._turns) == MOST_MESSAGES:
            raise InputError(f"a conversation may have {MOST_MESSAGES:,} messages")
        self._turns.append(turn)


def checked_role(role: object, place: str) -> str:
    if not (isinstance(role, str) and role in _ROLES):
        raise InputError(f"{place}.role must be one of {', '.join(_ROLES)}")
    return role


def report(value: object, place: str) -> str:
    """The result of a provider's own tool, which is JSON of that tool's shape, as lines of text."""
    match value:
        case None:
            return ""
        case str(text):
            return text
        case {"type": "text" | "image" | "document" | "computer_screenshot"}:
            return part_text(value, place)
        case list(members):
            return "\n".join(report(member, place) for member in members)
        case dict(fields):
            legible = (name for name in fields if not name.startswith("encrypted_"))
            texts = {name: report(fields[name], place) for name in legible}
            return "\n".join(f"{name}: {text}" for name, text in texts.items() if text)
    return to_json(value)


def _checked_id(call_id: object, place: str) -> str:
    return "" if call_id is None else checked_text(call_id, f"the id in {place}")
