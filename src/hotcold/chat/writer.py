"""Gives tools, calls, results and reasoning to one chat template, in the form that it prints.

Many templates know no tools, and some drop the calls in an assistant's message. What a template
prints is found by rendering a small conversation, once.
"""

import hashlib
import re
import secrets
from collections.abc import Callable, Collection
from functools import cached_property

from hotcold.chat import probes
from hotcold.chat.as_text import calls_as_text, results_as_text, tools_as_text, written_calls
from hotcold.chat.formats import HERMES, Format, format_of
from hotcold.chat.template import ChatTemplate
from hotcold.chat.values import Json, to_json

_PLACE = f"place{secrets.token_hex(12)}_"  # no message holds it, and no prompt keeps it


class Writer:
    """It adds the formats' own markers, so its messages must already have been guarded.

    `reads_own_calls` says that the model describes its calls in a `response_template`, and
    `controls` are the texts of its control tokens.
    """

    def __init__(
        self, template: ChatTemplate, reads_own_calls: bool, controls: Collection[str] = ()
    ) -> None:
        self.template, self._reads_own_calls, self._controls = template, reads_own_calls, controls

    @cached_property
    def native_format(self) -> Format | None:
        found = format_of(self.template.source)
        if found is None:
            return None
        # Models that were distilled from DeepSeek's have its template, but not its tokens.
        is_trained = found.unprinted_tools and found.opener in self._controls
        return found if is_trained or self._prints_tools else None

    @property
    def takes_tools(self) -> bool:
        """If not, they are described in the system message."""
        return bool(self.native_format or self._reads_own_calls) and self._prints_tools

    def render(self, messages: list[Json], tools: list[Json], variables: Json) -> str:
        """Of a history that has been fitted, in which every call has a result."""
        format = self.native_format or HERMES
        if tools and not self.takes_tools:
            messages, tools = self._describe(tools_as_text(tools, format), messages), []
        said: list[str] = []
        if any(message["role"] == "tool" for message in messages):
            if format.short_ids:
                messages = list(map(_shorten_ids, messages))
            messages = list(map(self._with_calls, messages))
            if self._prints_text_after_results:
                messages = [_set_text_aside(message, said) for message in messages]
            if not self.prints_results:
                messages = results_as_text(messages)
        messages = [self._with_reasoning(m) if m.get("reasoning_content") else m for m in messages]
        text = self.template.render(messages, variables | {"tools": tools or None})
        return _put_before_calls(text, said, format) if said else text

    @cached_property
    def prints_system(self) -> bool:
        messages = [probes.system(probes.THOUGHT), probes.user()]
        return probes.THOUGHT in probes.attempt(self.template.render, messages, {"tools": None})

    def _describe(self, text: str, messages: list[Json]) -> list[Json]:
        role, (first, *rest) = "system" if self.prints_system else "user", messages
        if first["role"] != role:
            return [{"role": role, "content": text}, *messages]
        texts = (first["content"], text) if role == "system" else (text, first["content"])
        return [first | {"content": "\n\n".join(texts)}, *rest]

    @cached_property
    def _prints_tools(self) -> bool:
        return probes.TOOL_NAME in self._probe([probes.user()])

    @cached_property
    def _with_calls(self) -> Callable[[Json], Json]:
        """Most templates want arguments as an object, and a few as a string of JSON."""
        format = self.native_format or HERMES

        def prints(way: Callable[[Json], Json]) -> bool:
            question, call, result = probes.exchange()
            if self.takes_tools:
                return probes.ARGUMENT in self._probe([question, way(call), result])
            # R1's template leaves out the markers around any calls but the first message's.
            written = written_calls([call["tool_calls"][0]["function"]], format)
            return self._probe([question, *[way(call), result] * 2]).count(written) == 2

        ways = (_unchanged, _arguments_as_string) if self._knows_calls else ()
        return next(filter(prints, ways), lambda message: calls_as_text(message, format))

    @property
    def _knows_calls(self) -> bool:
        return self.takes_tools or self.native_format is not None

    @cached_property
    def prints_results(self) -> bool:
        return self._knows_calls and probes.RESULT in self._probe_exchange()

    @cached_property
    def _prints_text_after_results(self) -> bool:
        """Gemma 4's does, and then closes the turn in which the model should go on."""
        text = self._probe_exchange(content=probes.REPLY)
        return self.native_format is not None and probes.REPLY in text.partition(probes.RESULT)[2]

    @cached_property
    def _with_reasoning(self) -> Callable[[Json], Json]:
        """Most templates that want it read `reasoning_content`."""

        def prints(way: Callable[[Json], Json]) -> bool:
            question, call, result = probes.exchange()
            thought = {"reasoning_content": probes.THOUGHT}
            text = self._probe([question, way(call | thought), result])
            text += self._probe([question, way(probes.reply() | thought)])
            # In quotes, it is only a list of parts that the template printed whole.
            return probes.THOUGHT in text and not re.search(f"{probes.THOUGHT}['\"]", text)

        ways = (_unchanged, _thinking_as_field, _thinking_as_part)
        return next(filter(prints, ways), _unchanged)

    def _probe_exchange(self, content: str = "") -> str:
        return self._probe(list(map(self._with_calls, probes.exchange(content))))

    def _probe(self, messages: list[Json]) -> str:
        variables = {"tools": [probes.TOOL], "add_generation_prompt": True}
        return probes.attempt(self.template.render, messages, variables)


def _unchanged(message: Json) -> Json:
    return message


def _arguments_as_string(message: Json) -> Json:
    def changed(call: Json) -> Json:
        function = call["function"]
        return call | {"function": function | {"arguments": to_json(function["arguments"])}}

    calls = list(map(changed, message.get("tool_calls", ())))
    return message | {"tool_calls": calls} if calls else message


def _thinking_as_field(message: Json) -> Json:
    """gpt-oss's template has one place for all that comes before a call."""
    thought, text = message["reasoning_content"], message["content"]
    if text and "tool_calls" in message:
        return message | {"thinking": f"{thought}\n\n{text}", "content": ""}
    return message | {"thinking": thought}


def _thinking_as_part(message: Json) -> Json:
    rest = dict(message)
    thought = {"type": "thinking", "thinking": rest.pop("reasoning_content")}
    return rest | {"content": [thought, {"type": "text", "text": message["content"]}]}


def _shorten_ids(message: Json) -> Json:
    def short(call_id: str) -> str:
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]

    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id", ""))}
    calls = [call | {"id": short(call["id"])} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


def _set_text_aside(message: Json, said: list[str]) -> Json:
    """Moves the text to `said`, and notes its place there in the name of the first call."""
    if "tool_calls" not in message or not message["content"]:
        return message
    first, *others = message["tool_calls"]
    function = first["function"] | {"name": f"{_PLACE}{len(said)}_{first['function']['name']}"}
    said.append(message["content"])
    return message | {"content": "", "tool_calls": [first | {"function": function}, *others]}


def _put_before_calls(prompt: str, said: list[str], format: Format) -> str:
    """That is where the model wrote it. A result may repeat the name, and then has no opening."""
    opening = re.escape(format.opener + format.head.partition("NAME")[0])
    return re.sub(
        rf"({opening})?{_PLACE}(\d+)_",
        lambda found: said[int(found[2])] + found[1] if found[1] else "",
        prompt,
    )
