"""A model's own description of its replies: the `response_template` of transformers."""

import json
import re
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import regex

from hotcold.chat import readers
from hotcold.chat.formats import Thinking
from hotcold.chat.parser import Rule
from hotcold.chat.values import Json
from hotcold.errors import ModelError
from hotcold.text.settings import CONFIG, one_line

_REASONING_FIELDS = ("thinking", "reasoning", "reasoning_content")
_CALL_CONTENTS = ("json", "xml-inline", "kv-lines", "python-call-list")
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
    except (AttributeError, LookupError, TypeError, ValueError, regex.error) as error:
        reason = one_line(error)
        raise ModelError(f"the response_template in {CONFIG} cannot be used: {reason}") from None
    return found


def _add_region(found: ResponseTemplate, name: str, region: Json) -> None:
    opener, closer = _pattern(region, "open"), _pattern(region, "close")
    grows = "open_pattern" in region
    if name in _REASONING_FIELDS and opener and closer:
        if isinstance(region.get("open"), str) and isinstance(region.get("close"), str):
            found.thinking = Thinking(region["open"], region["close"])
        else:
            found.asides.append(Rule("reasoning", opener, closer, grows=grows))
    elif name == "tool_calls" and opener and region.get("content") in _CALL_CONTENTS:
        read = partial(_read_calls, region, closer)
        found.calls.append(Rule("call", opener, read=read, grows=grows))
    elif name == "content":
        found.asides += [Rule("marker", pattern) for pattern in (opener, closer) if pattern]


def _pattern(region: Json, key: str) -> str:
    if f"{key}_pattern" in region:
        return str(regex.compile(region[f"{key}_pattern"]).pattern)
    texts = region.get(key, [])
    texts = [texts] if isinstance(texts, str) else sorted(texts, key=len, reverse=True)
    return "|".join(map(re.escape, texts))


def _read_calls(region: Json, closer: str, body: readers.Body) -> readers.Reading:
    """Tries each closing marker in turn, since an argument may quote one."""
    closings = regex.finditer(closer or "(?!)", body.text, regex.DOTALL)
    spans = [closing.span() for closing in closings]
    if body.ended:
        spans.append((len(body.text), len(body.text)))
    for start, end in spans:
        try:
            entries = _transformed(region, _content(region, body.text[:start]), body)
            functions = [entry.get("function", entry) for entry in entries]
            calls = [readers.make_call(f["name"], _arguments(f, region, body)) for f in functions]
        except (AttributeError, LookupError, TypeError, ValueError, regex.error):
            continue
        return calls, end
    return None


def _content(region: Json, text: str) -> Any:
    options = region.get("content_args", {})
    if region["content"] == "xml-inline":
        tags = regex.finditer(options["tag_pattern"], text, regex.DOTALL)
        return {tag["key"]: tag["value"] for tag in tags}
    if region["content"] == "kv-lines":
        lines = text.split(options.get("line_sep", "\n"))
        pairs = [line.partition(options.get("kv_sep", ":")) for line in lines]
        return {key.strip(): value.strip() for key, separator, value in pairs if separator}
    if region["content"] == "python-call-list":
        if reading := readers.read_python_calls(readers.Body(text, {}, {}, ended=True)):
            return [{"name": call.name, "arguments": call.arguments} for call in reading[0]]
    elif not options.get("unquoted_keys") and not options.get("string_delims"):
        return json.loads(text, strict=False)
    elif value := readers.relaxed_json_at(text, 0, options.get("string_delims", [])):
        return value[0]
    raise ValueError("incomplete")


def _transformed(region: Json, content: Any, body: readers.Body) -> list[Any]:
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


def _arguments(function: Json, region: Json, body: readers.Body) -> Any:
    arguments = function.get("arguments", {})
    if region["content"] in ("xml-inline", "kv-lines"):
        return readers.typed_arguments(arguments, body.schemas.get(function["name"], {}))
    return arguments
