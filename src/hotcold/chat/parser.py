"""One streaming parser for every reply format: text in; answer, reasoning and tool calls out.

A format is a list of rules. The parser holds back any text that could begin a rule's marker, so the
result does not depend on where the pieces were cut. It gives out a call only once that is whole.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import regex

from hotcold.chat.body import Body, Reader, Reading, Signatures
from hotcold.chat.patterns import ModelPattern
from hotcold.chat.tools import ToolCall
from hotcold.chat.values import Json
from hotcold.errors import ModelError

Kind = Literal["reasoning", "call", "hidden", "marker"]
Pattern = regex.Pattern[str] | ModelPattern

_LONGEST_PIECE = 256  # characters that are taken at once, as each marker in them costs a search
_MOST_IDLE_STEPS = 8  # between markers, that take no text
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
    of_model: bool = False  # its patterns come from the model's files

    @cached_property
    def opening(self) -> Pattern:
        return self._compiled(self.opener)

    @cached_property
    def closing(self) -> Pattern:
        return self._compiled(self.closer)

    def _compiled(self, pattern: str) -> Pattern:
        return ModelPattern(pattern) if self.of_model else regex.compile(pattern, regex.DOTALL)


@dataclass(slots=True)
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
        self._rules, self._control_texts = rules, control_texts
        self._later_rules = [rule for rule in rules if not rule.first]
        self._signatures = Signatures(schemas)
        self._inside, self._begun = inside, begun
        self._held = ""
        self._controls: dict[int, str] = {}  # the control tokens in `_held`, by their place
        self._call: tuple[Body, Reading] | None = None  # it holds the text while a call is read
        self._read: list[ToolCall] = []  # calls that wait for their closing marker
        self._trim = inside is not None and not begun  # whether line ends are padding here
        self._out = Parsed()

    @property
    def is_thinking(self) -> bool:
        return self._inside is not None and self._inside.kind == "reasoning"

    @property
    def in_marker(self) -> bool:
        """Whether the last text could be the beginning of one, beyond the space before it."""
        return bool(self._held.strip())

    def push(self, text: str, control: bool = False) -> Parsed:
        """Takes the next text, or the spelling of one control token."""
        if len(text) > _LONGEST_PIECE and not control:
            whole = Parsed()
            for start in range(0, len(text), _LONGEST_PIECE):
                whole.extend(self.push(text[start : start + _LONGEST_PIECE]))
            return whole
        if self._call:
            body, _ = self._call
            if control:
                body.controls[body.length] = text
            body.add(text)
            if not self._step_reader(last=False, ended=False):
                return Parsed()
        elif not (control or self._held or self._trim) and (plain := self._without_markers(text)):
            return plain
        else:
            if control:
                self._controls[len(self._held)] = text
            self._held += text
        return self._run(last=False, ended=False)

    def finish(self, ended: bool) -> Parsed:
        """The rest. `ended` says that the model ended its turn, and was not cut short."""
        if not ended and self._inside is None and self._holds_half_a_call():
            self._take(len(self._held))
        return self._run(last=True, ended=ended)

    def _without_markers(self, text: str) -> Parsed | None:
        """The short way for most of a long answer or thought. None if a marker could begin."""
        if self._inside is None:
            if not self._begun:
                return None
            for rule in self._later_rules:
                if _begins_in(text, rule.opening):
                    return None
            return Parsed(text)
        if self._inside.kind == "reasoning" and not _begins_in(text, self._inside.closing):
            return Parsed(reasoning=text)
        return None

    def _holds_half_a_call(self) -> bool:
        """Whether the reply was cut between a call's first marker and its arguments."""
        openers = [rule.opening for rule in self._rules if rule.kind == "call" and not rule.bare]
        begins = any(self._find(opener, last=False, anchored=True) for opener in openers)
        return begins and _MARKER.search(self._held) is not None

    def _run(self, last: bool, ended: bool) -> Parsed:
        """Each step returns whether it passed a marker, so that another step should follow."""
        moved, left, idle = True, -1, 0
        while moved:
            if self._trim:
                self._take(len(self._held) - len(self._held.lstrip("\n")))
                self._trim = not self._held
            if self._call:
                moved = self._step_reader(last, ended)
            elif self._inside is None:
                left, idle = len(self._held), idle + 1 if len(self._held) == left else 0
                if idle > _MOST_IDLE_STEPS:
                    raise ModelError("the model's response_template has a marker without text")
                moved = self._step_answer(last)
            elif self._inside.kind == "call":
                moved = self._step_closer(self._inside, last)
            else:
                moved = self._step_aside(self._inside, last)
        out, self._out = self._out, Parsed()
        return out

    def _step_answer(self, last: bool) -> bool:
        found: tuple[regex.Match[str], Rule] | None = None
        for rule in self._later_rules if self._begun else self._rules:
            match = self._find(rule.opening, last, anchored=rule.first)
            if match and not (found and found[0].start() <= match.start()):
                found = match, rule
        if not found:
            self._answer(len(self._held))
            return False
        match, rule = found
        waits = match.partial or (rule.grows and not last and match.end() == len(self._held))
        self._answer(match.start())
        if waits:
            return False
        captured = {k: v for k, v in match.groupdict().items() if v is not None}
        end = match.start("body") if "body" in captured else match.end()
        self._take(end - match.start())
        self._inside = None if rule.kind == "marker" else rule
        self._trim = rule.kind == "reasoning"
        if rule.read:
            body = Body(captured, self._signatures, self._controls)
            body.add(self._held)
            self._call, self._held, self._controls = (body, rule.read(body)), "", {}
        return True

    def _step_aside(self, rule: Rule, last: bool) -> bool:
        match = self._find(rule.closing, last)
        text = self._take(match.start() if match else len(self._held))
        if rule.kind == "reasoning":
            self._out.reasoning += text
        if not match or match.partial:
            return False
        end = match.start("body") if match.groupdict().get("body") else match.end()
        self._take(end - match.start())
        self._inside, self._trim = None, True
        return True

    def _step_reader(self, last: bool, ended: bool) -> bool:
        """A malformed call is shown as text, so that nothing is lost. Half a call is dropped."""
        assert self._call and self._inside
        body, reading = self._call
        body.last, body.ended = last, ended
        try:
            next(reading)
            while body.last:
                reading.throw(EOFError())
            return False
        except StopIteration as done:
            self._read, end = done.value
            self._hold(body)
            self._take(end)
            return True
        except EOFError:
            end, is_shown = body.length, body.ended or self._inside.bare
        except (ValueError, RecursionError):
            end, is_shown = body.place, True
        self._hold(body)
        if is_shown:
            self._answer(end)
        else:
            self._take(end)
        self._inside, self._begun = None, True
        return True

    def _hold(self, body: Body) -> None:
        self._call, self._held, self._controls = None, body.text(), body.controls

    def _step_closer(self, rule: Rule, last: bool) -> bool:
        if rule.closer:
            match = self._find(rule.closing, last=False, anchored=True)
            if not self._held or (match and match.partial):
                if not last:
                    return False
                self._take(len(self._held))
            elif match:
                self._take(match.end())
        self._out.tool_calls += self._read
        self._inside, self._read, self._trim = None, [], True
        return True

    def _find(
        self, pattern: Pattern, last: bool, anchored: bool = False
    ) -> regex.Match[str] | None:
        """The first match in the held text, or else one that more text could complete."""
        find = pattern.match if anchored else pattern.search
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
        if not length:
            return
        pieces, start = [], 0
        for at, control in self._controls.items():
            if at < length:
                pieces.append(self._held[start:at])
                start = at + len(control)
        text = "".join(pieces) + self._take(length)[start:]
        self._out.text += text
        self._begun = self._begun or bool(text.strip())

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        if self._controls:
            self._controls = {at - length: t for at, t in self._controls.items() if at >= length}
        return taken


def _begins_in(text: str, pattern: Pattern) -> bool:
    match = pattern.search(text, partial=True)
    return match is not None and match.start() < len(text)
