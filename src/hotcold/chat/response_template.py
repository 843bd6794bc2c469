"""A model's own description of its replies: the `response_template` of transformers."""

import json
import re
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import regex

from hotcold.chat.body import Body, Reading, Waiting
from hotcold.chat.formats import Thinking
from hotcold.chat.parser import Rule
from hotcold.chat.patterns import ModelPattern, is_small
from hotcold.chat.readers import make_call, python_calls
from hotcold.chat.relaxed_json import Quotes, RelaxedJson, skip_to_end
from hotcold.chat.typed_text import typed
from hotcold.chat.values import Json
from hotcold.errors import ModelError
from hotcold.text.settings import CONFIG, one_line

_REASONING_FIELDS = ("thinking", "reasoning", "reasoning_content")
_CALL_CONTENTS = ("json", "xml-inline", "kv-lines", "python-call-list")
_LONGEST_CLOSER = 128  # characters
_PLACEHOLDER = re.compile(r"\{([\w.]+)\}")


@dataclass
class ResponseTemplate:
    thinking: Thinking | None = None  # if its markers are plain text
    asides: list[Rule] = field(default_factory=list)
    calls: list[Rule] = field(default_factory=list)


def read_response_template(spec: Any) -> ResponseTemplate:
    found = ResponseTemplate()
    if spec is None:
        return found
    try:
        if spec.get("version", 1) != 1:
            raise ValueError(f"only version 1 is supported, not {spec['version']}")
        for name, region in spec["fields"].items():
            _add_region(found, name, region)
    except (
        AttributeError,
        LookupError,
        TypeError,
        ValueError,
        RecursionError,
        regex.error,
    ) as error:
        reason = one_line(error)
        raise ModelError(f"the response_template in {CONFIG} cannot be used: {reason}") from None
    return found


def _add_region(found: ResponseTemplate, name: str, region: Json) -> None:
    opener, closer = _pattern(region, "open"), _pattern(region, "close")
    rule, grows = partial(Rule, of_model=True), "open_pattern" in region
    if name in _REASONING_FIELDS and opener and closer:
        if isinstance(region.get("open"), str) and isinstance(region.get("close"), str):
            found.thinking = Thinking(region["open"], region["close"])
        else:
            found.asides.append(rule("reasoning", opener, closer, grows=grows))
    elif name == "tool_calls" and opener and region.get("content") in _CALL_CONTENTS:
        if not all(isinstance(q, str) and q for pair in _quotes(region).items() for q in pair):
            raise ValueError("string_delims must be pairs of texts")
        _checked(region.get("content_args", {}).get("tag_pattern", ""))
        read = partial(_read_calls, region, closer)
        found.calls.append(rule("call", opener, read=read, grows=grows))
    elif name == "content":
        found.asides += [rule("marker", pattern) for pattern in (opener, closer) if pattern]


def _pattern(region: Json, key: str) -> str:
    if f"{key}_pattern" in region:
        return _checked(region[f"{key}_pattern"])
    texts = region.get(key, [])
    texts = [texts] if isinstance(texts, str) else sorted(texts, key=len, reverse=True)
    return "|".join(map(re.escape, texts))


def _checked(pattern: str) -> str:
    if not is_small(pattern):
        raise ValueError("a pattern is too large")
    return str(regex.compile(pattern).pattern)


def _read_calls(region: Json, closer: str, body: Body) -> Reading:
    try:
        closing = yield from _skip_content(region, closer or "(?!)", body)
        end = body.place
    except EOFError:
        if not body.ended:
            raise
        closing, end = "", body.length
    try:
        content = _content(region, body.text(0, end - len(closing)), body)
        functions = [entry.get("function", entry) for entry in _transformed(region, content, body)]
        return [make_call(f["name"], _arguments(f, region, body)) for f in functions], end
    except (AttributeError, LookupError, TypeError, regex.error) as error:
        raise ValueError(error) from None


def _skip_content(region: Json, closer: str, body: Body) -> Waiting[str]:
    """Goes past the closing marker, and returns it. One inside a string is only text."""
    quotes = _quotes(region)
    if region["content"] in ("json", "python-call-list") and not quotes:
        yield from body.skip_value(python=region["content"] != "json")
    signs = ModelPattern("|".join([*map(re.escape, quotes), closer]))
    return (yield from skip_to_end(body, signs, quotes, _LONGEST_CLOSER))


def _quotes(region: Json) -> Quotes:
    return dict(region.get("content_args", {}).get("string_delims") or ())


def _content(region: Json, text: str, body: Body) -> Any:
    options = region.get("content_args", {})
    if region["content"] == "xml-inline":
        tags = ModelPattern(options["tag_pattern"]).all_in(text)
        return {tag["key"]: tag["value"] for tag in tags}
    if region["content"] == "kv-lines":
        lines = text.split(options.get("line_sep", "\n"))
        pairs = [line.partition(options.get("kv_sep", ":")) for line in lines]
        return {key.strip(): value.strip() for key, separator, value in pairs if separator}
    if region["content"] == "python-call-list":
        return [{"name": call.name, "arguments": call.arguments} for call in python_calls(text)]
    if not options.get("unquoted_keys") and not _quotes(region):
        return json.loads(text, strict=False)
    start = len(text) - len(text.lstrip())
    return RelaxedJson(text, _quotes(region), body.controls).value_at(start)[0]


def _transformed(region: Json, content: Any, body: Body) -> list[Any]:
    shape = region.get("transform", "{content}")
    if region.get("transform_each"):
        return [_fill(shape, {**body.captured, **item}) for item in content]
    filled = _fill(shape, {**body.captured, "content": content})
    return filled if isinstance(filled, list) else [filled]


def _fill(shape: Any, values: Json) -> Any:
    """Replaces each string such as "{content.name}" by that value."""
    if isinstance(shape, dict):
        return {key: _fill(item, values) for key, item in shape.items()}
    if isinstance(shape, list):
        return [_fill(item, values) for item in shape]
    if not (isinstance(shape, str) and (placeholder := _PLACEHOLDER.fullmatch(shape))):
        return shape
    value: Any = values
    for step in placeholder[1].split("."):
        value = value[step]
    return value


def _arguments(function: Json, region: Json, body: Body) -> Any:
    arguments = function.get("arguments", {})
    if region["content"] in ("xml-inline", "kv-lines"):
        shapes = body.signatures.shapes(function["name"])
        return {
            key: typed(value, shapes.of_argument(key)) if isinstance(value, str) else value
            for key, value in arguments.items()
        }
    return arguments
