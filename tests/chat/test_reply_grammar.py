"""The grammar of each format against its parser: what one allows, the other must read."""

import json

import jsonschema
import numpy as np
import pytest
from chat_templates import STYLES, byte_tokenizer, styled, tool

from hotcold.chat.messages import Conversation, read_messages
from hotcold.chat.prompt import Chat
from hotcold.chat.tokens import TokenParser
from hotcold.chat.tools import ToolCall, read_tools
from hotcold.engine import grammar as grammar_module
from hotcold.engine.grammar import Grammars
from hotcold.engine.reply_grammar import reply_grammar
from hotcold.errors import InputError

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


class Reply:
    """Tokens go through a conversation's grammar and its parser, as in the engine."""

    def __init__(self, style, tools=TOOLS, choice="auto", parallel=True, **fields):
        self.tokenizer = tokenizer = styled(style) if isinstance(style, str) else style
        messages = read_messages([{"role": "user", "content": "Hi"}])
        conversation = Conversation(messages, read_tools(tools, choice, parallel), **fields)
        prompt, self.end = Chat(tokenizer).prompt(conversation), tokenizer.eos_token_id
        self.grammar = reply_grammar(Grammars(tokenizer, tokenizer.vocab_size, [self.end]), prompt)
        self.parser, self.text = TokenParser(tokenizer, prompt), ""

    def takes(self, text):
        for token in self.tokenizer.encode(text):
            if not self.grammar.allowed()[token]:
                return False
            self.push(token)
        return True

    def push(self, token):
        self.grammar.advance(token)
        self.text += self.parser.push(token)

    def wander(self, random):
        """On at random, but quick to close a string or a tag, and quick to end."""
        closers = ['"', '<|"|>', "\n</parameter>\n", "}", "]"]
        for _ in range(2000):
            allowed = self.grammar.allowed()
            if allowed[self.end] and random.random() < 0.6:
                return self.finish()
            closer = self.tokenizer.encode(closers[random.integers(len(closers))])
            if random.random() < 0.5 and allowed[closer[0]] and self._can_take(closer):
                for token in closer:
                    self.push(token)
            elif len(choices := np.setdiff1d(np.flatnonzero(allowed), [self.end])):
                self.push(int(random.choice(choices)))
        raise AssertionError("the reply did not end")

    def _can_take(self, tokens):
        trial = self.grammar.copy()
        return all(trial.allowed()[token] and not trial.advance(token) for token in tokens)

    def finish(self):
        assert self.grammar.allowed()[self.end]
        self.text += self.parser.flush(ended=True)
        parts = self.parser.take()
        self.reasoning = "".join(part for part in parts if isinstance(part, str))
        self.calls = [(p.name, p.arguments) for p in parts if isinstance(p, ToolCall)]
        return self


THOUGHTS = {
    "hermes": "<think>\nHm {\n</think>\n\n",
    "qwen-xml": "Hm {\n</think>\n\n",
    "mistral": "[THINK]Hm {[/THINK]",
    "gemma-4": "<|channel>thought\nHm {\n<channel|>",
    "harmony": "<|channel|>analysis<|message|>Hm {<|end|><|start|>assistant",
}
# The beginning of a call to `note`, and what follows its text.
NOTES = {
    "none": ('<tool_call>\n{"name": "note", "arguments": {"text": "', '"}}\n</tool_call>'),
    "hermes": ('<tool_call>\n{"name": "note", "arguments": {"text": "', '"}}\n</tool_call>'),
    "qwen-xml": (
        "<tool_call>\n<function=note>\n<parameter=text>\n",
        "\n</parameter>\n</function>\n</tool_call>",
    ),
    "granite": ('<|tool_call|>[{"name": "note", "arguments": {"text": "', '"}}]'),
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
        reply = Reply(style, tools, choice="required")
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
    text = "a\n</function>\n</tool_call>\n<tool_call|> <|end|> }]\nb"
    written = text if style in ("qwen-xml", "gemma-4") else json.dumps(text)[1:-1]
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


def test_xml_parameters_come_once_each_in_any_order():
    def parameters(*pairs):
        written = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in pairs)
        return f"Hm<tool_call>\n<function=book>\n{written}</function>\n</tool_call>"

    reply = Reply("qwen-xml")
    assert reply.takes(parameters(("meal", "1"), ("row", 7), ("late", True), ("seat", "12")))
    assert reply.finish().calls == [("book", {"meal": "1", "row": 7, "late": True, "seat": "12"})]
    assert reply.reasoning == "Hm"
    for wrong in ([("seat", "a")], [("seat", "a"), ("row", "soon")], [("row", 1), ("row", 1)]):
        assert not Reply("qwen-xml").takes(parameters(*wrong))


def test_a_schema_that_cannot_be_compiled_stops_only_a_strict_tool():
    broken = tool("odd", x={"$ref": "#/nowhere"})
    call = '<tool_call>\n{"name": "%s", "arguments": {"y": 1}}'
    assert Reply("hermes", [broken, BOOK]).takes(call % "odd")
    assert not Reply("hermes", [broken, BOOK]).takes(call % "book")
    broken["function"]["strict"] = True
    with pytest.raises(InputError, match="the parameters of odd"):
        Reply("hermes", [broken, BOOK])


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
    parser = TokenParser(
        tokenizer, Chat(tokenizer).prompt(Conversation(messages, read_tools(TOOLS)))
    )
    tokens = tokenizer.encode("<<Hm>>Sure. @@book(seat=12)(row=3)<|done|>")
    assert "".join(map(parser.push, tokens)) + parser.flush(ended=True) == "Sure."
    *thoughts, made = parser.take()
    assert ("".join(thoughts), made.name, made.arguments) == (
        "Hm",
        "book",
        {"seat": "12", "row": 3},
    )
    required = Reply(tokenizer, choice="required")
    assert required.takes("<<Hm>>") and required.wander(np.random.default_rng(0)).calls
