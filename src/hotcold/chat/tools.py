"""The tools that a request offers, and the calls that a reply makes. hotcold runs none of them."""

import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hotcold.chat.values import Json, checked_json, to_json
from hotcold.errors import InputError

MOST_TOOLS = 512
NAME = r"[\w.:/-]{1,128}"

_CHOICES = '"auto", "none", "required" or {"type": "function", "function": {"name": ...}}'
FREE_TEXT = "input"  # the one parameter of a custom tool, which takes text in place of JSON


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Json
    id: str = field(default_factory=lambda: f"call_{uuid.uuid4().hex[:24]}")

    def to_dict(self) -> Json:
        """In OpenAI's shape, where the arguments are a string of JSON."""
        function = {"name": self.name, "arguments": to_json(self.arguments)}
        return {"id": self.id, "type": "function", "function": function}

    @property
    def free_text(self) -> str:
        """Of a custom tool's call. Where no grammar holds a model, it may misname the parameter."""
        match self.arguments.get(FREE_TEXT), list(self.arguments.values()):
            case (str(text), _) | (None, [str(text)]):
                return text
        return to_json(self.arguments)


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Json  # the JSON Schema of its arguments
    strict: bool = False  # whether a schema that cannot be enforced is an error
    custom: bool = False  # whether its client takes a call as the bare text of `FREE_TEXT`

    def to_dict(self) -> Json:
        """As chat templates take it."""
        function = {
            "name": self.name,
            "description": self.description,
            "parameters": self.parameters,
        }
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class Tools:
    offered: tuple[Tool, ...] = ()  # described by the template
    allowed: tuple[Tool, ...] = ()  # for this reply to call; the history describes any not offered
    required: bool = False
    parallel: bool = True


def read_tools(tools: object, choice: object = "auto", parallel: bool = True) -> Tools:
    """From OpenAI's `tools`, `tool_choice` and `parallel_tool_calls`."""
    if not isinstance(tools, list | tuple | None):
        raise InputError("tools must be a list")
    if len(tools or ()) > MOST_TOOLS:
        raise InputError(f"a request may offer {MOST_TOOLS} tools")
    entries = checked_json(tools or (), "tools")
    offered = [_read_entry(entry, f"tools[{index}]") for index, entry in enumerate(entries)]
    return choose_tools(offered, choice, parallel)


def choose_tools(
    offered: Sequence[Tool], choice: object, parallel: bool, loaded: Sequence[Tool] = ()
) -> Tools:
    """`loaded` are described in the history, so that loading one leaves the prompt's beginning."""
    if not isinstance(parallel, bool):
        raise InputError("parallel_tool_calls must be true or false")
    by_name: dict[str, Tool] = {}
    for tool in offered:
        if by_name.setdefault(tool.name, tool) is not tool:
            raise InputError(f"two tools are named {tool.name}")
    by_name |= {tool.name: tool for tool in loaded}
    known = tuple(by_name.values())
    allowed: tuple[Tool, ...]
    match choice:
        case "none":  # the tools stay in the prompt, which is then still found in the cache
            allowed, required = (), False
        case None | "auto" | "required":
            allowed, required = known, choice == "required"
        case {"type": "function" | "custom"}:
            allowed, required, parallel = (_chosen(choice, by_name),), True, False
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*entries]}}:
            names = {_chosen(entry, by_name).name for entry in entries}
            allowed, required = tuple(t for t in known if t.name in names), mode == "required"
        case _:
            raise InputError(f"tool_choice must be {_CHOICES}")
    if required and not allowed:
        raise InputError("tool_choice requires a call, but there are no tools")
    # A template that is offered no tools does not say how to call one.
    return Tools(tuple(offered) or known, allowed, required, parallel)


def read_function(function: Mapping[str, Any], place: str) -> Tool:
    """From its `name`, `description`, `parameters` and `strict`."""
    name, description = _name_and_description(function, place)
    parameters = _object_schema(function.get("parameters"), f"{name}, in {place},")
    return Tool(name, description, parameters, strict=function.get("strict") is True)


def read_custom(custom: Mapping[str, Any], place: str) -> Tool:
    """Models learn to call only functions, so a tool that takes free text is shown as one."""
    name, description = _name_and_description(custom, place)
    match custom.get("format"):
        case None | {"type": "text"}:
            pass
        case {"definition": str(grammar), "syntax": str(syntax)} | {
            "grammar": {"definition": str(grammar), "syntax": str(syntax)}
        }:
            description += f"\n\nThe text in `{FREE_TEXT}` must match this {syntax} grammar:\n"
            description += grammar
        case _:
            raise InputError(f"the format of {place} must be text, or a grammar with its syntax")
    text = {"type": "string", "description": "The tool's whole input, as plain text"}
    parameters = {"type": "object", "properties": {FREE_TEXT: text}, "required": [FREE_TEXT]}
    return Tool(name, description.lstrip(), parameters, custom=True)


def _read_entry(entry: object, place: str) -> Tool:
    match entry:
        case {"type": "custom", "custom": dict(custom)}:
            return read_custom(custom, place)
        case {"type": str(kind)} if kind not in ("function", "custom"):
            raise InputError(f"{place} is of type {kind}, and only functions are supported")
        case {"function": {"name": str()} as function}:
            return read_function(function, place)
    raise InputError(f'{place} must look like {{"type": "function", "function": {{"name": ...}}}}')


def _name_and_description(tool: Mapping[str, Any], place: str) -> tuple[str, str]:
    name, description = tool.get("name"), tool.get("description") or ""
    if not (isinstance(name, str) and re.fullmatch(NAME, name)):
        raise InputError(f"the name of {place} must be 1 to 128 letters, digits or any of _-.:/")
    if not isinstance(description, str):
        raise InputError(f"the description of {name}, in {place}, must be a string")
    return name, description


def _object_schema(parameters: object, owner: str) -> Json:
    """Without what some clients write for nothing: null, or a list in place of an empty object."""
    if not parameters or parameters is True:
        return {"type": "object", "properties": {}}
    if isinstance(parameters, dict):
        schema = {key: value for key, value in parameters.items() if value is not None}
        if schema.get("properties") == []:
            schema["properties"] = {}
        if isinstance(schema.get("type"), list) and "object" in schema["type"]:
            schema["type"] = "object"  # a call's arguments can be nothing else
        if schema.get("type", "object") == "object":
            return schema
    raise InputError(f"the parameters of {owner} must be the JSON Schema of an object")


def _chosen(entry: object, tools: Mapping[str, Tool]) -> Tool:
    match entry:
        case {"function": {"name": str(name)}} | {"custom": {"name": str(name)}}:
            if name not in tools:
                raise InputError(f"tool_choice names {name[:128]!r}, which is not among the tools")
            return tools[name]
    raise InputError(f"tool_choice must be {_CHOICES}")
