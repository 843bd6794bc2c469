"""The grammar of a chat reply: free thinking, then an answer or tool calls.

It is one grammar in llguidance's Lark syntax. Text is free until a call's opening marker, so the
same grammar serves a call that is required and one that the model chooses.
"""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from hotcold.chat.formats import PAD, Format, Thinking
from hotcold.chat.prompt import ChatPrompt
from hotcold.chat.tools import Tool
from hotcold.errors import InputError
from hotcold.grammar import tool_faults
from hotcold.grammar.argument_rules import TAGS, arguments_rule
from hotcold.grammar.lark import TEXT, Lark, pattern, quoted
from hotcold.grammar.schema import json_rule

if TYPE_CHECKING:
    from hotcold.grammar.masks import Grammar, Grammars

_SPACE = r"/[ \n]{1,4}/?"
_ANYTHING = "/(?s:.*)/"


def needs_grammar(prompt: ChatPrompt) -> bool:
    """Tools that the prompt describes need one even if none is allowed, to keep calls out."""
    tools, schema = prompt.conversation.tools, prompt.conversation.schema
    return schema is not None or bool(prompt.format and (tools.offered or tools.allowed))


def reply_grammar(grammars: "Grammars", prompt: ChatPrompt) -> "Grammar":
    """A tool whose schema cannot be compiled may take any arguments, unless it is strict."""

    def compiled(tools: Sequence[Tool]) -> "Grammar":
        return grammars.compile_lark(_ReplyRules(grammars, prompt, tools).source())

    tools = prompt.conversation.tools.allowed
    if not tools or not prompt.format:
        return compiled(())
    tool_faults.check_strict(tools)
    failure = None
    for attempt in tool_faults.attempts(tools, prompt.format.notation):
        try:
            return compiled(attempt)
        except InputError as error:
            if failure is None and prompt.conversation.schema is not None:
                grammars.compile(prompt.conversation.schema)  # in case the tools are not to blame
            failure = error
    assert failure
    raise failure


class _ReplyRules:
    def __init__(self, grammars: "Grammars", prompt: ChatPrompt, tools: Sequence[Tool]) -> None:
        self._lark, self._prompt = Lark(grammars.control_tokens | prompt.marks), prompt
        self._format, self._tools = prompt.format, prompt.conversation.tools
        self._is_free = prompt.conversation.schema is None and not self._tools.required
        self._named_call = self._calls = ""
        if self._format and tools:
            self._named_call = self._named_call_rule(self._format, tools)
            self._calls = self._calls_rule(self._format)

    def source(self) -> str:
        lark, format = self._lark, self._format
        thinking, stage = self._prompt.thinking, self._prompt.stage
        answer = lark.add(self._free_answer() if self._is_free else self._bound_answer())
        if stage == "answering":
            return lark.source(answer)
        if thinking and stage == "thinking":
            return lark.source(self._after_opener(thinking, answer))
        options = [answer]
        if thinking and stage == "start":
            # The parser takes an opener after white space for one too. Free text could hold both.
            is_text = self._is_free and not (format and format.answer_opener)
            opener = lark.until(thinking.opener, before=pattern(PAD) if is_text else "")
            options.append(f"{opener} ({self._after_opener(thinking, answer)})")
        lead = f"{quoted(format.lead)}?" if format and format.lead and not self._is_free else ""
        return lark.source(f"{lead} ({' | '.join(options)})")

    def _after_opener(self, thinking: Thinking, answer: str) -> str:
        lark, format = self._lark, self._format
        pad = "" if self._is_free or (format and format.answer_opener) else _SPACE
        rest = f"{lark.until(thinking.closer)} {pad} {answer}"
        if self._calls and format and format.calls_in_thinking:
            rest += f" | {lark.until(format.opener)} {self._calls}"
        return rest

    def _free_answer(self) -> str:
        lark, format = self._lark, self._format
        assert format
        is_begun = self._prompt.stage == "answering"
        if format.answer_opener and not is_begun:
            text = f"{lark.literal(format.answer_opener)} {TEXT}"
            return f"{text} | {lark.literal(format.opener)} {self._calls}" if self._calls else text
        if not self._calls:
            return self._text_without_calls(format, is_begun)
        openers = filter(None, (format.opener, format.short_opener))
        options = [TEXT, *(f"{lark.until(opener)} {self._calls}" for opener in openers)]
        if format.bare_head and not is_begun:
            options.append(f"{lark.until(format.bare_head, before='')} {self._named_call} {_SPACE}")
        return " | ".join(options)

    def _text_without_calls(self, format: Format, is_begun: bool) -> str:
        """Text holds no control token anyway, so only the other markers are kept out of it."""
        # The opener's first marker already, since a model that has written it means to call.
        marker = re.split(r"(?<=[>\]])", format.opener)[0]
        markers = [m for m in (marker, format.short_opener) if m and not self._lark.is_control(m)]
        calls = [f"{_ANYTHING} {quoted(marker)} {_ANYTHING}" for marker in markers]
        if format.bare_head and not is_begun:
            key = format.bare_head.partition(":")[0]
            calls.append(f"{pattern(PAD)} {quoted(key)} {_ANYTHING}")
        return self._lark.terminal(" & ".join([_ANYTHING, *(f"~({call})" for call in calls)]))

    def _bound_answer(self) -> str:
        lark, format, schema = self._lark, self._format, self._prompt.conversation.schema
        options = []
        if schema is not None and not self._tools.required:
            opener = lark.literal(format.answer_opener) if format else ""
            options.append(f"{opener} {lark.add(json_rule(schema))}")
        if format and self._calls:
            options.append(f"{lark.literal(format.opener)} {self._calls}")
        return " | ".join(options)

    def _named_call_rule(self, format: Format, tools: Sequence[Tool]) -> str:
        """One call, from its tool's name on."""
        lark, tail = self._lark, format.tail
        if format.notation in TAGS:  # the rule for the arguments has their end
            tail = tail.removeprefix(TAGS[format.notation].end_of_call)
        after_name = lark.literal(format.head.partition("NAME")[2])
        options = [
            f"{quoted(tool.name)} {after_name} {arguments_rule(lark, tool, format.notation)}"
            for tool in tools
        ]
        return lark.add(f"({' | '.join(options)}) {lark.literal(tail)}")

    def _calls_rule(self, format: Format) -> str:
        """All that follows the first call's opener."""
        lark = self._lark
        call = f"{lark.literal(format.head.partition('NAME')[0])} {self._named_call}"
        several = self._tools.parallel and format.parallel
        end = lark.literal(format.list_closer)
        if format.list_opener:
            more = f"({lark.literal(format.separator)} {call})*" if several else ""
            return lark.add(f'" "? {quoted(format.list_opener)} {call} {more} {end} {_SPACE}')
        if end:  # and each call has markers of its own
            more = f"({call} {_SPACE})*" if several else ""
            return lark.add(f"{call} {_SPACE} {more} {end} {_SPACE}")
        more = f"({_SPACE} {lark.literal(format.opener)} {call})*" if several else ""
        return lark.add(f"{call} {more} {_SPACE}")
