"""Fits a conversation to what one chat template can render.

Templates differ: some refuse a system message, some drop the calls in an assistant's message, and
many know no tools. Each ability is found by rendering a small conversation, once.
"""

import hashlib
from functools import cached_property
from itertools import takewhile
from typing import TYPE_CHECKING

from hotcold.chat.formats import HARMONY, HERMES, Format, format_of
from hotcold.chat.values import Json, to_json
from hotcold.errors import Error

if TYPE_CHECKING:
    from hotcold.chat.template import ChatTemplate

_TOOLS_PROMPT = (
    "You can call these tools:\n<tools>\n{tools}\n</tools>\n"
    "To call one, write its name and arguments as JSON, like this:\n"
    '<tool_call>\n{{"name": "the_tool", "arguments": {{"key": "value"}}}}\n</tool_call>'
)

_FIRST, _SECOND, _ID = "probe_first", "probe_second", "a1b2c3d4e"
_USER = {"role": "user", "content": "Hello"}
_SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "Text"}}}
_TOOL = {
    "type": "function",
    "function": {"name": _FIRST, "description": "A tool", "parameters": _SCHEMA},
}
_CALL = {"id": _ID, "type": "function", "function": {"name": _FIRST, "arguments": {"x": _SECOND}}}


class History:
    """`reads_own_calls` says that the model describes its calls in a `response_template`."""

    def __init__(self, template: "ChatTemplate", reads_own_calls: bool) -> None:
        self.template, self._reads_own_calls = template, reads_own_calls

    @cached_property
    def native_format(self) -> Format | None:
        found = format_of(self.template.source)
        return found if found and self._shows_tools else None

    @property
    def takes_tools(self) -> bool:
        """If not, they are described in the system message, for calls in the Hermes format."""
        return bool(self.native_format) or (self._reads_own_calls and self._shows_tools)

    def render(self, messages: list[Json], tools: list[Json], variables: Json) -> str:
        if tools or any("tool_calls" in message for message in messages):
            messages = self._fit_calls(messages)
        if tools and not self.takes_tools:
            messages, tools = _describe(tools, messages), []
        messages = [self._fit_reasoning(message) for message in self._fit_system(messages)]
        return self.template.render(messages, variables | {"tools": tools or None})

    def _fit_calls(self, messages: list[Json]) -> list[Json]:
        format = self.native_format or HERMES
        messages = _name_results(messages)
        if format.short_ids:
            messages = list(map(_shorten_ids, messages))
        if not format.parallel:
            messages = _one_call_each(messages)
        if not (self.takes_tools and self._shows_calls):
            messages = [_calls_as_text(message, format) for message in messages]
        if self.takes_tools:
            return messages
        fitted: list[Json] = []
        for message in messages:
            if message["role"] == "tool":
                _add_user_text(fitted, f"<tool_response>\n{message['content']}\n</tool_response>")
            else:
                fitted.append(message)
        return fitted

    def _fit_system(self, messages: list[Json]) -> list[Json]:
        """A later system message stays in its place, so that what precedes it is still cached."""
        leading = list(takewhile(lambda message: message["role"] == "system", messages))
        count = sum(message["role"] == "system" for message in messages)
        if count == 0 or (self._shows_system and count == len(leading) == 1):
            return messages
        if self._shows_later_system:
            return messages
        fitted: list[Json] = []
        if leading and self._shows_system:
            text = "\n\n".join(message["content"] for message in leading)
            fitted, messages = [{"role": "system", "content": text}], messages[len(leading) :]
        after_system = False
        for message in messages:
            if message["role"] == "system" or (after_system and message["role"] == "user"):
                _add_user_text(fitted, message["content"])
            else:
                fitted.append(message)
            after_system = message["role"] == "system"
        return fitted

    def _fit_reasoning(self, message: Json) -> Json:
        """Most templates that want it read `reasoning_content`. These two do not."""
        if not (reasoning := message.get("reasoning_content")):
            return message
        source = self.template.source
        if format_of(source) is HARMONY and not (message["content"] and "tool_calls" in message):
            return message | {"thinking": reasoning}
        if "[THINK]" in source and "'thinking'" in source:
            thought = {"type": "thinking", "thinking": reasoning}
            return message | {"content": [thought, {"type": "text", "text": message["content"]}]}
        return message

    @cached_property
    def _shows_tools(self) -> bool:
        return _FIRST in self._try([_USER], [_TOOL])

    @cached_property
    def _shows_calls(self) -> bool:
        call = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
        result = {"role": "tool", "content": "1", "tool_call_id": _ID, "name": _FIRST}
        return _SECOND in self._try([_USER, call, result], [_TOOL])

    @cached_property
    def _shows_system(self) -> bool:
        return _FIRST in self._try([{"role": "system", "content": _FIRST}, _USER])

    @cached_property
    def _shows_later_system(self) -> bool:
        answer = {"role": "assistant", "content": _FIRST}
        text = self._try([_USER, answer, {"role": "system", "content": _SECOND}, _USER])
        return _SECOND in text.partition(_FIRST)[2]

    def _try(self, messages: list[Json], tools: list[Json] | None = None) -> str:
        try:
            return self.template.render(messages, {"tools": tools, "add_generation_prompt": True})
        except Error:
            return ""


def _describe(tools: list[Json], messages: list[Json]) -> list[Json]:
    text = _TOOLS_PROMPT.format(tools="\n".join(to_json(tool["function"]) for tool in tools))
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]


def _add_user_text(messages: list[Json], text: str) -> None:
    """Joins it to a user's last message, since many templates insist that the roles alternate."""
    if messages and messages[-1]["role"] == "user":
        text = f"{messages.pop()['content']}\n\n{text}"
    messages.append({"role": "user", "content": text})


def _name_results(messages: list[Json]) -> list[Json]:
    """OpenAI's results give only their call's id, and some templates print the tool's name."""
    names: dict[str, str] = {}
    named = []
    for message in messages:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        name = names.get(message.get("tool_call_id", ""))
        named.append({"name": name} | message if message["role"] == "tool" and name else message)
    return named


def _shorten_ids(message: Json) -> Json:
    def short(call_id: str) -> str:
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]

    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id", ""))}
    calls = [call | {"id": short(call["id"])} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


def _one_call_each(messages: list[Json]) -> list[Json]:
    """Makes each further call a message of its own, just before its result."""
    fitted = []
    later: dict[str, Json] = {}
    for message in messages:
        if message["role"] == "tool" and (call := later.pop(message.get("tool_call_id", ""), None)):
            fitted.append({"role": "assistant", "content": "", "tool_calls": [call]})
        if calls := message.get("tool_calls"):
            later = {call["id"]: call for call in calls[1:]}
            message = message | {"tool_calls": calls[:1]}
        fitted.append(message)
    return fitted


def _calls_as_text(message: Json, format: Format) -> Json:
    """As the model would have written them."""
    if "tool_calls" not in message:
        return message
    functions = [call["function"] for call in message["tool_calls"]]
    bodies = [
        format.head.replace("NAME", function["name"]) + to_json(function["arguments"]) + format.tail
        for function in functions
    ]
    if format.listed:
        calls = f"{format.opener}[{format.separator.join(bodies)}]"
    else:
        calls = format.separator.join(format.opener + body for body in bodies)
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": f"{message['content']}\n{calls}" if message["content"] else calls}
