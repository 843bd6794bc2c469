"""Fits a tool to a chat template that prints only some of a JSON Schema.

Most templates print a tool as JSON. Those of Gemma 4 and gpt-oss have notations of their own, which
leave out references, unions and more, and break on some schemas. The grammar still holds a call to
the whole schema, so the model must be shown all of it.
"""

import hashlib
import re
from functools import cached_property

from hotcold.chat import probes
from hotcold.chat.plain_schema import map_subschemas, plain_schema
from hotcold.chat.schemas import HOLDS_LIST, literals_of, member, properties_of
from hotcold.chat.tools import Tool
from hotcold.chat.values import Json, to_json
from hotcold.chat.writer import Writer

# The model must know these. A template that prints one prints whatever value it has.
_TAGGED = (
    "description", "$ref", "const", "pattern", "format", "minimum", "maximum", "exclusiveMinimum",
    "exclusiveMaximum", "multipleOf", "minLength", "maxLength", "minItems", "maxItems",
)  # fmt: skip
# A template may mistake a property of such a name for the keyword, and drop it.
_KEYWORDS = ("description", "type", "properties", "required", "nullable", "items", "enum")
_TAG = re.compile(r"probe_\d+_")
_MOST_REMEMBERED = 2048  # schemas; an agent sends the same tools with every request

Hidden = list[int] | None  # the numbers of the `_parts` that are not printed; None if it breaks


class Declarations:
    """Threads can share it."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._hidden: dict[bytes, Hidden] = {}  # by a schema's digest

    def fit(self, tool: Tool) -> Json:
        """As the template takes it. What that would leave out stands in the description."""
        if self._prints_any_schema:
            return tool.to_dict()
        schema = plain_schema(tool.parameters)
        parts = _parts(schema)
        if (hidden := self._remembered(schema)) is None:
            schema = _outline(schema)
        else:
            parts = [parts[number] for number in hidden]
        lines = [f"{label}: {to_json(part)}" for label, part in parts if part]
        description = "\n".join(filter(None, [tool.description, *lines]))
        return Tool(tool.name, description, schema).to_dict()

    @cached_property
    def _prints_any_schema(self) -> bool:
        inner = {"type": "object", "properties": {"type": {"const": 1}}}
        properties = {"a": {"anyOf": [inner, {"$ref": "#/$defs/b"}]}}
        schema = {"type": "object", "properties": properties, "$defs": {"b": inner}}
        return not self._writer.takes_tools or self._find_hidden(schema) == []

    def _remembered(self, schema: Json) -> Hidden:
        if len(self._hidden) >= _MOST_REMEMBERED:
            self._hidden = {}
        known, digest = self._hidden, hashlib.sha256(to_json(schema).encode()).digest()
        if digest not in known:
            known[digest] = self._find_hidden(schema)
        return known[digest]

    def _find_hidden(self, schema: Json) -> Hidden:
        """Each word that matters is replaced by a tag, which is then sought in the prompt."""
        if not self._print(schema):
            return None
        tagger = _Tagger()
        properties: Json = {}
        for name, inner in properties_of(schema).items():
            properties |= tagger.tag_property(name, inner)
            tagger.end_part()
        tagged = tagger.tag(_rest_of(schema)) | {"type": "object", "properties": properties}
        tagger.end_part()
        printed = set(_TAG.findall(self._print(tagged)))
        return [number for number, tags in enumerate(tagger.parts) if not tags <= printed]

    def _print(self, schema: Json) -> str:
        tools = [Tool(probes.TOOL_NAME, "A tool", schema).to_dict()]
        return probes.attempt(self._writer.render, [probes.user()], tools, {})


class _Tagger:
    """Copies schemas with tags for their names, descriptions, listed values and limits."""

    def __init__(self) -> None:
        self.parts: list[set[str]] = []  # the tags in each
        self._tags: set[str] = set()
        self._count = 0

    def end_part(self) -> None:
        self.parts.append(self._tags)
        self._tags = set()

    def tag_property(self, name: str, schema: object) -> Json:
        inner = self.tag(schema) if isinstance(schema, dict) else {}
        return {name: self._described(inner)} if name in _KEYWORDS else {self._new(): inner}

    def tag(self, schema: Json) -> Json:
        tagged = map_subschemas({k: v for k, v in schema.items() if k != "properties"}, self.tag)
        if "properties" in schema:
            named = (self.tag_property(*pair) for pair in properties_of(schema).items())
            tagged["properties"] = {name: inner for one in named for name, inner in one.items()}
        for keyword in HOLDS_LIST:
            if isinstance(options := tagged.get(keyword), list):
                tagged[keyword] = [self._described(o) for o in options if isinstance(o, dict)]
        tagged |= {key: self._new() for key in _TAGGED if key in schema}
        if isinstance(values := tagged.get("additionalProperties"), dict) and values:
            tagged["additionalProperties"] = self._described(values)
        if "enum" in schema and literals_of(schema):
            tagged["enum"] = [self._new()]
        return tagged

    def _described(self, tagged: Json) -> Json:
        return tagged if tagged.get("description") else tagged | {"description": self._new()}

    def _new(self) -> str:
        self._count += 1
        self._tags.add(tag := f"probe_{self._count}_")
        return tag


def _parts(schema: Json) -> list[tuple[str, object]]:
    """Each parameter, and then all else, with the words that introduce it in a description."""
    parts: list[tuple[str, object]] = []
    for name, part in properties_of(schema).items():
        if isinstance(part, dict) and name not in _KEYWORDS:  # so its description is printed
            part = {keyword: value for keyword, value in part.items() if keyword != "description"}
        parts.append((f"The JSON Schema of {name}", part))
    return [*parts, ("The JSON Schema of the arguments also has", _rest_of(schema))]


def _rest_of(schema: Json) -> Json:
    shown = ("type", "properties", "required", "title", "description", "$schema")
    return {key: value for key, value in schema.items() if key not in shown}


def _outline(schema: Json) -> Json:
    """Only the parameters' names, simple types and descriptions, on which no template breaks."""
    properties = {}
    for name, part in properties_of(schema).items():
        given = part if isinstance(part, dict) else {}
        properties[name] = {
            k: given[k] for k in ("type", "description") if type(given.get(k)) is str
        }
    listed = {name for name in member(schema, "required", list) if isinstance(name, str)}
    required = [name for name in properties if name in listed]
    return {"type": "object", "properties": properties, "required": required}
