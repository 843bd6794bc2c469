"""The tools that a request offers, and the calls that a reply makes. hotcold runs none of them."""

import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hotcold.chat.values import Json, checked_json, to_json
from hotcold.errors import InputError

MOST_TOOLS = 512
NAME = r"[\w.:/-]{1,128}"

_CHOICES = '"auto", "none", "required" or {"type": "function", "function": {"name": ...}}'


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=lambda: f"call_{uuid.uuid4().hex[:24]}")

    def to_dict(self) -> Json:
        """In OpenAI's shape, where the arguments are a string of JSON."""
        function = {"name": self.name, "arguments": to_json(self.arguments)}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Json  # the JSON Schema of its arguments
    strict: bool = False  # whether a schema that cannot be enforced is an error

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
    offered: tuple[Tool, ...] = ()  # described in the prompt
    allowed: tuple[Tool, ...] = ()  # those of them that this reply may call
    required: bool = False
    parallel: bool = True


def read_tools(tools: object, choice: object = "auto", parallel: bool = True) -> Tools:
    """From OpenAI's `tools`, `tool_choice` and `parallel_tool_calls`."""
    if not isinstance(parallel, bool):
        raise InputError("parallel_tool_calls must be true or false")
    if choice == "none":
        return Tools()
    if not isinstance(tools, list | tuple | None):
        raise InputError("tools must be a list")
    if len(tools or ()) > MOST_TOOLS:
        raise InputError(f"a request may offer {MOST_TOOLS} tools")
    by_name: dict[str, Tool] = {}
    for index, entry in enumerate(checked_json(tools or (), "tools")):
        tool = _read_tool(entry, f"tools[{index}]")
        if by_name.setdefault(tool.name, tool) is not tool:
            raise InputError(f"two tools are named {tool.name}")
    offered = tuple(by_name.values())
    match choice:
        case None | "auto" | "required":
            allowed, required = offered, choice == "required"
        case {"type": "function"}:
            allowed, required, parallel = (_chosen(choice, by_name),), True, False
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*entries]}}:
            names = {_chosen(entry, by_name).name for entry in entries}
            allowed, required = tuple(t for t in offered if t.name in names), mode == "required"
        case _:
            raise InputError(f"tool_choice must be {_CHOICES}")
    if required and not allowed:
        raise InputError("tool_choice requires a call, but there are no tools")
    return Tools(offered, allowed, required, parallel)


def _read_tool(entry: object, place: str) -> Tool:
    match entry:
        case {"type": str(kind)} if kind != "function":
            raise InputError(f"{place} is of type {kind}, and only functions are supported")
        case {"function": {"name": str(name)} as function}:
            pass
        case _:
            raise InputError(
                f'{place} must look like {{"type": "function", "function": {{"name": ...}}}}'
            )
    if not re.fullmatch(NAME, name):
        raise InputError(f"the name of {place} must be 1 to 128 letters, digits or any of _-.:/")
    description = function.get("description") or ""
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    if not isinstance(description, str):
        raise InputError(f"the description of {name} must be a string")
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise InputError(f"the parameters of {name} must be the JSON Schema of an object")
    return Tool(name, description, parameters, strict=function.get("strict") is True)


def _chosen(entry: object, tools: Mapping[str, Tool]) -> Tool:
    match entry:
        case {"function": {"name": str(name)}}:
            if name not in tools:
                raise InputError(f"tool_choice names {name[:128]!r}, which is not among the tools")
            return tools[name]
    raise InputError(f"tool_choice must be {_CHOICES}")
