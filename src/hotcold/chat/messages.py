"""A conversation in OpenAI's shapes, checked once for the library and for every route."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hotcold.chat.parts import text_of
from hotcold.chat.tools import FREE_TEXT, MOST_TOOLS, ToolCall, Tools
from hotcold.chat.values import Json, checked_json
from hotcold.errors import InputError
from hotcold.text.tokenizer import checked_text

Messages = Sequence[Mapping[str, Any]]

MOST_MESSAGES = 10_000

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= {"developer": "system", "function": "tool"}
_LONGEST_NAME = 256  # characters; no tool has more, and each result of a call repeats its name
_UNREAD = "raw_arguments"  # the key for an earlier call's arguments that are no JSON object
_NOT_OPTIONS = ("messages", "tools", "add_generation_prompt")


@dataclass(frozen=True)
class Conversation:
    """All that decides a reply's prompt and its form."""

    messages: list[Json]  # from `read_messages`
    tools: Tools = field(default_factory=Tools)
    schema: Mapping[str, Any] | None = None  # of the answer
    think: bool | None = None  # None leaves it to the template
    thinking_budget: int | None = None  # tokens, after which the thinking is closed
    options: Json = field(default_factory=dict)  # more variables for the template
    continues: bool = False  # the last message, instead of answering it

    def __post_init__(self) -> None:
        if not isinstance(self.think, bool | None):
            raise InputError(f"think must be True, False or None, not {self.think!r}")
        if self.think is None:
            object.__setattr__(self, "think", self.options.get("enable_thinking"))
        if not isinstance(self.think, bool | None):
            raise InputError("chat_template_kwargs.enable_thinking must be true or false")
        budget = self.thinking_budget
        if budget is not None and (type(budget) is not int or budget < 0):
            raise InputError(f"thinking_budget must be a whole number of tokens, not {budget!r}")
        last = self.messages[-1]
        if self.continues and (last["role"] != "assistant" or "tool_calls" in last):
            raise InputError("continue_final_message needs an assistant's message without calls")
        if self.continues and (self.schema is not None or self.tools.required):
            raise InputError("a continued message cannot be held to a schema or a required call")


def read_messages(messages: object) -> list[Json]:
    """As templates take them: the content is a string, and a call's arguments are a dict."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InputError("messages must be a non-empty list")
    if len(messages) > MOST_MESSAGES:
        raise InputError(f"a conversation may have {MOST_MESSAGES:,} messages")
    read = [_read_message(message, f"messages[{i}]") for i, message in enumerate(messages)]
    calls = [call["function"] for message in read for call in message.get("tool_calls", ())]
    checked_json([call["arguments"] for call in calls], "the calls")
    return read


def read_options(options: object) -> Json:
    """From `chat_template_kwargs`."""
    if not isinstance(options, Mapping):
        raise InputError("chat_template_kwargs must be an object")
    checked: Json = checked_json(options, "chat_template_kwargs")
    for name in checked:
        if name in _NOT_OPTIONS or name.endswith("_token") or not name.isidentifier():
            raise InputError(f"chat_template_kwargs cannot set {name[:100]!r}")
    return checked


def read_response_format(wanted: object, name: str = "response_format") -> Mapping[str, Any] | None:
    """The schema that OpenAI's `response_format` asks for, if any."""
    match wanted:
        case None | {"type": "text"}:
            return None
        case {"type": "json_schema" | "json_object", "json_schema": {**named}}:
            schema = named.get("schema")
        case {"type": "json_schema" | "json_object", "schema": schema} if schema is not None:
            pass  # where llama.cpp's clients put it
        case {"type": "json_object"}:
            schema = None
        case {"type": "json_schema"}:
            raise InputError(f"{name}.json_schema or {name}.schema is missing")
        case _:
            raise InputError(f"{name}.type must be text, json_object or json_schema")
    if not isinstance(schema, Mapping | None):
        raise InputError(f"the schema in {name} must be a JSON object")
    return {"type": "object"} if schema is None else schema


def _read_message(message: object, place: str) -> Json:
    if not isinstance(message, Mapping):
        raise InputError(f"{place} must be a mapping with a role and content")
    given = {key: value for key, value in message.items() if value is not None}
    calls = given.pop("tool_calls", None)
    if function := given.pop("function_call", None):  # the older form of one call
        calls = calls or [{"function": function}]
    if reasoning := given.pop("reasoning", None):
        given.setdefault("reasoning_content", reasoning)
    if refusal := given.pop("refusal", None):
        given["content"] = given.get("content") or refusal
    if given.get("role") in ("assistant", "tool", "function"):  # these may have had nothing to say
        given.setdefault("content", "")
    if not given.get("role") or "content" not in given:
        raise InputError(f"{place} needs a role and content")
    given["content"] = text_of(given["content"], f"{place}.content")
    for key, value in given.items():
        if not (isinstance(key, str) and key.isidentifier()):
            raise InputError(f"{place} has a field with an unusable name: {key!r}")
        checked_text(value, f"{place}.{key}")
    if given["role"] not in _ROLES:
        raise InputError(f"{place}.role must be one of {', '.join(_ROLES)}")
    given["role"] = _ROLES[given["role"]]
    if calls:
        if given["role"] != "assistant" or not isinstance(calls, list | tuple):
            raise InputError(f"{place}.tool_calls must be a list, in an assistant's message")
        if len(calls) > MOST_TOOLS:
            raise InputError(f"{place} may have {MOST_TOOLS} tool calls")
        given["tool_calls"] = [
            _read_call(call, f"{place}.tool_calls[{i}]") for i, call in enumerate(calls)
        ]
    return given


def _read_call(call: object, place: str) -> Json:
    if isinstance(call, ToolCall):
        call = call.to_dict()
    match call:
        case {"function": {"name": str(name)} as function, **rest}:
            arguments = function.get("arguments")
        case {"custom": {"name": str(name), "input": str(text)}, **rest}:
            arguments = {FREE_TEXT: text}
        case _:
            raise InputError(f'{place} must look like {{"function": {{"name": ...}}}}')
    function = {
        "name": checked_text(name[:_LONGEST_NAME], f"the name of {place}"),
        "arguments": _read_arguments(arguments, f"the arguments of {place}"),
    }
    call_id = checked_text(rest.get("id") or "", f"{place}.id")
    return {"id": call_id, "type": "function", "function": function}


def _read_arguments(arguments: object, name: str) -> Any:
    """Templates need an object. A model may have written anything, which then goes inside one."""
    if isinstance(arguments, str):
        try:
            parsed = json.loads(arguments.strip() or "{}", strict=False)
            checked_json([[parsed]], name)  # as deep as it may lie among the history's calls
        except (ValueError, RecursionError):
            return {_UNREAD: arguments}
        arguments = parsed
    if arguments is None:
        return {}
    return arguments if isinstance(arguments, dict) else {_UNREAD: arguments}
