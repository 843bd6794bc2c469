"""What a tool's JSON Schema allows at each place in its arguments.

References, `allOf` and unions are worked out here into plain shapes. The grammar of a call is
written from these, and the readers of untyped notations take their types from them.
"""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from hotcold.chat.patterns import holds
from hotcold.chat.values import Json, to_json
from hotcold.errors import InputError

Schemas = tuple[Any, ...]  # subschemas that all apply to one value; with none, it may be anything

TYPES = ("string", "number", "boolean", "null", "array", "object")
# Those that llguidance enforces. To JSON Schema any other, such as pydantic's `path`, is a comment.
STRING_FORMATS = (
    "date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri",
)  # fmt: skip
ANNOTATIONS = ("title", "description", "default", "examples", "$comment")  # they constrain nothing
# The keywords that hold subschemas. Drafts before 2020 also allow a list in `items`.
HOLDS_NAMED = ("properties", "patternProperties", "$defs", "definitions")
HOLDS_LIST = ("allOf", "anyOf", "oneOf", "prefixItems", "items")
HOLDS_ONE = ("items", "additionalItems", "additionalProperties")

# Unions inside an `allOf` multiply, so the work is bounded, and by the schema's length.
_FREE_STEPS, _STEPS_OF_A_CHARACTER, _MOST_STEPS = 10_000, 4, 200_000
_STEPS_OF_A_SECOND = 500_000
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
# Schemas state their types' own ranges, which the compiler cannot always take.
_HUGE, _HUGE_NUMBER = 2**31, 2**53
_LIMITS = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "integer": _BOUNDS,
    "number": _BOUNDS,
}
_TYPE_OF = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


@dataclass
class Scalar:
    type: str
    literals: list[Any] | None = None  # the only values that it allows, if it lists them
    limits: list[Json] = field(default_factory=list)  # such as {"maximum": 9}


@dataclass
class Array:
    prefix: list[Schemas]
    items: Schemas | None = None  # after the prefix; None if there can be none
    least: int = 0
    most: int | None = None
    type: str = "array"


@dataclass
class Object:
    properties: dict[str, Schemas]
    required: set[str]
    # For the keys that are not listed, by a pattern that they hold.
    patterns: dict[str, Schemas] = field(default_factory=dict)
    others: Schemas | None = None  # for any further key; None if there can be none
    least: int = 0
    most: int | None = None
    type: str = "object"


Shape = Scalar | Array | Object


class Shapes:
    """Of one tool. An object gets only the keys that it lists, unless it says otherwise.

    JSON Schema's default allows any key, and a model then invents keys until its limit.
    """

    def __init__(self, parameters: Json, longest: float = math.inf) -> None:
        """A `maxLength` above `longest` is left out."""
        self.fault = ""  # the first thing wrong with the schema; that place allows anything
        self._root, self._longest = parameters, longest
        steps = _FREE_STEPS + _STEPS_OF_A_CHARACTER * len(to_json(parameters))
        self._steps_left = min(steps, _MOST_STEPS)
        self._matching = [0.0, 0.0]  # seconds spent on patterns: of CPU time, and by the clock
        # By the identity of the subschemas, which are kept so that no other takes it.
        self._known: dict[tuple[int, ...], tuple[Schemas, list[Shape]]] = {}
        # A tool that lists no parameters has none. Further in, such an object is a dictionary.
        shapes = self._shapes((parameters, {"type": "object"}), closes_empty=True)
        self.arguments = [shape for shape in shapes if isinstance(shape, Object)]

    def of(self, schemas: Schemas) -> list[Shape]:
        """The alternatives for a value. Empty if there can be none."""
        schemas = tuple(map(self._referred_to, schemas))
        key = tuple(map(id, schemas))
        if key not in self._known:
            self._known[key] = schemas, [Scalar("null")]  # while it refers to itself, it can be
            self._known[key] = schemas, self._shapes(schemas)
        return self._known[key][1]

    def of_argument(self, key: str, among: Sequence[Object] = ()) -> list[Shape]:
        """Over these alternatives for the arguments as a whole, or else over all."""
        among = among or self.arguments
        self._count(len(among) // 16)
        values = (self._value_in(shape, key) for shape in among)
        return [shape for value in values if value is not None for shape in self.of(value)]

    def _referred_to(self, schema: Any) -> Any:
        """The target of a bare reference, so that all references to it share one result."""
        is_bare = isinstance(schema, dict) and schema.keys() - ANNOTATIONS == {"$ref"}
        target = self._target(schema["$ref"]) if is_bare else None
        return target if isinstance(target, dict) else schema

    def _target(self, reference: object) -> object:
        if isinstance(reference, str) and isinstance(own := self._root.get("$id"), str):
            reference = reference.removeprefix(own.removesuffix("#")) or "#"
        return self._anchors.get(str(reference)) or target_of(reference, self._root)

    @cached_property
    def _anchors(self) -> dict[str, Json]:
        """The definitions that have a name, by a reference to that."""
        definitions = member(self._root, "definitions", dict) | member(self._root, "$defs", dict)
        nodes = [node for node in (self._root, *definitions.values()) if isinstance(node, dict)]
        return {f"#{node['$anchor']}": node for node in nodes if "$anchor" in node}

    def _shapes(self, schemas: Schemas, closes_empty: bool = False) -> list[Shape]:
        alternatives = self._all_of(schemas, within=frozenset())
        siblings = _keys_beside_a_base(alternatives)
        shapes: list[Shape] = []
        for nodes in alternatives:
            self._count(len(siblings))
            types, literals = self._types(nodes), _literals(nodes)
            if literals is not None:
                shapes += self._of_literals(literals, types, nodes)
                continue
            for kind in types:
                if kind == "object":
                    shapes += self._object(nodes, siblings, closes_empty)
                elif kind == "array":
                    shapes += self._array(nodes)
                else:
                    limits = self._limits(kind, nodes)
                    shapes += [Scalar(kind, limits=limits)] if all(map(_can_hold, limits)) else []
        return shapes

    def _all_of(self, schemas: Iterable[Any], within: frozenset[int]) -> list[list[Json]]:
        """Each alternative is a list of nodes, of which only the plain keywords still count."""
        alternatives: list[list[Json]] = [[]]
        for schema in schemas:
            alternatives = self._both(alternatives, self._alternatives(schema, within))
        return alternatives

    def _alternatives(self, node: Any, within: frozenset[int]) -> list[list[Json]]:
        self._count()
        if node is False or id(node) in within:  # a cycle that never goes into a value
            return []
        if not isinstance(node, dict):
            return [[]]
        within |= {id(node)}
        parts = list(member(node, "allOf", list))
        if "$ref" in node:
            parts.append(target := self._target(node["$ref"]))
            if not isinstance(target, dict | bool):
                self._note(f"the $ref {to_json(node['$ref'])[:200]} leads nowhere")
        alternatives = [[node, *nodes] for nodes in self._all_of(parts, within)]
        for keyword in ("anyOf", "oneOf"):
            if branches := member(node, keyword, list):
                options = [nodes for b in branches for nodes in self._alternatives(b, within)]
                alternatives = self._both(alternatives, options)
        return alternatives

    def _both(self, left: list[list[Json]], right: list[list[Json]]) -> list[list[Json]]:
        self._count(len(right) * sum(map(len, left)) + len(left) * sum(map(len, right)))
        self._count(len(left) * len(right))
        return [first + second for first in left for second in right]

    def _types(self, nodes: list[Json]) -> list[str]:
        allowed = {*TYPES, "integer"}
        for node in nodes:
            if "type" in node:
                named = node["type"] if isinstance(node["type"], list) else [node["type"]]
                if node.get("nullable") is True:  # as OpenAPI says it
                    named = [*named, "null"]
                if any(kind not in (*TYPES, "integer") for kind in named):
                    self._note(f"{to_json(node['type'])[:200]} is no type")
                else:
                    allowed &= {*named, "integer"} if "number" in named else set(named)
        if "number" in allowed:
            allowed.discard("integer")
        return sorted(allowed)

    def _of_literals(self, literals: list[Any], types: list[str], nodes: list[Json]) -> list[Shape]:
        self._count(len(literals) // 16)
        by_type: dict[str, list[Any]] = {}
        for literal in literals:
            if isinstance(literal, float) and literal.is_integer() and abs(literal) < _HUGE:
                literal = int(literal)
            kind = type_of(literal)
            if kind in types or (kind == "integer" and "number" in types):
                by_type.setdefault(kind, []).append(literal)
        shapes: list[Shape] = []
        for value in by_type.pop("object", []):
            members = {key: ({"const": item},) for key, item in value.items()}
            shapes.append(Object(dict(members), required=set(members)))
        for value in by_type.pop("array", []):
            shapes.append(Array([({"const": item},) for item in value], least=len(value)))
        return shapes + [
            Scalar(kind, found, self._limits(kind, nodes)) for kind, found in by_type.items()
        ]

    def _array(self, nodes: list[Json]) -> list[Shape]:
        layouts = [_items(node) for node in nodes]
        items = _together(rest for _, rest in layouts)
        prefix: list[Schemas] = []
        for index in range(max((len(first) for first, _ in layouts), default=0)):
            self._count(len(layouts))
            item = _together(
                first[index] if index < len(first) else rest for first, rest in layouts
            )
            if not self.of(item):
                items = (False,)
                break
            prefix.append(item)
        least, most = _range(nodes, "minItems", "maxItems")
        goes_on = bool(self.of(items)) and (most is None or most > len(prefix))
        if (most is not None and most < least) or (least > len(prefix) and not goes_on):
            return []
        return [Array(prefix[:most], items if goes_on else None, least, most)]

    def _object(
        self, nodes: list[Json], siblings: dict[str, Schemas], closes_empty: bool
    ) -> list[Shape]:
        required = [k for node in nodes for k in member(node, "required", list) if type(k) is str]
        listed = [key for node in nodes for key in properties_of(node)]
        self._count(len(nodes) * (len(listed) + len(required)))
        properties = {key: self._listed(key, nodes) for key in (*listed, *required)}
        lists_keys = bool(listed) or (closes_empty and any("properties" in node for node in nodes))
        others = _together(node.get("additionalProperties", True) for node in nodes)
        if lists_keys and not any(map(allows_other_keys, nodes)):
            properties = properties | {k: v for k, v in siblings.items() if k not in properties}
            others = (False,)
        patterns = {
            pattern: _together([value])
            for node in nodes
            for pattern, value in member(node, "patternProperties", dict).items()
        }
        possible = {key: value for key, value in properties.items() if self.of(value)}
        if not possible.keys() >= set(required):
            return []
        least, most = _range(nodes, "minProperties", "maxProperties")
        further = others if self.of(others) else None
        return [Object(possible, set(required), patterns, others=further, least=least, most=most)]

    def _listed(self, key: str, nodes: list[Json]) -> Schemas:
        schemas = []
        for node in nodes:
            patterns = member(node, "patternProperties", dict)
            own = [value for pattern, value in patterns.items() if self._holds(key, pattern)]
            if key in properties_of(node):
                own.append(node["properties"][key])
            schemas += own or [node.get("additionalProperties", True)]
        return _together(schemas)

    def _value_in(self, shape: Object, key: str) -> Schemas | None:
        if key in shape.properties:
            return shape.properties[key]
        fitting = (value for pattern, value in shape.patterns.items() if self._holds(key, pattern))
        return next(fitting, shape.others)

    def _holds(self, key: str, pattern: str) -> bool:
        """Counts CPU time, but no more than has passed: Windows adds it 16 ms at once, to
        whatever is running then, and that is most of a small schema's steps."""
        counted, began, worked = min(self._matching), time.perf_counter(), time.thread_time()
        found = holds(key, pattern)
        self._matching[0] += time.thread_time() - worked
        self._matching[1] += time.perf_counter() - began
        self._count(int((min(self._matching) - counted) * _STEPS_OF_A_SECOND))
        return found

    def _limits(self, kind: str, nodes: list[Json]) -> list[Json]:
        limits = [
            {key: node[key] for key in _LIMITS.get(kind, ()) if key in node} for node in nodes
        ]
        for limit in limits:
            if isinstance(most := limit.get("maxLength"), int) and most > self._longest:
                del limit["maxLength"]
            for keyword in limit.keys() & _BOUNDS:
                if isinstance(limit[keyword], int | float) and abs(limit[keyword]) > _HUGE_NUMBER:
                    del limit[keyword]
        return [limit for limit in limits if limit]

    def _note(self, fault: str) -> None:
        self.fault = self.fault or fault

    def _count(self, steps: int = 1) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise InputError("the schema merges too many subschemas")


def allows_other_keys(node: Json) -> bool:
    """Whether an object has its own rule for the keys that it does not list."""
    is_stated = "additionalProperties" in node or "minProperties" in node
    return is_stated or node.get("unevaluatedProperties", False) is not False


def type_of(value: object) -> str:
    return _TYPE_OF[type(value)]


def properties_of(schema: Json) -> Json:
    properties: Json = member(schema, "properties", dict)
    return properties


def literals_of(schema: Json) -> list[Any] | None:
    """The only values that it allows, if it lists them."""
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else None


def member(node: Json, keyword: str, kind: type) -> Any:
    """A value of the wrong type counts as empty."""
    value = node.get(keyword)
    return value if isinstance(value, kind) else kind()


def target_of(reference: object, root: Json) -> object:
    """What a reference such as `#/$defs/Item` points to, or None."""
    if not (isinstance(reference, str) and reference.partition("/")[0] == "#"):
        return None
    node: object = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(node, list) and step.isdecimal() and len(step) < 10:
            node = node[int(step)] if int(step) < len(node) else None
        elif isinstance(node, dict):
            node = node.get(step.replace("~1", "/").replace("~0", "~"))
        else:
            return None
    return node


def _together(schemas: Iterable[Any]) -> Schemas:
    """Each once, and without those that allow anything, so that recursion meets itself again."""
    return tuple({id(s): s for s in schemas if s is not True and s != {}}.values())


def _keys_beside_a_base(alternatives: list[list[Json]]) -> dict[str, Schemas]:
    """Where a union only adds to an object that lists keys, one value may use several branches."""
    if len(alternatives) < 2:
        return {}
    shared = set.intersection(*({id(node) for node in nodes} for nodes in alternatives))
    if not any(id(node) in shared and "properties" in node for node in alternatives[0]):
        return {}
    distinct = _together(node for nodes in alternatives for node in nodes)
    return {key: (value,) for node in distinct for key, value in properties_of(node).items()}


def _items(node: Json) -> tuple[list[Any], Any]:
    """The schemas of an array's first items, and that of the rest."""
    if isinstance(node.get("items"), list):  # as drafts before 2020 wrote it
        return node["items"], node.get("additionalItems", True)
    return member(node, "prefixItems", list), node.get("items", True)


def _literals(nodes: list[Json]) -> list[Any] | None:
    lists = [literals for node in nodes if (literals := literals_of(node)) is not None]
    if not lists:
        return None
    others = [set(map(to_json, other)) for other in lists[1:]]  # as text, since True == 1
    return [value for value in lists[0] if all(to_json(value) in other for other in others)]


def _range(nodes: Sequence[Json], lower: str, upper: str) -> tuple[int, int | None]:
    def given(keyword: str) -> list[int]:
        return [max(node[keyword], 0) for node in nodes if type(node.get(keyword)) is int]

    most = min(given(upper), default=_HUGE)
    return max(given(lower), default=0), most if most < _HUGE else None


def _can_hold(limit: Json) -> bool:
    least, most = limit.get("minimum"), limit.get("maximum")
    return not (isinstance(least, int | float) and isinstance(most, int | float) and least > most)
