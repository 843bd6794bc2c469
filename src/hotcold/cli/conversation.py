"""The turns of a conversation, and what is dropped when they outgrow the context."""

from bisect import bisect_left
from contextlib import suppress
from typing import Any

from hotcold.chat.messages import read_messages
from hotcold.cli.output import closing_line, print_stream
from hotcold.errors import InputError, PromptTooLong
from hotcold.generation import Stream
from hotcold.llm import Model
from hotcold.progress import say

Message = dict[str, str]


class Conversation:
    """With `raw`, each turn is continued by itself, as plain text."""

    def __init__(self, llm: Model, settings: dict[str, Any], raw: bool, system: str | None) -> None:
        self._llm, self._raw = llm, raw
        self.settings, self.system = settings, system
        self._turns: list[tuple[Message, Message]] = []  # each question with its reply

    def clear(self) -> None:
        self._turns = []

    def set_system(self, text: str | None) -> None:
        self._require_template()
        self.system = text

    def messages(self) -> list[Message]:
        """As the API takes them, without the turns that were dropped."""
        return self._messages(self._turns)

    def restore(self, messages: object) -> None:
        """Takes the place of the turns and the system message, unless it is refused."""
        self._require_template()
        given = read_messages(messages)
        system = given.pop(0)["content"] if given[0]["role"] == "system" else None
        roles = [message["role"] for message in given]
        has_calls = any(message.get("tool_calls") for message in given)
        if has_calls or roles != ["user", "assistant"] * (len(given) // 2):
            raise InputError(
                "after any system message, the user and the assistant must take turns, "
                "with a reply to each question and no tool calls"
            )
        self.system, self._turns = system, list(zip(given[::2], given[1::2], strict=True))

    def answer(self, text: str) -> str | None:
        """Prints the reply, and returns why it ended. What was shown before an interruption stays
        in the conversation."""
        question = {"role": "user", "content": text}
        stream = self._llm.stream(text, **self.settings) if self._raw else self._reply(question)
        result = stream.result
        try:
            print_stream(stream)
        except KeyboardInterrupt:
            if result.token_ids:
                say(closing_line(result.usage))
            raise
        finally:
            if result.text or result.finish_reason:
                reply = {"role": "assistant", "content": result.text}
                if result.reasoning:
                    reply["reasoning_content"] = result.reasoning
                self._turns.append((question, reply))
        if result.usage.prompt_tokens + len(result.token_ids) == self._llm.context:
            say(f"The context of {self._llm.context} tokens is full.")
        elif result.finish_reason == "length" and result.reasoning and not result.text:
            say("The model was still thinking at the limit: raise -n, or use --no-think.")
        say(closing_line(result.usage))
        return result.finish_reason

    def _reply(self, question: Message) -> Stream:
        """Drops the oldest turns if the reply lacks room, and none for a question that is too
        long by itself."""
        context, limit = self._llm.context, self.settings["max_tokens"]
        room = context // 4 if limit is None else min(limit, context // 4)

        def fits(dropped: int, most: int) -> Stream | None:
            with suppress(PromptTooLong):
                stream = self._start(self._turns[dropped:], question)
                return stream if stream.result.usage.prompt_tokens <= most else None
            return None

        if self._turns and (whole := fits(0, context - room)):
            return whole
        alone = self._start([], question)  # raises now, before other lengths are tried
        # What is kept must be read again, so drop enough for several turns to come.
        counts = range(len(self._turns))
        dropped = bisect_left(counts, True, key=lambda count: bool(fits(count, context // 2)))
        kept = self._turns[dropped:]
        stream = self._start(kept, question) if kept else alone
        self._drop(dropped)
        return stream

    def _start(self, turns: list[tuple[Message, Message]], question: Message) -> Stream:
        """Nothing is computed until the stream is read."""
        return self._llm.chat([*self._messages(turns), question], stream=True, **self.settings)

    def _messages(self, turns: list[tuple[Message, Message]]) -> list[Message]:
        opening = [] if self.system is None else [{"role": "system", "content": self.system}]
        return [*opening, *(message for turn in turns for message in turn)]

    def _require_template(self) -> None:
        if self._raw:
            raise InputError("that needs a chat template, and this chat only continues your text")

    def _drop(self, count: int) -> None:
        if count:
            del self._turns[:count]
            oldest = "oldest turn is" if count == 1 else f"{count} oldest turns are"
            say(f"The {oldest} dropped, to fit the context of {self._llm.context} tokens.")
