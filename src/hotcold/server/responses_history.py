"""The `input` of a request to OpenAI's responses, with every type of item that it may hold."""

from collections.abc import Mapping
from typing import Any

from hotcold.chat.parts import ENCRYPTED_NOTE, IMAGE_NOTE, VIDEO_NOTE, text_of
from hotcold.chat.tools import FREE_TEXT
from hotcold.chat.values import Json
from hotcold.server.history import History, checked_role, report
from hotcold.server.refusal import Refusal
from hotcold.server.responses_tools import SEARCH, ResponseTools, full_name

STATELESS = "this server stores nothing, so send the whole conversation as input"

_OUTPUTS = ("function_call_output", "custom_tool_call_output")
# OpenAI's own tools, which a history holds after turns with its models. An item of the type
# NAME_call is followed by one of NAME_call_output,
_ANSWERED = (
    *("local_shell", "shell", "apply_patch", "computer"),
    *("clock", "video_metadata", "video_read"),
)
_CALLS = {f"{name}_call": name for name in _ANSWERED} | {"program": "program"}
# or holds its own result, in this field.
_HOSTED = {
    "web_search_call": "results",
    "file_search_call": "results",
    "code_interpreter_call": "outputs",
    "image_generation_call": "result",
    "mcp_call": "output",
}
_NOT_ARGUMENTS = (
    *("type", "id", "call_id", "status", "error", "execution", "caller", "created_by"),
    *("container_id", "fingerprint", "pending_safety_checks"),
    "internal_chat_message_metadata_passthrough",  # Codex's
)
_COMPACTIONS = ("compaction", "compaction_summary", "context_compaction")
# These hold nothing that another model can use. The last two are Codex's.
_SILENT = ("compaction_trigger", "reasoning_deadline", "mcp_list_tools", "ghost_snapshot", "other")


class ResponseHistory(History):
    def __init__(self, system: str | None, tools: ResponseTools) -> None:
        super().__init__(system)
        self._tools = tools
        # As the last configuration_update that has one sets them.
        self.effort: str | None = None
        self.format: Json | None = None

    def add(self, item: object, place: str) -> None:
        is_message = isinstance(item, dict) and item.get("type") in (None, "message")
        match item:
            case {"type": "function_call", "call_id": call_id, **call}:
                self.call(call_id, full_name(call), call.get("arguments"), place)
            case {"type": "custom_tool_call", "call_id": call_id, "input": str(text), **call}:
                self.call(call_id, full_name(call), {FREE_TEXT: text}, place)
            case {"type": kind, "output": output, **result} if kind in _OUTPUTS:
                text = text_of("" if output is None else output, f"{place}.output")
                self.result(result.get("call_id"), text, place)
            case {"type": "tool_search_call", "arguments": arguments, **call}:
                self.call(call.get("call_id"), SEARCH, arguments, place)
            case {"type": "tool_search_output", "tools": list(tools), **result}:
                text = self._tools.load(tools, f"{place}.tools") or "[No tool was found.]"
                self.result(result.get("call_id"), text, place)
            case {"type": "additional_tools", "tools": list(tools)}:
                self._add_tools(tools, f"{place}.tools")
            case {"type": "configuration_update", **update}:
                self._update(update, place)
            case {"type": "reasoning", **thought}:
                name = "content" if thought.get("content") else "summary"
                self.think(text_of(thought.get(name) or "", f"{place}.{name}"))
            case {"role": "assistant", **message} if is_message:
                content = message.get("content") or ""
                self.say("assistant", text_of(content, f"{place}.content"))
            case {"role": role, "content": content} if is_message:
                self.say(checked_role(role, place), text_of(content, f"{place}.content"))
            case {"type": str(kind), **fields} if kind not in ("message", "item_reference"):
                self._add_foreign(kind, fields, place)
            case {"id": str(), **rest} if rest.get("type") != "message":
                raise Refusal(f"{place} is an item_reference, but {STATELESS}", "input")
            case _:
                raise Refusal(f"{place} needs a type, or a role and content", "input")

    def _add_tools(self, tools: list[Any], place: str) -> None:
        # Codex may send all of its tools this way, before the first reply.
        add = self._tools.load if self.has_reply else self._tools.offer_more
        if text := add(tools, place):
            self.say("system", text)

    def _update(self, update: Mapping[Any, Any], place: str) -> None:
        match update.get("reasoning"):
            case {"effort": str(effort)}:
                self.effort = effort
        match update.get("text"):
            case {"format": dict(wanted)}:
                self.format = wanted
        match update.get("tools"):
            case dict(change) if text := self._tools.update(change, f"{place}.tools"):
                self.say("system", text)

    def _add_foreign(self, kind: str, item: Mapping[Any, Any], place: str) -> None:
        """An item of a type that this server never returns."""
        call_id = item.get("call_id") or item.get("id")
        if kind in _CALLS:
            self.call(call_id, _CALLS[kind], _arguments(item), place)
        elif kind.removesuffix("_output") in _CALLS:
            self.result(call_id, _output_text(kind, item, place), place)
        elif kind in _HOSTED:
            self._add_hosted(kind, item, place)
        elif kind not in _SILENT:
            self.say(*_note(kind, item, place))

    def _add_hosted(self, kind: str, item: Mapping[Any, Any], place: str) -> None:
        call = dict(item)
        result = call.pop(_HOSTED[kind], None)
        if kind == "mcp_call":
            name = f"{call.get('server_label')}.{call.get('name')}"
            self.call(call.get("id"), name, call.get("arguments"), place)
        else:
            self.call(call.get("id"), kind.removesuffix("_call"), _arguments(call), place)
        if result and kind == "image_generation_call":
            result = IMAGE_NOTE
        text = report(result or call.get("error"), place) or "[The result was not kept.]"
        self.result(call.get("id"), text, place)


def _arguments(call: Mapping[Any, Any]) -> Json:
    return {k: v for k, v in call.items() if k not in _NOT_ARGUMENTS and v is not None}


def _output_text(kind: str, item: Mapping[Any, Any], place: str) -> str:
    output = item.get("output") or item.get("result") or item.get("status")
    if kind == "video_read_call_output" and not isinstance(output, str):
        return VIDEO_NOTE
    return report(output, f"{place}.output")


def _note(kind: str, item: Mapping[Any, Any], place: str) -> tuple[str, str]:
    """A role and its text."""
    match kind, item:
        case "agent_message", {"content": content}:  # Codex's, from one of its agents to another
            return "user", text_of(content, f"{place}.content")
        case "current_time_reminder", {"current_time": str(time)}:
            return "system", f"[The time is {time}.]"
        case "mcp_approval_request", {"name": str(name), "arguments": str(arguments)}:
            return "assistant", f"[May the tool {name} be called with {arguments}?]"
        case "mcp_approval_response", {"approve": bool(approved)}:
            verdict = "[The call is approved.]" if approved else "[The call is not approved.]"
            return "user", f"{verdict} {item.get('reason') or ''}".rstrip()
    if kind in _COMPACTIONS:
        return "user", f"[Earlier turns were summarised.] {ENCRYPTED_NOTE}"
    raise Refusal(f"{place} is an item of type {kind[:100]}: unknown, or lacking a field", "input")
