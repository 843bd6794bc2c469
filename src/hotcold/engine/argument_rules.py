"""Lark rules for a tool's arguments, in each notation that models write them in."""

import json
import re
from collections.abc import Mapping

from hotcold.chat.readers import GEMMA_QUOTE
from hotcold.chat.schemas import branches_of, literals_of, properties_of, types_of
from hotcold.chat.tools import Tool
from hotcold.chat.values import Json, to_json
from hotcold.engine.schema import json_rule
from hotcold.errors import InputError

_MOST_MEMBERS = 64  # a rule's parameter has one bit for each key that has been written
_DEEPEST = 16  # levels of a schema that are followed in Gemma's notation
_LONGEST_SOURCE = 4_000_000  # characters; every rule for a parameter repeats the tool's `$defs`
_TERMINALS = r"""
TEXT: /(?s:.+)/
SPACE: /[ \n]{1,4}/
KEY: /[A-Za-z0-9_$.-][A-Za-z0-9_$. -]{0,127}/
"""


class Lark:
    """A grammar in the making. Its methods return expressions for use in further rules."""

    def __init__(self, control_tokens: Mapping[str, int]) -> None:
        self._controls = control_tokens
        self._rules: list[str] = []
        self._names = self._length = 0

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules]) + _TERMINALS

    def new_name(self) -> str:
        self._names += 1
        return f"rule{self._names}"

    def define(self, name: str, body: str) -> None:
        self._length += len(body)
        if self._length > _LONGEST_SOURCE:
            raise InputError("the schemas are too large to be compiled")
        self._rules.append(f"{name}: {body}")

    def add(self, body: str) -> str:
        name = self.new_name()
        self.define(name, body)
        return name

    def literal(self, text: str) -> str:
        """Of a format's own text, in which control text stands for its token."""
        return " ".join(map(self._piece, self._split(text)))

    def until(self, marker: str, before: str = "TEXT?") -> str:
        """What `before` matches, up to and with the first `marker`."""
        first, *rest = self._split(marker)
        head = f"{before} {self._piece(first)}"
        if first not in self._controls:
            # Lazy, so that free text cannot run on over the marker.
            name = self.new_name()
            self.define(f"{name}[lazy]", head)
            head = name
        return " ".join([head, *map(self._piece, rest)])

    def _split(self, text: str) -> list[str]:
        names = [re.escape(name) for name in self._controls if name in text]
        return [piece for piece in re.split(f"({'|'.join(names) or '(?!)'})", text) if piece]

    def _piece(self, text: str) -> str:
        return f"<[{self._controls[text]}]>" if text in self._controls else _quoted(text)


class Arguments:
    """Adds the rules for one tool. Outside JSON, its keys may come in any order."""

    def __init__(self, lark: Lark, tool: Tool) -> None:
        self._lark, self._root, self._lenient = lark, tool.parameters, not tool.strict
        self._gemma_rules: dict[int, str] = {}  # by the identity of a subschema
        self._any = ""

    def rule(self, notation: str) -> str:
        as_json = json_rule({"type": "object"} | self._root, self._lenient)  # it also checks limits
        if notation == "json":
            return self._lark.add(as_json)
        branches = branches_of(self._root, self._root)
        if notation == "gemma":
            return self._lark.add(" | ".join(self._gemma_object(b, 0) for b in branches))
        return self._lark.add(" | ".join(map(self._xml_parameters, branches)))

    def _xml_parameters(self, schema: Json) -> str:
        text = self._lark.until("</parameter>\n")
        if not _lists_its_keys(schema):
            return f'("<parameter=" KEY ">\\n" {text})*'
        members = {}
        for key, value in properties_of(schema).items():
            opening = _quoted(f"<parameter={key}>\n")
            members[key] = f"{opening} {self._xml_value(value) or text}"
        return self._members(schema, members, separator="")

    def _xml_value(self, schema: object) -> str | None:
        """None for free text, which is how a string is written."""
        closing = _quoted("\n</parameter>\n")
        listed = [literals_of(branch) for branch in branches_of(schema, self._root)]
        if all(listed):
            values = [value for literals in listed for value in literals or ()]
            texts = [value if isinstance(value, str) else to_json(value) for value in values]
            return "(" + " | ".join(_quoted(f"{text}\n</parameter>\n") for text in texts) + ")"
        types = types_of(schema, self._root)
        if not types or "string" in types or not isinstance(schema, dict):
            return None
        if "boolean" in types:  # Qwen's templates print Python's spelling
            return f'({self._json(schema)} | "True" | "False") {closing}'
        return f"{self._json(schema)} {closing}"

    def _json(self, schema: Json) -> str:
        if "$ref" in to_json(schema):
            schema = schema | {k: v for k, v in self._root.items() if k in ("$defs", "definitions")}
        return self._lark.add(json_rule(schema, self._lenient))

    def _gemma_value(self, schema: object, depth: int) -> str:
        if depth > _DEEPEST or not isinstance(schema, dict):
            return self._gemma_any()
        if id(schema) not in self._gemma_rules:
            name = self._gemma_rules[id(schema)] = self._lark.new_name()
            options = [self._gemma_branch(b, depth) for b in branches_of(schema, self._root)]
            self._lark.define(name, " | ".join(options))
        return self._gemma_rules[id(schema)]

    def _gemma_branch(self, schema: Json, depth: int) -> str:
        quote, literals = self._lark.literal(GEMMA_QUOTE), literals_of(schema)
        if literals and not any(isinstance(value, list | dict) for value in literals):
            return " | ".join(
                f"{quote} {_quoted(v)} {quote}" if isinstance(v, str) else _quoted(to_json(v))
                for v in literals
            )
        match schema.get("type"):
            case "string":
                return self._gemma_string()
            case "object":
                return self._gemma_object(schema, depth)
            case "array":
                item = self._gemma_value(schema.get("items"), depth + 1)
                return f'"[" ({item} ("," {item})*)? "]"'
            case "integer" | "number" | "boolean" | "null":
                return self._json(schema)
        return self._gemma_any()

    def _gemma_object(self, schema: Json, depth: int) -> str:
        if not _lists_its_keys(schema):
            member = f'KEY ":" {self._gemma_value(schema.get("additionalProperties"), depth + 1)}'
            return f'"{{" ({member} ("," {member})*)? "}}"'
        members = {
            key: f"{_quoted(key + ':')} {self._gemma_value(value, depth + 1)}"
            for key, value in properties_of(schema).items()
        }
        return '"{" ' + self._members(schema, members, separator='","') + ' "}"'

    def _gemma_string(self) -> str:
        return f"{self._lark.literal(GEMMA_QUOTE)} {self._lark.until(GEMMA_QUOTE)}"

    def _gemma_any(self) -> str:
        if not self._any:
            self._any = self._lark.new_name()
            kinds = [{"type": "string"}, {"type": "object"}, {"type": "array"}]
            scalar = self._json({"type": ["number", "boolean", "null"]})
            options = [self._gemma_branch(kind, 0) for kind in kinds]
            self._lark.define(self._any, " | ".join([*options, scalar]))
        return self._any

    def _members(self, schema: Json, members: dict[str, str], separator: str) -> str:
        """Each at most once, and all that are required."""
        if not members:
            return '""'
        listed = schema.get("required")
        required = [key for key in members if isinstance(listed, list) and key in listed]
        keys = required + [key for key in members if key not in required]
        one, rest = self._lark.new_name(), self._lark.new_name()
        options = [
            f"{self._lark.add(members[key])} {rest}::set_bit({bit}) %if bit_clear({bit})"
            for bit, key in enumerate(keys)
        ]
        self._lark.define(f"{one}::_", "\n | ".join(options))
        end = f'"" %if is_ones([0:{len(required)}])' if required else '""'
        more = f"{separator} {one}::_ %if not(is_ones([0:{len(keys)}]))"
        self._lark.define(f"{rest}::_", f"{end}\n | {more}")
        return f"{one}::0x0" if required else f"({one}::0x0)?"


def _lists_its_keys(schema: Json) -> bool:
    is_closed = "properties" in schema and not schema.get("additionalProperties")
    return is_closed and len(properties_of(schema)) <= _MOST_MEMBERS


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
