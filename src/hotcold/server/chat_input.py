"""A request to OpenAI's chat completions, with what clients add to it, as a conversation."""

from typing import Any

from pydantic import Field

from hotcold.chat.messages import MOST_MESSAGES, Conversation, read_messages, read_response_format
from hotcold.chat.parts import AUDIO_NOTE, MOST_PARTS, part_text, text_of
from hotcold.chat.tools import read_tools
from hotcold.chat.values import Json
from hotcold.engine.request import MOST_LOGPROBS
from hotcold.server.chatting import Chatting
from hotcold.server.fields import Generating
from hotcold.server.openai import OpenAIFields
from hotcold.server.refusal import Refusal

# Clients add fields of their own to a message, which are not for the template.
_MESSAGE_FIELDS = (
    *("role", "content", "name", "refusal"),
    *("tool_calls", "tool_call_id", "function_call"),
)
# Where clients send earlier reasoning back. Proxies fill several with the same text.
_REASONING_FIELDS = (
    *("reasoning_content", "reasoning", "reasoning_text", "thinking"),
    *("reasoning_details", "thinking_blocks"),  # OpenRouter's and LiteLLM's lists
)
_REASONING_PARTS = ("thinking", "redacted_thinking", "reasoning")


class ChatFields(OpenAIFields, Chatting):
    unsupported = {
        **Generating.unsupported,
        "functions": ([],),
        "function_call": ("none", "auto"),
        "audio": (),
        "modalities": (["text"],),
        "web_search_options": (),
        "echo": (False,),
    }

    messages: list[Any] = Field(min_length=1, max_length=MOST_MESSAGES)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_LOGPROBS)
    tools: Any = None
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def conversation(self, think: bool | None = None) -> Conversation:
        if not (self.add_generation_prompt or self.continue_final_message):
            raise Refusal(
                "add_generation_prompt can be false only with continue_final_message",
                "add_generation_prompt",
            )
        messages = [_plain(message, f"messages[{i}]") for i, message in enumerate(self.messages)]
        return Conversation(
            read_messages(messages),
            tools=read_tools(self.tools, self.tool_choice, self.parallel_tool_calls),
            schema=read_response_format(self.response_format),
            thinking_budget=self.budget(),
            options=self.template_options(think),
            continues=self.continue_final_message,
        )


def _plain(message: object, place: str) -> object:
    """With only the fields that `read_messages` knows."""
    if not isinstance(message, dict):
        return message
    plain: Json = {name: message[name] for name in _MESSAGE_FIELDS if name in message}
    if message.get("role") != "assistant":
        return plain
    thoughts = [message.get(name) for name in _REASONING_FIELDS]
    content = message.get("content")
    if isinstance(content, list) and len(content) <= MOST_PARTS:
        thoughts.append([part for part in content if _is_reasoning(part)])
        said = ((i, part) for i, part in enumerate(content) if not _is_reasoning(part))
        plain["content"] = "\n".join(part_text(part, f"{place}.content[{i}]") for i, part in said)
    if isinstance(audio := message.get("audio"), dict) and not content:
        plain["content"] = text_of(audio.get("transcript") or AUDIO_NOTE, f"{place}.audio")
    return plain | {"reasoning_content": next(filter(None, map(_reasoning_text, thoughts)), None)}


def _is_reasoning(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in _REASONING_PARTS


def _reasoning_text(reasoning: object) -> str:
    """Signatures and encrypted reasoning give none."""
    match reasoning:
        case str(text):
            return text
        case list(pieces):
            return "\n".join(filter(None, map(_reasoning_text, pieces)))
        case dict(piece):
            texts = (piece.get(name) for name in ("text", "thinking", "content", "summary"))
            return _reasoning_text(next(filter(None, texts), None))
    return ""
