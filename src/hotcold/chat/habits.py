"""Which orders of messages a chat template renders whole, found by trying each one once."""

from functools import cached_property

from hotcold.chat import probes
from hotcold.chat.probes import QUESTION, REPLY, RESULT, exchange, reply, result, system, user
from hotcold.chat.values import Json
from hotcold.chat.writer import Writer

_A, _B, _C, _D = "probe_one", "probe_two", "probe_three", "probe_four"
_MOST_CALLS = 32  # Gemma 4's template goes through all of a message's calls for each result


class Habits:
    """Each property says whether the template takes what it names.

    The answers may depend on whether there are tools, which Llama's puts in the first message.
    """

    def __init__(self, writer: Writer, with_tools: bool) -> None:
        self._writer, self._tools = writer, [probes.TOOL] if with_tools else []

    @property
    def most_calls(self) -> int:
        """In one message."""
        format = self._writer.native_format
        return _MOST_CALLS if format is None or format.parallel else 1

    @property
    def first_system(self) -> bool:
        return self._writer.prints_system

    @cached_property
    def later_system(self) -> bool:
        return self._prints(
            [system(_A), system(_B), user(), system(_C), user(_D), system(RESULT), reply()]
            + [system(probes.THOUGHT)]
        )

    @cached_property
    def system_after_result(self) -> bool:
        return self.later_system and self._follows_result(system(_A))

    @cached_property
    def user_after_result(self) -> bool:
        return not self._writer.prints_results or self._follows_result(user(_A))

    @cached_property
    def two_questions(self) -> bool:
        return self._prints([user(), user(_A)])

    @cached_property
    def two_replies(self) -> bool:
        """The second must begin a turn, as the first does, also if the model is to write it."""
        if self._render([user(), reply()]).endswith(REPLY):
            return False
        text = self._render([user(), reply(), reply(_A), user(_B)])
        return _A in text and _between(text, QUESTION, REPLY) == _between(text, REPLY, _A)

    @cached_property
    def greeting(self) -> bool:
        """A reply before the first question, which is still shown as the assistant's."""
        text = self._render([reply(), user()])
        is_shown = REPLY in text and text != self._render([user(REPLY), user()])
        return is_shown and self._marks_first_reply

    @cached_property
    def reply_first(self) -> bool:
        """Replies and calls where the user has not spoken at all."""
        _, call, outcome = exchange()
        is_shown = self._prints([reply()]) and probes.ARGUMENT in self._render([call, outcome])
        return is_shown and self._marks_first_reply

    @cached_property
    def text_with_call(self) -> bool:
        messages = exchange(content=REPLY)
        return self._prints(messages) and probes.ARGUMENT in self._render(messages)

    @cached_property
    def result_without_call(self) -> bool:
        return self._prints([user(), result(), reply(), result(_A), reply(_B), user(_C)])

    @cached_property
    def empty_roles(self) -> frozenset[str]:
        """Those whose message may have no text."""
        trials = {
            "system": [system(""), user()],
            "user": [user(""), reply(), user()],
            "assistant": [user(_A), reply(""), user()],
            "tool": [*exchange()[:2], result("")],
        }
        return frozenset(role for role, messages in trials.items() if self._render(messages))

    @cached_property
    def _marks_first_reply(self) -> bool:
        """DeepSeek's later templates would make it the end of the system message."""
        messages = [system(_A), reply(), user()]
        return _A + REPLY not in probes.attempt(self._writer.render, messages, [], {})

    def _follows_result(self, message: Json) -> bool:
        """The turn before it must end, as it does after a reply."""
        usual = _between(self._render([user(), reply(), message]), REPLY, _A)
        text = self._render([*exchange(), message, reply(), user(_B)])
        return _A in text and _between(text, RESULT, _A).endswith(usual)

    def _prints(self, messages: list[Json]) -> bool:
        """Whether every text comes out, in order."""
        text = self._render(messages)
        places = [text.find(message["content"]) for message in messages]
        return min(places) >= 0 and places == sorted(places)

    def _render(self, messages: list[Json]) -> str:
        variables = {"add_generation_prompt": True}
        return probes.attempt(self._writer.render, messages, self._tools, variables)


def _between(text: str, first: str, second: str) -> str:
    return text.partition(first)[2].partition(second)[0]
