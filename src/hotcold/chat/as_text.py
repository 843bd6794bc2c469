"""Tools, calls and results as the text of messages, for a template that does not print them."""

from itertools import pairwise

from hotcold.chat.formats import HERMES, Format
from hotcold.chat.values import Json, to_json

_HERMES_PROMPT = (
    "You can call these tools:\n<tools>\n{tools}\n</tools>\n"
    "To call one, write its name and arguments as JSON, like this:\n{example}"
)
# The headings and labels are those that DeepSeek's models know.
_SECTION = "### {name}\nDescription: {description}\n\nParameters: {parameters}"
_SECTIONS_PROMPT = (
    "## Tools\nYou can call these tools:\n\n{tools}\n\n"
    "To call one, write its exact name, and its arguments as JSON that fits its parameters, "
    "in just this form:\n{example}\n\nFurther calls go before the last marker."
)
_EXAMPLE = {"name": "the_tool", "arguments": {"key": "value"}}


def tools_as_text(tools: list[Json], format: Format) -> str:
    functions, example = [tool["function"] for tool in tools], written_calls([_EXAMPLE], format)
    if format is HERMES:
        return _HERMES_PROMPT.format(tools="\n".join(map(to_json, functions)), example=example)
    sections = (
        _SECTION.format_map(f | {"parameters": to_json(f["parameters"])}) for f in functions
    )
    return _SECTIONS_PROMPT.format(tools="\n\n".join(sections), example=example)


def written_calls(functions: list[Json], format: Format) -> str:
    """As the model would have written them."""
    bodies = [
        format.head.replace("NAME", function["name"]) + to_json(function["arguments"]) + format.tail
        for function in functions
    ]
    if format.list_closer:
        calls = format.separator.join(bodies)
        return format.opener + format.list_opener + calls + format.list_closer
    return format.separator.join(format.opener + body for body in bodies)


def calls_as_text(message: Json, format: Format) -> Json:
    if "tool_calls" not in message:
        return message
    calls = written_calls([call["function"] for call in message["tool_calls"]], format)
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": format.after_text.join(filter(None, (message["content"], calls)))}


def results_as_text(messages: list[Json]) -> list[Json]:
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
