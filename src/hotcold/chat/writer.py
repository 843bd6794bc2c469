"""Gives tools, calls, results and reasoning to one chat template, in the form that it prints.

Many templates know no tools, and some drop the calls in an assistant's message. What a template
prints is found by rendering a small conversation, once.
"""

import hashlib
import re
import secrets
from collections.abc import Callable
from functools import cached_property
from itertools import pairwise

from hotcold.chat import probes
from hotcold.chat.formats import HERMES, Format, format_of
from hotcold.chat.template import ChatTemplate
from hotcold.chat.values import Json, to_json

_TOOLS_PROMPT = (
    "You can call these tools:\n<tools>\n{tools}\n</tools>\n"
    "To call one, write its name and arguments as JSON, like this:\n"
    '<tool_call>\n{{"name": "the_tool", "arguments": {{"key": "value"}}}}\n</tool_call>'
)
_PLACE = f"place{secrets.token_hex(12)}_"  # no message holds it, and no prompt keeps it


class Writer:
    """It adds the formats' own markers, so its messages must already have been guarded.

    `reads_own_calls` says that the model describes its calls in a `response_template`.
    """

    def __init__(self, template: ChatTemplate, reads_own_calls: bool) -> None:
        self.template, self._reads_own_calls = template, reads_own_calls

    @cached_property
    def native_format(self) -> Format | None:
        found = format_of(self.template.source)
        return found if found and self._prints_tools else None

    @property
    def takes_tools(self) -> bool:
        """If not, they are described in the system message, for calls in the Hermes format."""
        return bool(self.native_format) or (self._reads_own_calls and self._prints_tools)

    def render(self, messages: list[Json], tools: list[Json], variables: Json) -> str:
        """Of a history that has been fitted, in which every call has a result."""
        if tools and not self.takes_tools:
            messages, tools = self._describe(tools, messages), []
        said: list[str] = []
        if any(message["role"] == "tool" for message in messages):
            format = self.native_format or HERMES
            if format.short_ids:
                messages = list(map(_shorten_ids, messages))
            if not self._prints_calls:
                messages = [_calls_as_text(message, format) for message in messages]
            elif self._prints_text_after_results:
                messages = [_set_text_aside(message, said) for message in messages]
            if not self.prints_results:
                messages = _results_as_text(messages)
        messages = [self._with_reasoning(m) if m.get("reasoning_content") else m for m in messages]
        text = self.template.render(messages, variables | {"tools": tools or None})
        return _put_before_calls(text, said, format) if said else text

    @cached_property
    def prints_system(self) -> bool:
        messages = [probes.system(probes.THOUGHT), probes.user()]
        return probes.THOUGHT in probes.attempt(self.template.render, messages, {"tools": None})

    def _describe(self, tools: list[Json], messages: list[Json]) -> list[Json]:
        text = _TOOLS_PROMPT.format(tools="\n".join(to_json(tool["function"]) for tool in tools))
        role, (first, *rest) = "system" if self.prints_system else "user", messages
        if first["role"] != role:
            return [{"role": role, "content": text}, *messages]
        texts = (first["content"], text) if role == "system" else (text, first["content"])
        return [first | {"content": "\n\n".join(texts)}, *rest]

    @cached_property
    def _prints_tools(self) -> bool:
        return probes.TOOL_NAME in self._probe([probes.user()])

    @cached_property
    def _prints_calls(self) -> bool:
        return self.takes_tools and probes.ARGUMENT in self._probe(probes.exchange())

    @cached_property
    def prints_results(self) -> bool:
        return self.takes_tools and probes.RESULT in self._probe(probes.exchange())

    @cached_property
    def _prints_text_after_results(self) -> bool:
        """Gemma 4's does, and then closes the turn in which the model should go on."""
        text = self._probe(probes.exchange(content=probes.REPLY))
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

    def _probe(self, messages: list[Json]) -> str:
        variables = {"tools": [probes.TOOL], "add_generation_prompt": True}
        return probes.attempt(self.template.render, messages, variables)


def _unchanged(message: Json) -> Json:
    return message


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


def _calls_as_text(message: Json, format: Format) -> Json:
    """As the model would have written them."""
    if "tool_calls" not in message:
        return message
    functions = [call["function"] for call in message["tool_calls"]]
    bodies = [
        format.head.replace("NAME", function["name"]) + to_json(function["arguments"]) + format.tail
        for function in functions
    ]
    if format.listed:
        calls = f"{format.opener}[{format.separator.join(bodies)}]{format.list_closer}"
    else:
        calls = format.separator.join(format.opener + body for body in bodies)
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": f"{message['content']}\n{calls}" if message["content"] else calls}


def _results_as_text(messages: list[Json]) -> list[Json]:
    """Results become the user's text, and join what the user says next, so that roles alternate."""
    written: list[Json] = []
    texts: list[str] = []
    for message, following in pairwise([*messages, {"role": ""}]):
        role, text = message["role"], message["content"]
        if role != "tool" and not texts:
            written.append(message)
            continue
        texts.append(f"<tool_response>\n{text}\n</tool_response>" if role == "tool" else text)
        if role == "user" or following["role"] not in ("tool", "user"):
            written.append({"role": "user", "content": "\n\n".join(texts)})
            texts = []
    return written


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
