"""One model's way to chat: a conversation's tokens, and how to read the reply that follows them."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from hotcold.chat.formats import (
    HARMONY,
    HERMES,
    THINK,
    THINKINGS,
    Format,
    Thinking,
    format_of,
    rules_of,
)
from hotcold.chat.messages import Conversation, read_messages
from hotcold.chat.parser import Parsed, ReplyParser, Rule
from hotcold.chat.response_template import ResponseTemplate, read_response_template
from hotcold.errors import InputError
from hotcold.text.length import check_length, encode_chat_within
from hotcold.text.tokenizer import Tokenizer, checked_text

if TYPE_CHECKING:
    from hotcold.chat.layout import Layout

# Where the prompt leaves the reply: free to think, inside its thinking, past it, or in mid-answer.
Stage = Literal["start", "thinking", "thought", "answering"]

_CUT = "hotcoldcut7305186294"  # stands in a message where its rendering is to be cut
_LONG_TOKEN = 6  # characters; a text of no more for each token is counted only as it is encoded


@dataclass(frozen=True)
class ChatPrompt:
    conversation: Conversation
    tokens: list[int]
    stage: Stage
    thinking: Thinking | None
    format: Format | None  # that calls are held to; None if they can only be read
    rules: Sequence[Rule]
    control_texts: Sequence[str]  # those in the rules
    marks: dict[str, int] = field(default_factory=dict)  # tokens that count as control tokens too

    def parser(self) -> ReplyParser:
        tools = self.conversation.tools
        schemas = {tool.name: tool.parameters for tool in (*tools.offered, *tools.allowed)}
        reasoning = (rule for rule in self.rules if rule.kind == "reasoning")
        return ReplyParser(
            self.rules,
            schemas,
            self.control_texts,
            inside=next(reasoning) if self.stage == "thinking" else None,
            begun=self.stage == "answering",
        )


class Chat:
    """Threads can share it. The template is compiled on first use, as completion needs none."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._settings = tokenizer, tokenizer.settings

    def encode(self, messages: object, add_generation_prompt: bool = True) -> list[int]:
        """Of a plain conversation. All control tokens, BOS included, come from the template."""
        conversation = Conversation(read_messages(messages))
        return self._tokenizer.guard.encode(self._render(conversation, add_generation_prompt))

    def prompt(self, conversation: Conversation, context: int | None = None) -> ChatPrompt:
        """One that is far longer than `context` is refused before all of it is tokenized."""
        text, stage = self._begin_reply(conversation, context)
        format, rules = self._way_to_reply(conversation)
        spelled = "".join(rule.opener + rule.closer for rule in rules).replace("\\", "")
        controls = self._tokenizer.control_tokens | self._marks
        return ChatPrompt(
            conversation,
            encode_chat_within(self._tokenizer, text, context or sys.maxsize),
            stage,
            self._thinking,
            format,
            rules,
            control_texts=[name for name in controls if name in spelled],
            marks=self._marks,
        )

    def follow_up(self, conversation: Conversation, reply: Parsed) -> list[int]:
        """The tokens that the next request will begin with, if it sends this reply back.

        A template may render the last reply unlike earlier ones, so one more message follows it.
        """
        earlier, text = conversation.messages, reply.text
        if conversation.continues:
            earlier, text = earlier[:-1], earlier[-1]["content"] + text
        answer = {
            "role": "assistant",
            "content": text,
            "reasoning_content": reply.reasoning or None,
            "tool_calls": reply.tool_calls,
        }
        following = {"role": "user", "content": _CUT}
        if reply.tool_calls:
            following |= {"role": "tool", "tool_call_id": reply.tool_calls[0].id}
        messages = [*earlier, *read_messages([answer, following])]
        rendered = self._render(replace(conversation, messages=messages, continues=False), True)
        # The last token could merge with the next message's text.
        return self._tokenizer.guard.encode(rendered.rpartition(_CUT)[0])[:-1]

    def _begin_reply(self, conversation: Conversation, context: int | None) -> tuple[str, Stage]:
        if conversation.continues:
            return self._continue_reply(conversation, context)
        text, thinking = self._render(conversation, True, context), self._thinking
        # A client may set DeepSeek's own variable, which then comes before any other switch.
        is_off = conversation.think is False and conversation.options.get("thinking") is not True
        if thinking and text.rstrip().endswith(thinking.opener.rstrip()):
            if is_off:  # and the template has no switch of its own
                return f"{text}\n{thinking.closer}\n\n", "thought"
            return text, "thinking"
        if thinking and is_off and self._thinks_unasked:
            return f"{text}{thinking.opener}\n\n{thinking.closer}\n\n", "thought"
        is_closed = thinking and text.rstrip().endswith(thinking.closer)
        # In Harmony that ending only begins the next message, which may be reasoning.
        return text, "thought" if is_closed and thinking is not HARMONY.thinking else "start"

    def _continue_reply(self, conversation: Conversation, context: int | None) -> tuple[str, Stage]:
        *earlier, last = conversation.messages
        begun, thinking = last["content"], self._thinking
        messages = [*earlier, last | {"content": begun + _CUT}]
        rendered = self._render(replace(conversation, messages=messages), False, context)
        text, found, _ = rendered.rpartition(_CUT)
        if not found:
            raise InputError("the chat template drops the last message, so it cannot be continued")
        before = text.rstrip().removesuffix(begun.strip()).rstrip()
        if thinking and before.endswith(thinking.opener):  # as in Nemotron Nano 2's template
            begun = thinking.opener + begun
        if thinking and begun.rfind(thinking.opener) > begun.rfind(thinking.closer):
            return text, "thinking"
        return text, "answering" if begun else "start"

    def _way_to_reply(self, conversation: Conversation) -> tuple[Format | None, list[Rule]]:
        tools, own = conversation.tools, self._response_template
        if not tools.allowed:
            format = format_of(self._layout.template.source)
            rules = rules_of(format or HERMES, self._thinking, calls=False)
            rules += [] if format else own.asides
            if tools.offered:  # and forbidden, in the format that the prompt describes
                writer = self._tool_layout.writer
                format = writer.native_format or (None if writer.takes_tools else HERMES)
            return format, rules
        writer = self._tool_layout.writer
        is_free = not tools.required and conversation.schema is None
        if format := writer.native_format:
            rules = rules_of(format, self._thinking, calls=True)
        elif writer.takes_tools and is_free:  # in the model's own way, which no grammar describes
            rules = rules_of(HERMES, self._thinking, calls=False) + own.calls + own.asides
        else:
            format = HERMES
            rules = rules_of(HERMES, self._thinking, calls=True) + own.asides
        if conversation.schema is not None:  # an answer in JSON could look like an unmarked call
            rules = [rule for rule in rules if not rule.bare]
        return format, rules

    def _render(
        self, conversation: Conversation, add_generation_prompt: bool, context: int | None = None
    ) -> str:
        def check(text: str) -> None:
            if context and len(text) > _LONG_TOKEN * context:
                check_length(self._tokenizer, text, context)

        layout = self._tool_layout if conversation.tools.offered else self._layout
        text = layout.render(conversation, add_generation_prompt, check)
        return checked_text(text, "the chat template's output")

    @cached_property
    def _marks(self) -> dict[str, int]:
        """DeepSeek's markers, which are text in its tokenizer.json, though not in its GGUF files.

        llguidance takes them for control tokens either way, and so must the grammar and the parser.
        """
        guard, controls = self._tokenizer.guard, self._tokenizer.control_tokens
        texts = (text for text in guard.control_texts if "｜" in text and text not in controls)
        return {text: guard.encode(text)[-1] for text in texts}

    @cached_property
    def _thinks_unasked(self) -> bool:
        """As R1-0528 does. V3 has the same format and tokens, but no thinking in its template."""
        source = self._layout.template.source
        format = format_of(source)
        is_thinker = format is not None and format.thinks_unasked and THINK.closer in source
        return is_thinker and not self._layout.efforts.has_switch

    @cached_property
    def _layout(self) -> "Layout":
        if not self._settings.template:
            raise InputError("this model has no chat template; it can only complete plain text")
        return self._layout_for(self._settings.template)

    @cached_property
    def _tool_layout(self) -> "Layout":
        """A few models have a second template for conversations with tools."""
        source = self._settings.tool_template
        return self._layout_for(source) if source else self._layout

    def _layout_for(self, source: str | bytes) -> "Layout":
        from hotcold.chat.layout import Layout  # completion need not wait for Jinja

        return Layout(source, self._tokenizer, reads_own_calls=bool(self._response_template.calls))

    @cached_property
    def _response_template(self) -> ResponseTemplate:
        with self._tokenizer.blame:
            return read_response_template(self._settings.config.get("response_template"))

    @cached_property
    def _thinking(self) -> Thinking | None:
        source = self._layout.template.source
        if (format := format_of(source)) and format.thinking:
            return format.thinking
        usual = (
            thinking
            for thinking in THINKINGS
            if thinking.opener in source
            or thinking.closer in source
            or self._tokenizer.has_token(thinking.closer)
        )
        return self._response_template.thinking or next(usual, None)
