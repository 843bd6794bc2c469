"""The grammar of each format against its parser: what one allows, the other must read."""

import json
from functools import partial

import jsonschema
import numpy as np
import pytest
import replies
from chat_templates import STYLES, byte_tokenizer, tool
from replies import THOUGHTS

from hotcold.chat.messages import Conversation, read_messages
from hotcold.chat.parser import Parsed
from hotcold.chat.prompt import Chat
from hotcold.chat.tools import read_tools
from hotcold.chat.transcript import Transcript
from hotcold.errors import InputError
from hotcold.grammar import masks as grammar_module
from hotcold.grammar.reply import needs_grammar

TEXT, SMALL = {"type": "string"}, {"type": "integer", "minimum": 0, "maximum": 99}
BOOK = tool(
    "book",
    seat=TEXT,
    row=SMALL,
    meal_={"enum": ["fish", "no meat", "1"]},
    late_={"type": ["boolean", "null"]},
    bags_={"type": "array", "items": {"$ref": "#/$defs/Bag"}},
)
BOOK["function"]["parameters"]["$defs"] = {"Bag": tool("", kg=SMALL)["function"]["parameters"]}
TOOLS = [BOOK, tool("book_all"), tool("note", text=TEXT)]
SCHEMAS = {t["function"]["name"]: t["function"]["parameters"] for t in TOOLS}
ANSWER = tool("", ok={"type": "boolean"})["function"]["parameters"]


@pytest.fixture(autouse=True)
def no_trial(monkeypatch):
    """These grammars are harmless, and a process for each would take most of the time."""
    monkeypatch.setattr(grammar_module, "survives", lambda source: True)


Reply = partial(replies.Reply, tools=TOOLS)


# The beginning of a call to `note`, and what follows its text.
NOTES = {
    "none": ('<tool_call>\n{"name": "note", "arguments": {"text": "', '"}}\n</tool_call>'),
    "hermes": ('<tool_call>\n{"name": "note", "arguments": {"text": "', '"}}\n</tool_call>'),
    "qwen-xml": (
        "<tool_call>\n<function=note>\n<parameter=text>\n",
        "\n</parameter>\n</function>\n</tool_call>",
    ),
    "glm": ("<tool_call>note\n<arg_key>text</arg_key>\n<arg_value>", "</arg_value>\n</tool_call>"),
    "granite": ('<|tool_call|>[{"name": "note", "arguments": {"text": "', '"}}]'),
    "nemotron": ('<TOOLCALL>[{"name": "note", "arguments": {"text": "', '"}}]</TOOLCALL>'),
    "llama": ('{"name": "note", "parameters": {"text": "', '"}}'),
    "mistral": ('[TOOL_CALLS]note[ARGS]{"text": "', '"}'),
    "mistral-list": ('[TOOL_CALLS] [{"name": "note", "arguments": {"text": "', '"}}]'),
    "gemma-4": ('<|tool_call>call:note{text:<|"|>', '<|"|>}<tool_call|>'),
    "harmony": (
        '<|channel|>commentary to=functions.note <|constrain|>json<|message|>{"text": "',
        '"}',
    ),
}


@pytest.mark.parametrize("style", STYLES)
def test_any_required_call_fits_its_tool(style):
    random = np.random.default_rng(0)
    for tools in ([BOOK], [BOOK], TOOLS):
        reply = Reply(style, tools=tools, choice="required")
        assert not reply.grammar.allowed()[reply.end]
        assert reply.takes(THOUGHTS.get(style, ""))
        reply.wander(random)
        assert reply.calls and not reply.text.strip()
        assert reply.reasoning == ("Hm {" if style in THOUGHTS else "")
        for name, arguments in reply.calls:
            jsonschema.validate(arguments, SCHEMAS[name] | {"additionalProperties": False})


@pytest.mark.parametrize("style", STYLES)
def test_a_free_reply_is_held_only_from_its_opening_marker(style):
    thought, (opening, closing) = THOUGHTS.get(style, ""), NOTES[style]
    header = "<|channel|>final<|message|>" if style == "harmony" else ""
    plain = Reply(style)
    assert plain.takes(f"{thought}{header}Any <b>text</b>, {{or [this")
    assert (plain.finish().text, plain.calls) == ("Any <b>text</b>, {or [this", [])
    called = Reply(style)
    assert called.takes(f"{thought}{opening}é <div>{closing}")
    assert (called.finish().text, called.calls) == ("", [("note", {"text": "é <div>"})])
    assert not Reply(style).takes(thought + opening.replace("note", "nope"))
    assert not Reply(style).takes(thought + opening.replace("text", "test"))


@pytest.mark.parametrize("style", STYLES)
def test_an_argument_may_quote_its_closing_marker(style):
    opening, closing = NOTES[style]
    text = "a\n</function>\n</tool_call>\n<tool_call|> <|end|> }]</TOOLCALL>\nb"
    written = text if style in ("qwen-xml", "glm", "gemma-4") else json.dumps(text)[1:-1]
    reply = Reply(style)
    assert reply.takes(THOUGHTS.get(style, "") + opening)
    assert all(map(reply.takes, written)) and reply.takes(closing)
    assert reply.finish().calls == [("note", {"text": text})]


@pytest.mark.parametrize("style", THOUGHTS)
def test_a_schema_binds_the_answer_and_not_the_thinking(style):
    reply = Reply(style, tools=[], schema=ANSWER)
    assert reply.takes(THOUGHTS[style])
    reply.wander(np.random.default_rng(0))
    assert reply.reasoning == "Hm {" and set(json.loads(reply.text)) == {"ok"}


@pytest.mark.parametrize("style", ["hermes", "llama"])
def test_with_a_schema_and_tools_the_model_chooses(style):
    named = tool("", name=TEXT)["function"]["parameters"]
    answer, call = Reply(style, schema=named), Reply(style, schema=named)
    assert answer.takes('{"name": "note"}') and answer.finish().text == '{"name": "note"}'
    assert call.takes("<|python_tag|>" if style == "llama" else "")
    assert call.takes("x".join(NOTES[style])) and call.finish().calls == [("note", {"text": "x"})]


def test_a_named_call_is_one_call_to_that_tool():
    choice, call = {"type": "function", "function": {"name": "note"}}, "x".join(NOTES["hermes"])
    assert not Reply("hermes", choice=choice).takes('<tool_call>\n{"name": "b')
    assert Reply("hermes").takes(f"{call}\n{call}")
    assert not Reply("hermes", choice=choice).takes(f"{call}\n{call}")
    assert not Reply("hermes", parallel=False).takes(f"{call}\n{call}")


def test_nemotrons_list_of_calls_must_be_closed():
    call = '{"name": "note", "arguments": {"text": "x"}}'
    reply = Reply("nemotron", think=False)
    assert reply.takes(f"On it.\n\n<TOOLCALL>[{call}, {call}]") and not reply.can_end()
    assert reply.takes("</TOOLCALL>\n")
    assert (reply.finish().text, reply.calls) == ("On it.", [("note", {"text": "x"})] * 2)


def test_xml_parameters_come_once_each_in_any_order():
    def parameters(*pairs):
        written = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in pairs)
        return f"Hm<tool_call>\n<function=book>\n{written}</function>\n</tool_call>"

    reply = Reply("qwen-xml")
    assert reply.takes(parameters(("meal", "1"), ("row", 7), ("late", True), ("seat", "12")))
    assert reply.finish().calls == [("book", {"meal": "1", "row": 7, "late": True, "seat": "12"})]
    assert reply.reasoning == "Hm"
    for wrong in ([("seat", "a")], [("seat", "a"), ("row", "soon")], [("row", 1), ("row", 1)]):
        reply = Reply("qwen-xml")
        assert not (reply.takes(parameters(*wrong)) and reply.grammar.allowed()[reply.end])


def test_a_schema_that_cannot_be_compiled_stops_only_a_strict_tool():
    broken = tool("odd", x={"$ref": "#/nowhere"})
    call = '<tool_call>\n{"name": "%s", "arguments": {"y": 1}}'
    assert Reply("hermes", tools=[broken, BOOK]).takes(call % "odd")
    assert not Reply("hermes", tools=[broken, BOOK]).takes(call % "book")
    broken["function"]["strict"] = True
    with pytest.raises(InputError, match="the parameters of odd"):
        Reply("hermes", tools=[broken, BOOK])


def test_a_models_own_response_template_is_followed():
    template = "{{ tools | tojson }}{% for m in messages %}{{ m | tojson }}{% endfor %}"
    call = {
        "open_pattern": r"\s*@@(?P<name>\w+)",
        "close": "<|done|>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"\((?P<key>\w+)=(?P<value>.*?)\)"},
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
    }
    fields = {"thinking": {"open": "<<", "close": ">>"}, "tool_calls": call, "content": {}}
    tokenizer = byte_tokenizer(template, ["<|done|>"], response_template={"fields": fields})
    messages = read_messages([{"role": "user", "content": "Hi"}])
    prompt = Chat(tokenizer).prompt(Conversation(messages, read_tools(TOOLS)))
    transcript, reply = Transcript(tokenizer, prompt), Parsed()
    for token in tokenizer.encode("<<Hm>>Sure. @@book(seat=12)(row=3)<|done|>"):
        reply.extend(transcript.push(token))
    reply.extend(transcript.flush())
    (made,) = reply.tool_calls
    assert (reply.reasoning, reply.text) == ("Hm", "Sure.")
    assert (made.name, made.arguments) == ("book", {"seat": "12", "row": 3})
    required = Reply(tokenizer, choice="required")
    assert required.takes("<<Hm>>") and required.wander(np.random.default_rng(0)).calls


@pytest.mark.parametrize("style", STYLES)
def test_tools_that_are_shown_but_forbidden_cannot_be_called(style):
    thought, (opening, _) = THOUGHTS.get(style, ""), NOTES[style]
    header = "<|channel|>final<|message|>" if style == "harmony" else ""
    plain = Reply(style, choice="none")
    assert needs_grammar(plain.prompt)
    assert plain.takes(f"{thought}{header}Any <b>text</b>, {{or [this")
    assert (plain.finish().text, plain.calls) == ("Any <b>text</b>, {or [this", [])
    for before in ("", f"{header}Well.\n")[: 1 if style == "llama" else 2]:
        assert not Reply(style, choice="none").takes(thought + before + opening)
    bound = Reply(style, choice="none", schema=ANSWER)
    assert bound.takes(thought) and set(json.loads(bound.wander(np.random.default_rng(0)).text))


@pytest.mark.parametrize("style", ["hermes", "qwen-xml", "glm"])
def test_thinking_may_speak_of_a_forbidden_call(style):
    reply = Reply(style, choice="none")
    assert reply.takes(THOUGHTS[style].replace("Hm {", NOTES[style][0] + "?") + "No.")
    assert reply.finish().text == "No."


@pytest.mark.parametrize("style", THOUGHTS)
@pytest.mark.parametrize("choice", ["auto", "required", "none"])
def test_thinking_can_be_closed_after_any_character(style, choice):
    opening, thought = THOUGHTS[style].partition("Hm {")[0], "é\n</thin <tool_call>\n<f"
    for length in range(len(thought) + 1):
        for line_end in ("", "\n"):
            reply = Reply(style, tools=TOOLS[2:], choice=choice)
            assert reply.takes(opening + thought[:length] + line_end + reply.prompt.thinking.closer)
            assert reply.takes("x".join(NOTES[style])) == (choice != "none")


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("choice", ["auto", "none"])
def test_a_continued_message_goes_on_as_text_or_to_a_call(style, choice):
    def continued():
        begun = {"role": "assistant", "content": "Let me"}
        return Reply(style, choice=choice, after=[begun], continues=True)

    text, called = continued(), continued()
    assert text.takes("\n see.") and text.finish().text == "\n see."
    if style != "harmony":  # whose final message is its last
        opener = "<|python_tag|>" if style == "llama" else ""
        assert called.takes(" see." + opener + "x".join(NOTES[style])) == (choice == "auto")
        assert choice == "none" or called.finish().calls == [("note", {"text": "x"})]


@pytest.mark.parametrize("think", [None, False])
def test_glm_begins_with_a_line_end_whatever_follows(think):
    thought = "" if think is False else "\n<think>Hm</think>"
    call = "x".join(NOTES["glm"])
    for choice in ("auto", "required"):
        for written in (f"\n{call}\n{call}", (call + call).replace("\n", "")):
            reply = Reply("glm", choice=choice, think=think)
            assert reply.takes(thought + written)
            assert (reply.finish().text, reply.calls) == ("", [("note", {"text": "x"})] * 2)
            assert reply.reasoning == ("Hm" if thought else "")
    for fields in ({}, {"schema": ANSWER}):
        reply = Reply("glm", think=think, **fields)
        assert reply.takes(thought + '\n{"ok": true}') and reply.finish().text == '{"ok": true}'
