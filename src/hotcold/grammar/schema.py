"""A JSON Schema as users write it, made into a rule of a llguidance grammar."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from hotcold.chat.schemas import (
    ANNOTATIONS,
    HOLDS_LIST,
    HOLDS_NAMED,
    HOLDS_ONE,
    STRING_FORMATS,
    allows_other_keys,
    member,
    target_of,
)
from hotcold.chat.values import Json
from hotcold.errors import InputError

MOST_SUBSCHEMAS = 10_000
_MOST_MERGED = 50_000  # visits to the parts of all compositions, which can share long chains

_UNENFORCED = (
    "uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems",
    "propertyNames", "dependencies", "dependentRequired", "dependentSchemas",
    "unevaluatedProperties", "not", "if", "then", "else",
)  # fmt: skip
_NOT_REGULAR = re.compile(r"\(\?<?[=!]|\\[1-9]")  # look-around and back-references


def json_rule(schema: Mapping[str, Any], lenient: bool = False) -> str:
    """The right-hand side of a Lark rule for JSON, on one line, that follows `schema`.

    What cannot be enforced is refused by name or, if `lenient`, left to the model.
    """
    try:
        root: Json = json.loads(json.dumps(schema, allow_nan=False))  # a copy, to be changed
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"the schema is not JSON: {error}") from None
    if not isinstance(root, dict):
        raise InputError("a schema must be a JSON object")
    found = []
    for path, node in _subschemas(root):
        found.append(node)
        if len(found) > MOST_SUBSCHEMAS:
            raise InputError(f"a schema may have {MOST_SUBSCHEMAS:,} subschemas")
        for keyword in _unenforced(node):
            if not lenient:
                place = f" of {path}" if path else ""
                raise InputError(f"the schema's {keyword}{place} cannot be enforced")
            del node[keyword]
        for keyword in ANNOTATIONS:  # a grammar's memory goes by its length
            node.pop(keyword, None)
        if node.get("uniqueItems") is False:
            del node["uniqueItems"]
        if node.get("format") not in STRING_FORMATS:
            node.pop("format", None)
    _Closer(root).close(found)
    root["x-guidance"] = {
        # With free white space, a small model may write nothing else until its limit.
        "whitespace_flexible": False,
        "item_separator": ", ",
        "key_separator": ": ",
        "lenient": lenient,
    }
    return f"%json {json.dumps(root)}"


def _subschemas(root: Json) -> Iterator[tuple[str, Json]]:
    """Each with its path, such as `properties.tags.items`. References are not followed."""
    waiting: list[tuple[str, Any]] = [("", root)]
    while waiting:
        path, node = waiting.pop()
        if not isinstance(node, dict):
            continue
        yield path, node
        prefix = f"{path[-200:]}." if path else ""
        for keyword, value in node.items():
            if keyword in HOLDS_LIST and isinstance(value, list):
                waiting += [(f"{prefix}{keyword}.{i}", item) for i, item in enumerate(value)]
            elif keyword in HOLDS_NAMED and isinstance(value, dict):
                waiting += [(f"{prefix}{keyword}.{name}", item) for name, item in value.items()]
            elif keyword in HOLDS_ONE:
                waiting.append((prefix + keyword, value))


def _unenforced(node: Json) -> list[str]:
    keywords = [keyword for keyword in _UNENFORCED if node.get(keyword, False) is not False]
    if isinstance(pattern := node.get("pattern"), str) and _NOT_REGULAR.search(pattern):
        keywords.append("pattern")
    return keywords


class _Closer:
    """Allows an object only the keys that it lists, unless it says otherwise.

    JSON Schema's default allows any key, and a model then invents keys until its limit.
    """

    def __init__(self, root: Json) -> None:
        self._root, self._visits = root, 0

    def close(self, nodes: list[Json]) -> None:
        # The parts of an `allOf` describe one object together. Closed one by one, each would
        # forbid the keys of the others, so the whole is closed over the keys of all.
        parts_of = {id(node): self._parts(node) for node in nodes if _is_composed(node)}
        shared: set[int] = set()
        for parts in parts_of.values():
            shared.update(map(id, parts[1:]))
            shared.update(map(id, self._described_twice(parts)))
        whole = set(map(id, self._parts(self._root)))
        closures = [
            (node, keys)
            for node in nodes
            if id(node) not in shared
            and (keys := _listed_keys(parts_of.get(id(node), [node]))) is not None
            and (keys or id(node) in whole)  # further in, no keys stand for a dictionary
        ]
        for node, keys in closures:
            closed = {"properties": {key: {} for key in keys}, "additionalProperties": False}
            if id(node) in parts_of:
                node["allOf"] = [*member(node, "allOf", list), closed]
            else:
                node["properties"] |= {key: {} for key in keys if key not in node["properties"]}
                node["additionalProperties"] = False

    def _parts(self, node: Json) -> list[Json]:
        """`node`, then every subschema that applies to the same value."""
        parts, seen = [node], {id(node)}
        for part in parts:
            branches = [b for key in ("allOf", "anyOf", "oneOf") for b in member(part, key, list)]
            for other in (target_of(part.get("$ref"), self._root), *branches):
                self._count_visit()
                if isinstance(other, dict) and id(other) not in seen:
                    seen.add(id(other))
                    parts.append(other)
            self._count_visit(len(member(part, "properties", dict)))
            self._count_visit(len(member(part, "required", list)))
        return parts

    def _described_twice(self, parts: list[Json]) -> Iterator[Json]:
        """All that lies inside the properties that several of `parts` describe."""
        descriptions: dict[str, list[Json]] = {}
        for part in parts:
            for key, value in member(part, "properties", dict).items():
                if isinstance(value, dict):
                    descriptions.setdefault(key, []).append(value)
        for values in descriptions.values():
            if len(values) > 1:
                for _, inner in _subschemas({"allOf": values}):
                    yield from self._parts(inner)

    def _count_visit(self, count: int = 1) -> None:
        self._visits += count
        if self._visits > _MOST_MERGED:
            raise InputError("the schema merges too many subschemas")


def _is_composed(node: Json) -> bool:
    """Whether several of its keywords can each describe an object's keys."""
    others = [keyword for keyword in ("properties", "$ref", "anyOf", "oneOf") if keyword in node]
    return len(member(node, "allOf", list)) + len(others) > 1


def _listed_keys(parts: list[Json]) -> list[str] | None:
    """None if the object lists no properties, as a dictionary does, or has its own rule."""
    if not any(isinstance(part.get("properties"), dict) for part in parts):
        return None
    if any(map(allows_other_keys, parts)):
        return None
    if len(parts) > 1 and any("patternProperties" in part for part in parts):
        return None
    keys = [key for part in parts for key in member(part, "properties", dict)]
    keys += [key for part in parts for key in member(part, "required", list)]
    return [key for key in keys if isinstance(key, str)]
