"""Readers for the ways in which models write tool calls.

Each takes the text after a call's opening marker, and returns the calls and the length of their
text. It returns None while more text could complete them, and raises ValueError if none could.
"""

import ast
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from hotcold.chat.schemas import properties_of, types_of
from hotcold.chat.tools import NAME, ToolCall
from hotcold.chat.values import DEEPEST, Json, checked_json


class Body(NamedTuple):
    text: str
    captured: Mapping[str, str]  # the named groups of the opening pattern, such as `name`
    schemas: Mapping[str, Json]  # of each tool's arguments, by its name
    ended: bool  # the model has ended its turn, so a missing closing tag can be forgiven


Reading = tuple[list[ToolCall], int] | None
Reader = Callable[[Body], Reading]

GEMMA_QUOTE = '<|"|>'

_JSON = json.JSONDecoder(strict=False)  # models put raw line ends in strings
_SPACE = re.compile(r"\s*")
_XML_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?")
_XML_FUNCTION_END = re.compile(r"\s*</function>")
_XML_VALUE_END = re.compile(
    r"\n?</parameter>(?=\s*(?:<parameter=|</function>))|\n(?=<parameter=(?P<next>[^>\n]+)>\n)"
)
_GEMMA_KEY = re.compile(r"([^:{}\[\],]+):")
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
_JSON_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def make_call(name: object, arguments: object) -> ToolCall:
    if isinstance(arguments, str):  # some models copy the API's own double encoding
        arguments = json.loads(arguments)
    if not (isinstance(name, str) and re.fullmatch(NAME, name) and isinstance(arguments, dict)):
        raise ValueError("not a tool call")
    return ToolCall(name, checked_json(arguments, "the arguments"))


def read_json_calls(body: Body) -> Reading:
    """`{"name": ..., "arguments": {...}}`, or a list of those."""
    if (found := _json_at(body.text, 0)) is None:
        return None
    value, end = found
    calls = []
    for entry in value if isinstance(value, list) else [value]:
        match entry:
            case {"name": name, "arguments": arguments} | {"name": name, "parameters": arguments}:
                calls.append(make_call(name, arguments))
            case {"name": str(name)} if name in body.schemas:
                calls.append(make_call(name, {}))
            case _:
                raise ValueError("not a tool call")
    return calls, end


def read_json_arguments(body: Body) -> Reading:
    """`{...}`, after a marker that names the tool."""
    if (found := _json_at(body.text, 0)) is None:
        return None
    return [make_call(body.captured["name"], found[0])], found[1]


def read_xml_parameters(body: Body) -> Reading:
    """`<parameter=KEY>VALUE</parameter>...</function>`. Only the schema tells 1 from "1"."""
    text, name = body.text, body.captured["name"]
    schema = body.schemas.get(name, {})
    values: dict[str, str] = {}
    at = 0
    while not (end := _XML_FUNCTION_END.match(text, at)):
        if not (parameter := _XML_PARAMETER.match(text, at)):
            return None
        key, start = parameter[1], parameter.end()
        # A model may leave out a closing tag. A value may also quote one of these tags.
        unseen = properties_of(schema).keys() - {*values, key}
        stops = _XML_VALUE_END.finditer(text, start)
        stop = next((s for s in stops if s["next"] is None or s["next"] in unseen), None)
        if stop:
            values[key], at = text[start : stop.start()], stop.end()
        elif body.ended and (at := text.rfind("</function>", start)) >= 0:
            values[key] = text[start:at].removesuffix("\n")
        else:
            return None
    return [make_call(name, typed_arguments(values, schema))], end.end()


def typed_arguments(values: Mapping[str, Any], schema: Json) -> Json:
    """Reads each string as the type that `schema` gives it. One that does not fit stays text."""
    arguments = dict(values)
    for key, text in values.items():
        if not isinstance(text, str):
            continue
        types = types_of(properties_of(schema).get(key), schema)
        with suppress(ValueError, RecursionError):
            word = text.strip().lower()
            value = _CONSTANTS[word] if word in _CONSTANTS else _JSON.decode(text)
            fitting = _JSON_TYPES.get(type(value), set())
            if fitting & types or (fitting and not types):
                arguments[key] = checked_json(value, key)
    return arguments


def read_gemma_arguments(body: Body) -> Reading:
    """`{key:<|"|>text<|"|>,other:[1,2]}`: JSON with bare keys and a token for its quotes."""
    if (found := relaxed_json_at(body.text, 0, [(GEMMA_QUOTE, GEMMA_QUOTE)])) is None:
        return None
    return [make_call(body.captured["name"], found[0])], found[1]


def relaxed_json_at(
    text: str, at: int, quotes: Sequence[Sequence[str]], depth: int = 0
) -> tuple[Any, int] | None:
    """A value and its end. Keys may be bare, and a pair of `quotes` holds text with no escapes."""
    if depth > DEEPEST:
        raise ValueError("nested too deeply")
    at = _skip_space(text, at)
    for opening, closing in quotes:
        if text.startswith(opening, at):
            start = at + len(opening)
            end = text.find(closing, start)
            return None if end < 0 else (text[start:end], end + len(closing))
    if not text.startswith(("{", "["), at):
        return (None, at + 4) if text.startswith("None", at) else _json_at(text, at)
    is_object = text[at] == "{"
    keys, items = [], []
    at = _skip_space(text, at + 1)
    while not text.startswith("}" if is_object else "]", at):
        if is_object:
            if (key := _relaxed_key_at(text, at, quotes)) is None:
                return None
            keys.append(key[0])
            at = key[1]
        if (item := relaxed_json_at(text, at, quotes, depth + 1)) is None:
            return None
        items.append(item[0])
        at = _skip_space(text, item[1])
        if text.startswith(",", at):
            at = _skip_space(text, at + 1)
    return dict(zip(keys, items, strict=True)) if is_object else items, at + 1


def _relaxed_key_at(text: str, at: int, quotes: Sequence[Sequence[str]]) -> tuple[str, int] | None:
    """A key, and the place after its colon."""
    if not text.startswith(('"', *(opening for opening, _ in quotes)), at):
        bare = _GEMMA_KEY.match(text, at)
        return (bare[1].strip(), bare.end()) if bare else None
    if (quoted := relaxed_json_at(text, at, quotes)) is None:
        return None
    colon = _skip_space(text, quoted[1])
    return (quoted[0], colon + 1) if text.startswith(":", colon) else None


def read_python_calls(body: Body) -> Reading:
    """`[name(key="text"), other()]`. The text is parsed, and never run."""
    end = body.text.rfind("]") + 1
    try:
        tree = ast.parse(body.text[:end].strip(), mode="eval").body
    except (SyntaxError, MemoryError):  # Python's parser reports deep nesting as the latter
        return None
    if not isinstance(tree, ast.List):
        raise ValueError("not a list of calls")
    calls = []
    for node in tree.elts:
        if not isinstance(node, ast.Call) or node.args:
            raise ValueError("not a call with named arguments")
        try:
            arguments = {given.arg: ast.literal_eval(given.value) for given in node.keywords}
        except TypeError as error:
            raise ValueError(error) from None
        calls.append(make_call(ast.unparse(node.func), arguments))
    return calls, end


def _json_at(text: str, at: int) -> tuple[Any, int] | None:
    try:
        return _JSON.raw_decode(text, _skip_space(text, at))
    except json.JSONDecodeError:
        return None


def _skip_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at
