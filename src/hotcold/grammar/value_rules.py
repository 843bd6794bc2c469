"""Lark rules for the values in a tool's arguments, in JSON and in Gemma's variant of it."""

import json

from hotcold.chat.relaxed_json import (
    GEMMA_QUOTE,
    KEY_AFTER_COLON,
    KEY_START,
    NOT_IN_A_BARE_KEY,
    can_be_bare,
)
from hotcold.chat.schemas import Array, Object, Scalar, Schemas, Shape, Shapes
from hotcold.chat.values import to_json
from hotcold.errors import InputError
from hotcold.grammar.lark import Lark, holding, pattern, quoted
from hotcold.grammar.member_rules import Ending, Member, any_order, may_be_empty, other_keys
from hotcold.grammar.schema import json_rule

# Compact, spaced or indented, as the model likes. With no bound, a small model may write nothing
# but white space until its limit.
_SPACE = r"( |\n[ \t]{0,32})?"
_HEX = "[0-9a-fA-F]"
_IN_THE_FIRST_PLANE = rf"[0-9a-cefA-CEF]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}"
_SURROGATE_PAIR = rf"[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
_ESCAPE = rf'\\["\\/bfnrt]|\\u({_IN_THE_FIRST_PLANE}|{_SURROGATE_PAIR})'
# Unlike llguidance's own, a string may escape any character, and a number always fits a float.
_CHARACTER = rf'([^"\\\x00-\x1f]|{_ESCAPE})'
_UNLIMITED = {
    "string": f'"{_CHARACTER}*"',
    "number": r"-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE](-[0-9]{1,3}|\+?[01]?[0-9]{1,2}))?",
}
# With no needless escapes, behind which a listed key could come again.
_IN_A_JSON_KEY = pattern(r'([^"\\\x00-\x1f]|\\["\\bfnrt]|\\u00[01][0-9a-f])*')


class JsonRules:
    """Adds the rules for one tool."""

    def __init__(self, lark: Lark, shapes: Shapes) -> None:
        self._lark, self._shapes = lark, shapes
        self._rules: dict[tuple[int, ...], str] = {}  # by the identity of the subschemas
        self._comma = self._matching(f",{_SPACE}")
        self._in_object = Ending(more=self._comma, last=self._matching(rf"{_SPACE}\}}"))

    def arguments(self) -> str:
        return self._lark.add(" | ".join(map(self.shape, self._shapes.arguments)))

    def value(self, schemas: Schemas) -> str:
        key = tuple(map(id, schemas))
        if key in self._rules:
            # One that is still being written holds itself, and so needs its name now.
            self._rules[key] = self._rules[key] or self._lark.new_name()
            return self._rules[key]
        self._rules[key] = ""
        body = " | ".join(dict.fromkeys(map(self.shape, self._shapes.of(schemas))))
        if not body:
            raise InputError("the schema requires a value that cannot be")
        if self._rules[key]:
            self._lark.define(self._rules[key], body)
        else:
            self._rules[key] = self._lark.add(body)
        return self._rules[key]

    def shape(self, shape: Shape) -> str:
        if isinstance(shape, Object):
            return self._object(shape)
        return self._array(shape) if isinstance(shape, Array) else self._scalar(shape)

    def _scalar(self, shape: Scalar) -> str:
        if shape.literals is not None and not shape.limits:
            return self._lark.terminal(" | ".join(quoted(to_json(v)) for v in shape.literals))
        if shape.type in _UNLIMITED and not shape.limits:
            return self._matching(_UNLIMITED[shape.type])
        if shape.literals is None and shape.limits == [{"minLength": 1}]:  # the commonest limit
            return self._matching(f'"{_CHARACTER}+"')
        schema: dict[str, object] = {"type": shape.type}
        if shape.limits:
            schema["allOf"] = shape.limits
        if shape.literals is not None:
            schema["enum"] = shape.literals
        return self._lark.once(
            ("%json", json.dumps(schema)), lambda: self._lark.add(json_rule(schema, lenient=True))
        )

    def _array(self, shape: Array) -> str:
        items = [self.value(item) for item in shape.prefix]
        rest = "" if shape.items is None else self.value(shape.items)
        if rest and not items:
            items.append(rest)
        inside = ""
        if rest:
            least = max(shape.least - len(items), 0)
            most = "" if shape.most is None else shape.most - len(items)
            inside = f"({self._comma} {rest}){{{least},{most}}}" if most != 0 else ""
        for index, item in reversed(list(enumerate(items))):
            inside = self._lark.add(f"{self._comma if index else ''} {item} {inside}".strip())
            inside += "?" if index >= shape.least else ""
        opening, closing = self._matching(rf"\[{_SPACE}"), self._matching(rf"{_SPACE}\]")
        return f"{opening} {inside} {closing}"

    def _object(self, shape: Object) -> str:
        listed = {
            key: Member(f"{self._key(key)} {self.value(value)}", self._in_object)
            for key, value in shape.properties.items()
        }
        others = [
            Member(f"{key} {self.value(value)}", self._in_object)
            for key, value in self._other_keys(shape)
            if self._shapes.of(value)
        ]
        members = any_order(self._lark, shape, listed, others)
        opening = self._matching(rf"\{{{_SPACE}")
        options = [f"{opening} {members}"] if members else []
        if may_be_empty(shape) or not members:
            options.append(f"{opening} {self._in_object.last}")
        return " | ".join(options)

    def _key(self, key: str) -> str:
        return f"{quoted(to_json(key))} {self._matching(': ?')}"

    def _other_keys(self, shape: Object) -> list[tuple[str, Schemas]]:
        quote = quoted('"')
        return [
            (f"{self._lark.terminal(f'{quote} {names} {quote}')} {self._matching(': ?')}", value)
            for names, value in other_keys(shape, _IN_A_JSON_KEY, lambda key: to_json(key)[1:-1])
        ]

    def _matching(self, expression: str) -> str:
        return self._lark.once(expression, lambda: self._lark.terminal(pattern(expression)))


class GemmaRules(JsonRules):
    """Its strings stand between two quote tokens with nothing escaped, and its keys are bare."""

    def _scalar(self, shape: Scalar) -> str:
        if shape.type == "null":  # some of its templates print Python's spelling
            return self._matching("null|None")
        if shape.type != "string":
            return super()._scalar(shape)
        if shape.literals is None:
            return f"{self._lark.literal(GEMMA_QUOTE)} {self._lark.until(GEMMA_QUOTE)}"
        return self._in_quotes(f"({' | '.join(map(quoted, shape.literals))})")

    def _key(self, key: str) -> str:
        if not can_be_bare(key):
            return f'{self._in_quotes(quoted(key))} ":"'
        # Only what follows a colon tells whether the key goes on, so each is a terminal.
        return " ".join(f'{quoted(part)} ":"' if part else '":"' for part in key.split(":"))

    def _other_keys(self, shape: Object) -> list[tuple[str, Schemas]]:
        lark, unmarked = self._lark, f" & ~{holding(NOT_IN_A_BARE_KEY)}"
        start = pattern(KEY_START) + unmarked
        keys = [(f'{lark.terminal(names)} ":"', value) for names, value in other_keys(shape, start)]
        keys += [
            (f'{self._in_quotes(names)} ":"', value)
            for names, value in other_keys(shape, pattern("(?s:.*)") + unmarked)
        ]
        if shape.others is not None and not shape.patterns:
            further = lark.terminal(pattern(KEY_AFTER_COLON) + unmarked)
            keys.append((f'{lark.terminal(start)} ":" ({further}? ":")+', shape.others))
        return keys

    def _in_quotes(self, texts: str) -> str:
        return f"{self._lark.literal(GEMMA_QUOTE)} {self._lark.until(GEMMA_QUOTE, before=texts)}"
