"""The notations that put each argument between tags, and escape nothing: Qwen's XML and GLM's.

A value ends at its closing tag only where the next key or the end of the call follows that, so it
can hold the tag. `grammar/tagged_rules.py` writes the grammar from the same `Tags`.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from hotcold.chat.body import Body, Reading, Waiting
from hotcold.chat.readers import make_call
from hotcold.chat.schemas import Object, Scalar, Shapes
from hotcold.chat.typed_text import typed

_LONGEST_END = 72  # characters in a closing tag, a gap and the end of the call


class End(NamedTuple):
    """A way to end a call after free text. A model whose end is not among them could never stop."""

    before: str  # a regular expression
    marker: str
    forced: str = ""  # what the grammar then adds, to make the call whole


@dataclass(frozen=True)
class Tags:
    key_opener: str
    key_closer: str
    value_opener: str
    value_closer: str
    end: str  # of the arguments
    after_end: str  # the rest of the call
    text_ends: tuple[End, ...]  # `end` alone may be a part of some XML file
    gap: str  # a regular expression, for what stands between a value's closer and the next tag
    padding: str  # before a value's closer, and no part of the value
    python_spelling: bool  # some templates print None, True and False

    @property
    def end_of_call(self) -> str:
        return self.end + self.after_end

    def read(self, body: Body) -> Reading:
        name = body.captured["name"]
        shapes = body.signatures.shapes(name)
        values: dict[str, str] = {}
        yield from body.skip_space()
        goes_on = yield from self._next_tag(body)
        # A model that writes one key too many, or ends with a required one missing, cannot be
        # stopped inside free text. The grammar puts the right tag directly after the wrong one.
        while goes_on and not (yield from body.takes(self.end)):
            key, text, goes_on = yield from self._argument(body, shapes)
            values[key] = text
            goes_on = goes_on or (yield from body.takes(self.key_opener))
        if not any(shape.required <= values.keys() for shape in shapes.arguments):
            values = self._with_closers_restored(values, shapes)
        meant = [shape for shape in shapes.arguments if self._could_mean(values, shape, shapes)]
        arguments = {
            key: typed(text, shapes.of_argument(key, among=meant), self.python_spelling)
            for key, text in values.items()
        }
        return [make_call(name, arguments)], body.place

    def _could_mean(self, values: dict[str, str], shape: Object, shapes: Shapes) -> bool:
        """Whether the keys and the listed values are those of this alternative of a union."""
        if len(shapes.arguments) == 1:
            return True
        for key, text in values.items():
            allowed = shapes.of_argument(key, among=[shape])
            value = typed(text, allowed, self.python_spelling)
            if all(
                isinstance(s, Scalar) and s.literals and value not in s.literals for s in allowed
            ):
                return False
        return shape.required <= values.keys()

    def _next_tag(self, body: Body) -> Waiting[bool]:
        """Whether it opens a key. Otherwise it ends the arguments."""
        if (yield from body.takes(self.key_opener)):
            return True
        if (yield from body.takes(self.end)):
            return False
        raise EOFError if body.last else ValueError("not an argument")

    def _argument(self, body: Body, shapes: Shapes) -> Waiting[tuple[str, str, bool]]:
        """Its key, its text, and whether the opener of another key has followed."""
        start = body.place
        closer = yield from body.find(self._key_end, _LONGEST_END)
        key = body.text(start, body.place - len(closer))
        if closer == self.value_closer:  # all on one line, which the grammar never allows
            key, text = key.split(self.key_closer.strip(), maxsplit=1)
            yield from body.skip_space()
            return key, text.removesuffix(self.padding), (yield from self._next_tag(body))
        if self.value_opener:
            yield from body.skip_space()
            if not (yield from body.takes(self.value_opener)):
                raise EOFError if body.last else ValueError("a key without a value")
        start = body.place
        try:
            end, goes_on = yield from self._skip_value(body, shapes, key)
        except EOFError:
            if not body.ended or (length := body.text(start).rfind(self.end)) < 0:
                raise
            body.move_to(start + length + len(self.end))
            text = body.text(start, start + length)
            closed = re.search(f"{self.value_closer}{self.gap}\\Z", text)
            end, goes_on = start + (closed.start() if closed else length), False
        return key, body.text(start, end).removesuffix(self.padding), goes_on

    def _skip_value(self, body: Body, shapes: Shapes, key: str) -> Waiting[tuple[int, bool]]:
        """Where its text ends, and whether the opener of another key has followed."""
        if self.value_opener and body.place - len(self.value_opener) in body.controls:
            end = -1
            while end not in body.controls:  # it can hold any text, but no control token
                yield from body.find(self._value_closer, _LONGEST_END)
                end = body.place - len(self.value_closer)
            yield from body.skip_space()
            return end, (yield from self._next_tag(body))
        allowed = shapes.of_argument(key)
        is_json = all(shape.type != "string" for shape in allowed)
        if is_json and not all(isinstance(shape, Scalar) for shape in allowed):
            with suppress(ValueError):  # its strings may hold what would end a text
                yield from body.skip_value()
        ending = yield from body.find(self._value_end, _LONGEST_END)
        return body.place - len(ending), ending.endswith(self.key_opener)

    def _with_closers_restored(self, values: dict[str, str], shapes: Shapes) -> dict[str, str]:
        """Finds a required key in the value before it. No call that the grammar held needs this."""
        unseen = {key for shape in shapes.arguments for key in shape.properties} - values.keys()
        if not unseen:
            return values
        keys = "|".join(map(re.escape, sorted(unseen)))
        opening = f"\n{self.key_opener}({keys}){self.key_closer}\n??{self.value_opener}"
        restored: dict[str, str] = {}
        for key, text in values.items():
            parts = [key, *re.split(opening, text)]
            restored.update(zip(parts[::2], parts[1::2], strict=True))
        return restored

    @cached_property
    def _key_end(self) -> re.Pattern[str]:
        return re.compile(f"{self.key_closer}|{self.value_closer}")

    @cached_property
    def _value_closer(self) -> re.Pattern[str]:
        return re.compile(self.value_closer)

    @cached_property
    def _value_end(self) -> re.Pattern[str]:
        following = "|".join([self.key_opener, *map("".join, self.text_ends)])
        return re.compile(f"{self.value_closer}{self.gap}(?:{following})")


XML_TAGS = Tags(
    key_opener="<parameter=",
    key_closer=">\n",
    value_opener="",
    value_closer="</parameter>",
    end="</function>",
    after_end="\n</tool_call>",
    text_ends=(
        End(r"(</function>[ \n]{0,4})?", "</tool_call>"),
        End(r"</function>[ \n]{0,4}", "<function=", forced="</tool_call>"),
    ),
    gap=r"\n[ \t\n]{0,8}",
    padding="\n",
    python_spelling=True,
)
GLM_TAGS = Tags(
    key_opener="<arg_key>",
    key_closer="</arg_key>",
    value_opener="<arg_value>",
    value_closer="</arg_value>",
    end="</tool_call>",
    after_end="",
    text_ends=(End("", "</tool_call>"),),
    gap=r"[ \t\n]{0,8}",
    padding="",
    python_spelling=False,
)
