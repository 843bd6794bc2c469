"""The pieces of the small conversations by which a chat template's habits are found."""

from collections.abc import Callable
from typing import ParamSpec

from hotcold.chat.template import RunawayTemplate
from hotcold.chat.values import Json
from hotcold.errors import Error

_Arguments = ParamSpec("_Arguments")

# Words that no template prints of its own accord, and of which none holds another.
QUESTION, REPLY, THOUGHT = "probe_question", "probe_reply", "probe_thought"
TOOL_NAME, ARGUMENT, RESULT = "probe_tool", "probe_argument", "probe_result"

_ID = "a1b2c3d4e"  # Mistral's templates insist on nine letters and digits
_SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "Text"}}}
TOOL = {
    "type": "function",
    "function": {"name": TOOL_NAME, "description": "A tool", "parameters": _SCHEMA},
}


def system(text: str) -> Json:
    return {"role": "system", "content": text}


def user(text: str = QUESTION) -> Json:
    return {"role": "user", "content": text}


def reply(text: str = REPLY) -> Json:
    return {"role": "assistant", "content": text}


def result(text: str = RESULT) -> Json:
    return {"role": "tool", "content": text, "tool_call_id": _ID, "name": TOOL_NAME}


def exchange(content: str = "") -> list[Json]:
    """A question, a call with this text beside it, and the call's result."""
    function = {"name": TOOL_NAME, "arguments": {"x": ARGUMENT}}
    call = {"id": _ID, "type": "function", "function": function}
    return [user(), reply(content) | {"tool_calls": [call]}, result()]


def attempt(
    render: Callable[_Arguments, str], *arguments: _Arguments.args, **named: _Arguments.kwargs
) -> str:
    """Empty if the template refuses, or breaks."""
    try:
        return render(*arguments, **named)
    except RunawayTemplate:
        raise
    except Error:
        return ""
