"""A request to OpenAI's responses, translated to a conversation. Nothing is ever stored."""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any

from pydantic import Field

from hotcold.chat.messages import (
    MOST_MESSAGES,
    Conversation,
    read_messages,
    read_options,
    read_response_format,
)
from hotcold.chat.parts import text_of
from hotcold.chat.tools import MOST_TOOLS, read_tools
from hotcold.server.fields import Fields, Generating, thinking_options
from hotcold.server.refusal import Refusal
from hotcold.server.reply import Json

_STATELESS = "this server stores nothing, so send the whole conversation as input"


class Reasoning(Fields):
    effort: str | None = Field(default=None, max_length=32)


class Text(Fields):
    format: dict[str, Any] | None = None


class ResponseFields(Generating):
    unsupported = {
        **Generating.unsupported,
        "background": (False,),
        "prompt": (),
        "top_logprobs": (0,),
    }

    input: Any
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=0)
    tools: list[Any] = Field([], max_length=MOST_TOOLS)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    chat_template_kwargs: dict[str, Any] = {}
    previous_response_id: Any = None
    stored_conversation: Any = Field(None, alias="conversation")

    def to_conversation(self) -> Conversation:
        if self.previous_response_id or self.stored_conversation:
            name = "previous_response_id" if self.previous_response_id else "conversation"
            raise Refusal(f"{name}: {_STATELESS}", name, code="unsupported_parameter")
        items = (
            [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        )
        if not isinstance(items, list) or len(items) > MOST_MESSAGES:
            raise Refusal(f"input must be text or a list of up to {MOST_MESSAGES:,} items", "input")
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for index, item in enumerate(items):
            _add_item(messages, item, f"input[{index}]")
        tools = [{"function": tool | {"name": _full_name(tool)}} for tool in self.functions]
        options = thinking_options(self.reasoning.effort) | self.chat_template_kwargs
        return Conversation(
            read_messages(messages),
            tools=read_tools(tools, _choice(self.tool_choice), self.parallel_tool_calls),
            schema=read_response_format(self.text.format),
            options=read_options(options),
        )

    @cached_property
    def functions(self) -> list[Json]:
        """Also those in a namespace, each with its name. Hosted tools are left out."""
        return list(islice(_functions(self.tools), MOST_TOOLS + 1))

    def names_of(self, full_name: str) -> Json:
        """A function's `name`, and its `namespace` if it has one."""
        tool = next((t for t in self.functions if _full_name(t) == full_name), {"name": full_name})
        return {key: tool[key] for key in ("name", "namespace") if tool.get(key)}


def _functions(tools: list[Any]) -> Iterator[Json]:
    for tool in tools:
        match tool:
            case {"type": "function"}:
                yield tool
            case {"type": "namespace", "name": namespace, "tools": list(members)}:
                for member in members:
                    if isinstance(member, dict) and member.get("type") == "function":
                        yield member | {"namespace": namespace}
            case {"type": str()}:
                pass
            case _:
                raise Refusal("each of tools must be an object with a type", "tools")


def _full_name(entry: dict[Any, Any]) -> object:
    name, namespace = entry.get("name"), entry.get("namespace")
    return f"{namespace}.{name}" if namespace else name


def _choice(choice: object) -> object:
    match choice:
        case {"type": "function", **named}:
            return {"type": "function", "function": {"name": _full_name(named)}}
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            functions = [{"function": {"name": _full_name(tool)}} for tool in _functions(tools)]
            return {"allowed_tools": {"mode": mode, "tools": functions}}
    return choice


def _add_item(messages: list[Json], item: object, place: str) -> None:
    match item:
        case {"type": "function_call", "call_id": call_id, **call}:
            function = {"name": _full_name(call), "arguments": call.get("arguments")}
            calls = _reply(messages).setdefault("tool_calls", [])
            calls.append({"id": call_id, "function": function})
        case {"type": "function_call_output", "call_id": call_id, "output": output}:
            text = text_of(output, f"{place}.output")
            messages.append({"role": "tool", "tool_call_id": call_id, "content": text})
        case {"type": "reasoning", **thought}:
            if text := text_of(thought.get("content") or thought.get("summary") or "", place):
                messages.append({"role": "assistant", "content": "", "reasoning_content": text})
        case {"role": "assistant", "content": content}:
            text = text_of(content, f"{place}.content")
            if _reply(messages)["content"]:
                messages.append({"role": "assistant"})
            messages[-1]["content"] = text
        case {"role": role, "content": content}:
            messages.append({"role": role, "content": text_of(content, f"{place}.content")})
        case {"type": "item_reference"}:
            raise Refusal(f"{place} is an item_reference, but {_STATELESS}", "input")
        case {"type": str(kind)} if kind.endswith("search_call"):
            pass  # a hosted tool's, from a turn with another provider
        case _:
            kinds = "a message, reasoning, a function_call or a function_call_output"
            raise Refusal(f"{place} must be {kinds}, with all of its fields", "input")


def _reply(messages: list[Json]) -> Json:
    """The assistant's message at the end, which gathers one reply's separate items."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]
