"""The grammar of a chat reply: free thinking, then an answer or tool calls.

It is one grammar in llguidance's Lark syntax. Text is free until a call's opening marker, so the
same grammar serves a call that is required and one that the model chooses.
"""

from collections.abc import Collection
from typing import TYPE_CHECKING

from hotcold.chat.formats import Format
from hotcold.chat.prompt import ChatPrompt
from hotcold.chat.tools import Tool
from hotcold.engine.argument_rules import Arguments, Lark
from hotcold.engine.schema import json_rule
from hotcold.errors import InputError

if TYPE_CHECKING:
    from hotcold.engine.grammar import Grammar, Grammars

_MOST_TRIED = 32  # tools whose schemas are compiled one by one, to find those at fault


def needs_grammar(prompt: ChatPrompt) -> bool:
    conversation = prompt.conversation
    return conversation.schema is not None or bool(conversation.tools.allowed and prompt.format)


def reply_grammar(grammars: "Grammars", prompt: ChatPrompt) -> "Grammar":
    """A tool whose schema cannot be compiled may take any arguments, unless it is strict."""
    tools = prompt.conversation.tools.allowed
    try:
        return grammars.compile_lark(_ReplyRules(grammars, prompt, unchecked=()).source())
    except InputError:
        if not tools or not prompt.format:
            raise
    if len(tools) > _MOST_TRIED:
        unchecked = [tool.name for tool in tools if not tool.strict]
    else:
        unchecked = [tool.name for tool in tools if not _compiles(grammars, tool, prompt.format)]
    return grammars.compile_lark(_ReplyRules(grammars, prompt, unchecked).source())


def _compiles(grammars: "Grammars", tool: Tool, format: Format) -> bool:
    lark = Lark(grammars.control_tokens)
    try:
        grammars.compile_lark(lark.source(Arguments(lark, tool).rule(format.notation)))
    except InputError as error:
        if tool.strict:
            raise InputError(f"the parameters of {tool.name}: {error}") from None
        return False
    return True


class _ReplyRules:
    def __init__(
        self, grammars: "Grammars", prompt: ChatPrompt, unchecked: Collection[str]
    ) -> None:
        self._lark, self._prompt = Lark(grammars.control_tokens), prompt
        self._format, self._tools = prompt.format, prompt.conversation.tools
        self._named_call = self._calls = ""
        if self._format and self._tools.allowed:
            self._named_call = self._named_call_rule(self._format, unchecked)
            self._calls = self._calls_rule(self._format)

    def source(self) -> str:
        lark, thinking, stage = self._lark, self._prompt.thinking, self._prompt.stage
        is_free = self._prompt.conversation.schema is None and not self._tools.required
        answer = lark.add(self._free_answer() if is_free else self._bound_answer())
        if thinking is None or stage in ("thought", "answering"):
            return lark.source(answer)
        pad = "" if is_free or (self._format and self._format.answer_opener) else "SPACE?"
        rest = f"{lark.until(thinking.closer)} {pad} {answer}"
        if self._calls and self._format and self._format.calls_in_thinking:
            rest += f" | {lark.until(self._format.opener)} {self._calls}"
        if stage == "thinking":
            return lark.source(rest)
        return lark.source(f"{lark.until(thinking.opener, before='')} ({rest}) | {answer}")

    def _free_answer(self) -> str:
        lark, format = self._lark, self._format
        assert format
        if format.answer_opener and self._prompt.stage != "answering":
            text = f"{lark.literal(format.answer_opener)} TEXT?"
            return f"{text} | {lark.literal(format.opener)} {self._calls}"
        openers = filter(None, (format.opener, format.short_opener))
        options = ["TEXT?", *(f"{lark.until(opener)} {self._calls}" for opener in openers)]
        if format.bare_head and self._prompt.stage != "answering":
            options.append(f"{lark.until(format.bare_head, before='')} {self._named_call} SPACE?")
        return " | ".join(options)

    def _bound_answer(self) -> str:
        lark, format, schema = self._lark, self._format, self._prompt.conversation.schema
        options = []
        if schema is not None and not self._tools.required:
            opener = lark.literal(format.answer_opener) if format else ""
            options.append(f"{opener} {lark.add(json_rule(schema))}")
        if format and self._calls:
            options.append(f"{lark.literal(format.opener)} {self._calls}")
        return " | ".join(options)

    def _named_call_rule(self, format: Format, unchecked: Collection[str]) -> str:
        """One call, from its tool's name on."""
        lark, after_name = self._lark, format.head.partition("NAME")[2]
        options = []
        for tool in self._tools.allowed:
            if tool.name in unchecked:
                tool = Tool(tool.name, "", {"type": "object"})
            arguments = Arguments(lark, tool).rule(format.notation)
            options.append(f"{lark.literal(tool.name + after_name)} {arguments}")
        return lark.add(f"({' | '.join(options)}) {lark.literal(format.tail)}")

    def _calls_rule(self, format: Format) -> str:
        """All that follows the first call's opener."""
        lark = self._lark
        call = f"{lark.literal(format.head.partition('NAME')[0])} {self._named_call}"
        several = self._tools.parallel and format.parallel
        if format.listed:
            more = f"({lark.literal(format.separator)} {call})*" if several else ""
            return lark.add(f'" "? "[" {call} {more} "]" SPACE?')
        more = f"(SPACE? {lark.literal(format.opener)} {call})*" if several else ""
        return lark.add(f"{call} {more} SPACE?")
