"""Lark rules for arguments between tags. `chat/tagged.py` reads what they allow."""

from hotcold.chat.schemas import Object, Scalar, Schemas, Shape, Shapes
from hotcold.chat.tagged import Tags
from hotcold.chat.typed_text import is_free_text
from hotcold.chat.values import to_json
from hotcold.grammar.lark import TEXT, Lark, holding, pattern, quoted
from hotcold.grammar.member_rules import Ending, Member, any_order, may_be_empty, other_keys
from hotcold.grammar.value_rules import JsonRules

_LINE_END = '"\\n"?'
_KEY = f"{pattern('.+')} & ~{holding('</')}"  # so that it holds no closing tag
_IN_PYTHON = {"boolean": (True, False), "null": (None,)}  # what it spells unlike JSON


class TaggedRules:
    """Adds the rules for one tool, as far as the end of the call."""

    def __init__(self, lark: Lark, shapes: Shapes, tags: Tags) -> None:
        self._lark, self._shapes, self._tags = lark, shapes, tags
        self._json = JsonRules(lark, shapes)
        self._key_opener = lark.literal(tags.key_opener)
        self._end = lark.literal(tags.end_of_call)
        self._closer = lark.add(lark.literal(tags.padding + tags.value_closer))
        self._value_opener = tags.value_opener and lark.add(
            f"{_LINE_END} {lark.literal(tags.value_opener)}"
        )
        gap = pattern(tags.gap)
        self._after_closer = Ending(
            more=lark.add(f"{lark.terminal(gap)} {self._key_opener}"),
            last=lark.add(f"{lark.terminal(gap)} {self._end}"),
        )
        # Free text takes the closer along, which only the tag after it tells from more text.
        closed = f"{TEXT} {quoted(tags.value_closer)} {gap}"
        ends = []
        for before, marker, forced in tags.text_ends:
            text = f"{closed} {pattern(before)}" if before else closed
            ends.append(f"{lark.until(marker, before=text)} {lark.literal(forced)}")
        if tags.after_end:  # the model may end its turn without that
            ends.append(lark.terminal(f"{closed} {quoted(tags.end)} {_LINE_END}"))
        self._after_text = Ending(
            more=lark.until(tags.key_opener, before=closed),
            last=lark.add(" | ".join(ends)),
            after_needless_more=self._end,
            after_early_last=self._key_opener,
        )

    def arguments(self) -> str:
        options = [option for shape in self._shapes.arguments for option in self._options(shape)]
        return f"{_LINE_END} {self._lark.add(' | '.join(options))}"

    def _options(self, shape: Object) -> list[str]:
        lark, closer = self._lark, self._tags.key_closer
        listed = {
            # The reader does not know which alternative of a union the model is writing.
            key: self._member(self._key(key), value, self._shapes.of_argument(key))
            for key, value in shape.properties.items()
        }
        others = [
            self._member(lark.ended_by(closer, before=names), value, self._shapes.of(value))
            for names, value in other_keys(shape, _KEY)
            if self._shapes.of(value)
        ]
        members = any_order(lark, shape, listed, others)
        options = [f"{self._key_opener} {members}"] if members else []
        return [*options, self._end] if may_be_empty(shape) or not members else options

    def _key(self, key: str) -> str:
        closer = self._tags.key_closer
        if self._lark.is_control(closer):
            return f"{quoted(key)} {self._lark.literal(closer)}"
        return quoted(key + closer)

    def _member(self, key: str, value: Schemas, as_read: list[Shape]) -> Member:
        lark, opening = self._lark, f"{key} {self._value_opener}".strip()
        if not is_free_text(as_read):
            options = [self._closed(shape) for shape in self._shapes.of(value)]
            return Member(f"{opening} {lark.add(' | '.join(options))}", self._after_closer)
        if lark.is_control(self._tags.value_closer):
            return Member(f"{opening} {lark.until(self._tags.value_closer)}", self._after_closer)
        return Member(opening, self._after_text)

    def _closed(self, shape: Shape) -> str:
        """A value that is not free text, with its closer."""
        if not isinstance(shape, Scalar) or shape.type not in ("string", *_IN_PYTHON):
            return f"{self._lark.add(self._json.shape(shape))} {self._closer}"
        texts = values = shape.literals or list(_IN_PYTHON[shape.type])
        if shape.type != "string":
            texts = [*map(to_json, values), *map(str, values if self._tags.python_spelling else ())]
        options = " | ".join(quoted(text + self._tags.padding) for text in texts)
        return self._lark.ended_by(self._tags.value_closer, before=f"({options})")
