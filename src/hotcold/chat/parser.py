"""One streaming parser for every reply format: text in; answer, reasoning and tool calls out.

A format is a list of rules. The parser holds back any text that could begin a rule's marker, so the
result does not depend on where the pieces were cut. It gives out a call only once that is whole.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import regex

from hotcold.chat.readers import Body, Reader
from hotcold.chat.tools import ToolCall
from hotcold.chat.values import Json

Kind = Literal["reasoning", "call", "hidden", "marker"]

_ENDS_OF_CALLS = regex.compile(r"[}\]>]")  # a call is read again only when one of these arrives
_MARKER = regex.compile(r"<.+>|\[.+\]")


@dataclass(frozen=True)
class Rule:
    """A part of a reply that is not its answer. A "marker" has no inside, and is only dropped."""

    kind: Kind
    opener: str  # a regular expression; a group named `body` also belongs to the inside
    closer: str = ""  # another; a call needs none, since its reader finds its end
    read: Reader | None = None
    first: bool = False  # it can only come before the answer's text
    bare: bool = False  # it has no marker of its own, so what is no call is the answer
    grows: bool = False  # more text could lengthen the opener's match


@dataclass
class Parsed:
    """A reply, or a piece of one."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    def extend(self, later: "Parsed") -> None:
        self.text += later.text
        self.reasoning += later.reasoning
        self.tool_calls += later.tool_calls


class ReplyParser:
    """Parses one reply. `inside` is the rule that the prompt has already opened, if any."""

    def __init__(
        self,
        rules: Sequence[Rule],
        schemas: Mapping[str, Json],
        control_texts: Sequence[str] = (),
        inside: Rule | None = None,
        begun: bool = False,
    ) -> None:
        """`control_texts` count in a marker only as their control tokens, and not spelled out.
        `begun` says that the prompt holds the beginning of the answer."""
        self._rules, self._schemas, self._control_texts = rules, schemas, control_texts
        self._inside, self._begun = inside, begun
        self._held = ""
        self._controls: dict[int, str] = {}  # the control tokens in `_held`, by their place
        self._captured: Mapping[str, str] = {}
        self._read: list[ToolCall] | None = None  # calls that wait for their closing marker
        self._trim = inside is not None and not begun  # whether line ends are padding here
        self._out = Parsed()

    @property
    def is_thinking(self) -> bool:
        return self._inside is not None and self._inside.kind == "reasoning"

    def push(self, text: str, control: bool = False) -> Parsed:
        """Takes the next text, or the spelling of one control token."""
        if control:
            self._controls[len(self._held)] = text
        self._held += text
        in_call = self._inside and self._inside.kind == "call" and self._read is None
        if in_call and not _ENDS_OF_CALLS.search(text):
            return Parsed()
        return self._run(last=False, ended=False)

    def finish(self, ended: bool) -> Parsed:
        """The rest. `ended` says that the model ended its turn, and was not cut short."""
        if not ended and self._inside is None and self._holds_half_a_call():
            self._take(len(self._held))
        return self._run(last=True, ended=ended)

    def _holds_half_a_call(self) -> bool:
        """Whether the reply was cut between a call's first marker and its arguments."""
        openers = [rule.opener for rule in self._rules if rule.kind == "call" and not rule.bare]
        begins = any(self._find(opener, last=False, anchored=True) for opener in openers)
        return begins and _MARKER.search(self._held) is not None

    def _run(self, last: bool, ended: bool) -> Parsed:
        moved = True
        while moved:
            if self._trim:
                self._take(len(self._held) - len(self._held.lstrip("\n")))
                self._trim = not self._held
            if self._inside is None:
                moved = self._step_answer(last)
            elif self._inside.kind == "call":
                moved = self._step_call(self._inside, last, ended)
            else:
                moved = self._step_aside(self._inside, last)
        out, self._out = self._out, Parsed()
        return out

    def _step_answer(self, last: bool) -> bool:
        """Each step returns whether it passed a marker, so that another step should follow."""
        found = [
            (match, rule)
            for rule in self._rules
            if not (rule.first and self._begun)
            and (match := self._find(rule.opener, last, anchored=rule.first))
        ]
        if not found:
            self._answer(len(self._held))
            return False
        match, rule = min(found, key=lambda pair: pair[0].start())
        waits = match.partial or (rule.grows and not last and match.end() == len(self._held))
        self._answer(match.start())
        if waits:
            return False
        self._captured = {k: v for k, v in match.groupdict().items() if v is not None}
        end = match.start("body") if "body" in self._captured else match.end()
        self._take(end - match.start())
        self._inside = None if rule.kind == "marker" else rule
        self._trim = rule.kind == "reasoning"
        return True

    def _step_aside(self, rule: Rule, last: bool) -> bool:
        match = self._find(rule.closer, last)
        text = self._take(match.start() if match else len(self._held))
        if rule.kind == "reasoning":
            self._out.reasoning += text
        if not match or match.partial:
            return False
        end = match.start("body") if match.groupdict().get("body") else match.end()
        self._take(end - match.start())
        self._inside, self._trim = None, True
        return True

    def _step_call(self, rule: Rule, last: bool, ended: bool) -> bool:
        assert rule.read
        if self._read is None:
            try:
                reading = rule.read(Body(self._held, self._captured, self._schemas, ended))
            except (ValueError, RecursionError):
                return self._give_up(as_text=True)
            if reading is None:
                return last and self._give_up(as_text=ended or rule.bare)
            self._read = reading[0]
            self._take(reading[1])
        if rule.closer:
            match = self._find(rule.closer, last=False, anchored=True)
            if not self._held or (match and match.partial):
                if not last:
                    return False
                self._take(len(self._held))
            elif match:
                self._take(match.end())
        self._out.tool_calls += self._read
        self._inside, self._read, self._trim = None, None, True
        return True

    def _give_up(self, as_text: bool) -> bool:
        """A malformed call is shown as text, so that nothing is lost. Half a call is dropped."""
        self._inside, self._begun = None, True
        if not as_text:
            self._take(len(self._held))
        return True

    def _find(self, pattern: str, last: bool, anchored: bool = False) -> regex.Match[str] | None:
        """The first match in the held text, or else one that more text could complete."""
        compiled = regex.compile(pattern, regex.DOTALL)
        find = compiled.match if anchored else compiled.search
        start = 0
        while match := find(self._held, start, partial=not last):
            if match.start() == len(self._held) or (not match[0] and not match.partial):
                return None
            if match.partial or self._is_marker(match):
                return match
            if anchored:
                return None
            start = match.start() + 1
        return None

    def _is_marker(self, match: regex.Match[str]) -> bool:
        """False if ordinary tokens only spell what the format writes as a control token."""
        return all(
            match.start() + place in self._controls
            for text in self._control_texts
            if (place := match[0].find(text)) >= 0
        )

    def _answer(self, length: int) -> None:
        """Gives out the first of the held text, without its control tokens."""
        controls = [(at, text) for at, text in self._controls.items() if at < length]
        text = self._take(length)
        for at, control in reversed(controls):
            text = text[:at] + text[at + len(control) :]
        self._out.text += text
        self._begun = self._begun or bool(text.strip())

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        self._controls = {at - length: text for at, text in self._controls.items() if at >= length}
        return taken
