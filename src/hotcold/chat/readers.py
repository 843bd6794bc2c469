"""Readers of calls that are written in JSON or in Python. `body.py` says what a reader is."""

import ast
import json
import re

from hotcold.chat.body import Body, Reading
from hotcold.chat.tools import NAME, ToolCall
from hotcold.chat.values import DEEPEST

JSON = json.JSONDecoder(strict=False)  # models put raw line ends in strings

_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False)
_NAME = re.compile(NAME)


def make_call(name: object, arguments: object) -> ToolCall:
    if isinstance(arguments, str):  # some models copy the API's own double encoding
        arguments = json.loads(arguments)
    if not (isinstance(name, str) and _NAME.fullmatch(name) and isinstance(arguments, dict)):
        raise ValueError("not a tool call")
    check_sendable(arguments)
    return ToolCall(name, arguments)


def check_sendable(value: object) -> None:
    """That it can be written as JSON in UTF-8. Its size is for `max_tokens` alone to bound."""
    _ENCODER.encode(value).encode()
    level = [value]
    for _ in range(DEEPEST + 1):
        inner = [item for item in level if isinstance(item, dict | list)]
        if not inner:
            return
        level = [v for item in inner for v in (item.values() if isinstance(item, dict) else item)]
    raise ValueError("nested too deeply")


def read_json_calls(body: Body) -> Reading:
    """`{"name": ..., "arguments": {...}}`, or a list of those."""
    yield from body.skip_value()
    value = JSON.decode(body.text(0, body.place))
    calls = []
    for entry in value if isinstance(value, list) else [value]:
        match entry:
            case {"name": name, "arguments": arguments} | {"name": name, "parameters": arguments}:
                calls.append(make_call(name, arguments))
            case {"name": str(name)} if name in body.signatures:
                calls.append(make_call(name, {}))
            case _:
                raise ValueError("not a tool call")
    return calls, body.place


def read_json_arguments(body: Body) -> Reading:
    """`{...}`, after a marker that names the tool."""
    yield from body.skip_value()
    return [make_call(body.captured["name"], JSON.decode(body.text(0, body.place)))], body.place


def read_python_calls(body: Body) -> Reading:
    """`[name(key="text"), other()]`."""
    yield from body.skip_value(python=True)
    return python_calls(body.text(0, body.place)), body.place


def python_calls(text: str) -> list[ToolCall]:
    """The text is parsed, and never run."""
    try:
        tree = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, MemoryError):  # Python's parser reports deep nesting as the latter
        raise ValueError("not Python") from None
    if not isinstance(tree, ast.List):
        raise ValueError("not a list of calls")
    calls = []
    for node in tree.elts:
        if not isinstance(node, ast.Call) or node.args or not all(k.arg for k in node.keywords):
            raise ValueError("not a call with named arguments")
        try:
            arguments = {given.arg: ast.literal_eval(given.value) for given in node.keywords}
            as_json = _ENCODER.encode(arguments)  # a tuple becomes a list, and a set an error
        except TypeError as error:
            raise ValueError(error) from None
        calls.append(make_call(ast.unparse(node.func), as_json))
    return calls
