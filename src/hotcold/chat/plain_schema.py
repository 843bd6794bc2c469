"""A JSON Schema in the few keywords that every chat template prints, as far as it can be."""

from collections.abc import Callable
from typing import Any

from hotcold.chat.schemas import HOLDS_LIST, HOLDS_NAMED, HOLDS_ONE, literals_of, target_of
from hotcold.chat.values import Json, to_json

_DEFINITIONS = ("$defs", "definitions")
_GROWTH = 4  # times its own length, which spelling out its references may add to a schema
_DEEPEST = 24  # subschemas, beyond which references stay


def plain_schema(root: Json) -> Json:
    """It is only for the model to read. `nullable` is OpenAPI's, which templates know."""
    definitions = {key: root[key] for key in _DEFINITIONS if key in root}
    spelling = _Spelling(root)
    plain = spelling.spell({key: root[key] for key in root if key not in definitions}, ("#",), 0)
    return {"type": "object"} | plain | (definitions if spelling.left_references else {})


def map_subschemas(schema: Json, change: Callable[[Json], Json]) -> Json:
    """A copy, with each subschema that lies directly in it changed."""

    def changed(value: Any) -> Any:
        return change(value) if isinstance(value, dict) else value

    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in HOLDS_NAMED and isinstance(value, dict):
            copy[keyword] = {name: changed(inner) for name, inner in value.items()}
        elif keyword in HOLDS_LIST and isinstance(value, list):
            copy[keyword] = list(map(changed, value))
        elif keyword in HOLDS_ONE:
            copy[keyword] = changed(value)
    return copy


class _Spelling:
    def __init__(self, root: Json) -> None:
        self._root, self._room = root, _GROWTH * len(to_json(root))
        self.left_references = False

    def spell(self, schema: Json, within: tuple[str, ...], depth: int) -> Json:
        """`within` holds the references that led here, so that a cycle is not followed."""
        if isinstance(reference := schema.get("$ref"), str):
            target = target_of(reference, self._root)
            may_follow = reference not in within and self._room > 0 and depth < _DEEPEST
            if may_follow and isinstance(target, dict):
                self._room -= len(to_json(target))
                spelled = target | _without(schema, "$ref")
                return self.spell(spelled, (*within, reference), depth + 1)
            self.left_references = True
        schema = map_subschemas(schema, lambda inner: self.spell(inner, within, depth + 1))
        if schema.get("type") == "object":  # or Gemma's template takes its keywords for properties
            schema.setdefault("properties", {})
        return _with_listed_words(_without_needless_union(schema))


def _without_needless_union(schema: Json) -> Json:
    """Most unions are one type or null, or a choice of constants."""
    match schema:
        case {"type": ["null", kind] | [kind, "null"]}:
            return schema | {"type": kind, "nullable": True}
        case {"allOf": [dict(only)]} if "properties" not in schema:
            return only | _without(schema, "allOf")
    keyword = "anyOf" if "anyOf" in schema else "oneOf"
    options = schema.get(keyword)
    if not (isinstance(options, list) and all(isinstance(option, dict) for option in options)):
        return schema
    others = [option for option in options if option.get("type") != "null"]
    rest = _without(schema, keyword) | ({"nullable": True} if len(others) < len(options) else {})
    if len(others) == 1 and "properties" not in schema:
        return dict(others[0] | rest)
    if others and all(literals_of(option) and "description" not in option for option in others):
        return rest | {"enum": [value for option in others for value in literals_of(option) or ()]}
    return schema


def _with_listed_words(schema: Json) -> Json:
    """Templates print the values that are allowed only as the `enum` of a string."""
    literals = literals_of(schema)
    if literals and all(isinstance(value, str) for value in literals):
        return _without(schema, "const") | {"type": "string", "enum": literals}
    return schema


def _without(schema: Json, keyword: str) -> Json:
    return {key: value for key, value in schema.items() if key != keyword}
