"""Turns of a conversation, and the terminal loop around them."""

import importlib
import sys
from contextlib import suppress
from typing import Any

from hotcold.api import Model
from hotcold.cli.output import closing_line, print_stream
from hotcold.errors import InputError
from hotcold.progress import say


class Conversation:
    """With `raw`, each turn is continued by itself, as plain text."""

    def __init__(self, llm: Model, settings: dict[str, Any], raw: bool, system: str | None) -> None:
        self._llm, self._settings, self._raw = llm, settings, raw
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self.clear()

    def clear(self) -> None:
        self._messages = self._opening

    def answer(self, text: str) -> None:
        """Prints the reply. What was shown before an interruption stays in the conversation."""
        asked = [*self._messages, {"role": "user", "content": text}]
        if self._raw:
            stream = self._llm.stream(text, **self._settings)
        else:
            stream = self._llm.chat(asked, stream=True, **self._settings)
        result = stream.result
        try:
            print_stream(stream)
        except KeyboardInterrupt:
            if result.token_ids:
                say(closing_line(result.usage))
            raise
        finally:
            if result.text or result.finish_reason:
                self._messages = [*asked, {"role": "assistant", "content": result.text}]
        if result.usage.prompt_tokens + len(result.token_ids) == self._llm.context:
            say(f"The context of {self._llm.context} tokens is full.")
        say(closing_line(result.usage))


def converse(conversation: Conversation) -> None:
    say("Ctrl-C stops a reply, /clear starts again, and /exit or Ctrl-D leaves.")
    say("End a line with \\ to go on in the next.")
    if sys.stdout.isatty():
        with suppress(ImportError):
            importlib.import_module("readline")  # gives input() editing and history
    while True:
        try:
            line = _ask()
            if line.strip() == "/exit":
                return
            if line.strip() == "/clear":
                conversation.clear()
            elif line.strip():
                conversation.answer(line)
        except EOFError:
            say("")
            return
        except KeyboardInterrupt:
            say("[interrupted]")
        except (InputError, UnicodeDecodeError) as error:
            say(f"{error} (/clear starts again)")


def _ask() -> str:
    text = _line("> ")
    while text.endswith("\\"):
        text = text[:-1] + "\n" + _line(". ")
    return text


def _line(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    print(prompt, end="", file=sys.stderr, flush=True)  # only generated text goes to stdout
    return input()
