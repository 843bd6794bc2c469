"""DeepSeek's templates print no tools, and its vocabulary calls its markers text."""

from random import Random

import jsonschema
import numpy as np
import pytest
from chat_templates import shown, tool
from commands import user
from deepseek_templates import (
    ASSISTANT,
    CALL,
    CALL_END,
    CALLS,
    CALLS_END,
    END,
    MARKS,
    NAMES,
    OUTPUT,
    OUTPUT_END,
    TURN_MARKS,
    USER,
    tokenizer_of,
    written,
)
from histories import TOOLS, History, call, reply, result, system
from picky_templates import HERMES, prompt_text
from replies import Reply, chat_of

from hotcold.chat.history import GO_ON
from hotcold.chat.messages import Conversation, read_messages
from hotcold.chat.parser import Parsed
from hotcold.chat.tools import ToolCall, read_tools
from hotcold.chat.transcript import Transcript
from hotcold.grammar import masks as grammar_module

LOOK, TURN = ("look", '{"path": "a"}'), ("turn", '{"degrees": 90}')
READ = [("look", {"path": "a"}), ("turn", {"degrees": 90})]
on_every_template = pytest.mark.parametrize("name", NAMES)
in_both_formats = pytest.mark.parametrize("name", ["R1", "V3.1"])
in_both_vocabularies = pytest.mark.parametrize("special", [False, True])


@pytest.fixture(autouse=True)
def no_trial(monkeypatch):
    monkeypatch.setattr(grammar_module, "survives", lambda source: True)


def prompt_of(tokenizer, messages, tools=None, **fields):
    conversation = Conversation(read_messages(messages), read_tools(tools), **fields)
    return chat_of(tokenizer).prompt(conversation)


def text_of(name, messages, tools=None, marks=MARKS, **fields):
    tokenizer = tokenizer_of(name, marks=marks)
    text = shown(tokenizer, prompt_of(tokenizer, messages, tools, **fields).tokens)
    return text.replace("⟦", "").replace("⟧", "")


@on_every_template
def test_the_tools_follow_the_system_message_with_an_example_in_the_models_format(name):
    before = text_of(name, [system("Be kind."), user("Go.")], TOOLS).partition(USER)[0]
    assert before.startswith("Be kind.\n\n## Tools\n") and "<tool_call>" not in before
    assert '### look\nDescription: Looks at a file.\n\nParameters: {"type": "object"' in before
    assert written(name, ("the_tool", '{"key": "value"}')) in before


@on_every_template
def test_a_tool_loop_shows_each_call_as_it_was_written_and_stays_a_prefix(name):
    tokenizer, messages = tokenizer_of(name), [user("Go.")]
    for step, said in enumerate(["", "Again.", ""]):
        made = ToolCall("look", {"path": f"é{step}"})
        conversation = Conversation(read_messages(messages), read_tools(TOOLS))
        expected = chat_of(tokenizer).follow_up(conversation, Parsed(said, "Hm.", [made]))
        before = text_of(name, messages, TOOLS)
        messages += [reply(said, made, reasoning_content="Hm."), result(f"R{step}", made.id)]
        assert prompt_of(tokenizer, messages, TOOLS).tokens[: len(expected)] == expected
        added = said + written(name, ("look", f'{{"path": "é{step}"}}')) + END
        text = text_of(name, messages, TOOLS)
        assert text.startswith(before.removesuffix("<think>\n") + added)
        assert f"{OUTPUT}R{step}{OUTPUT_END}" in text


@on_every_template
def test_any_history_keeps_its_words_and_its_calls(name):
    for seed in range(15):
        history = History(Random(seed))
        text = text_of(name, history.messages, TOOLS, think=[None, True, False][seed % 3])
        assert [text.count(word) for word in history.words] == [1] * len(history.words), seed
        calls = sum(len(message.get("tool_calls", ())) for message in history.messages)
        assert text.count(CALL) >= 1 + calls and text.count(CALLS) == text.count(CALLS_END), seed


def test_a_greeting_does_not_become_the_end_of_the_system_message():
    text = text_of("V3-0324", [system("S"), reply("Hi"), user("Q")])
    assert text == f"S{USER}{GO_ON}{ASSISTANT}Hi{END}{USER}Q{ASSISTANT}"


def test_a_template_that_prints_tools_gets_a_string_of_arguments_if_it_needs_one():
    source = HERMES.replace("f.arguments | tojson", "'as given ' + f.arguments")
    assert 'as given {"path": "a"}' in prompt_text(source, [reply(None, call())], TOOLS)


def test_a_call_is_kept_by_a_template_that_prints_only_the_text_beside_it():
    source = HERMES.replace("m.tool_calls or []", "m.tool_calls or [] if not m.content")
    text = prompt_text(source, [user("Q"), reply("Said.", call())], TOOLS)
    assert text.index("Said.") < text.index('{"path": "a"}')


def test_a_distilled_model_without_the_tokens_calls_in_the_hermes_format():
    text = text_of("R1", [user("Q"), reply(None, call()), result("R")], TOOLS, marks=TURN_MARKS)
    assert text.count("<tool_call>") == 2 and CALLS not in text


@on_every_template
@in_both_vocabularies
def test_nobodys_text_becomes_a_marker(name, special):
    tokenizer = tokenizer_of(name, special)

    def marks_of(text):
        made = reply(text, call(arguments={text: text}))
        messages = [system(text), user(text + "<｜Us"), user("er｜>"), made, result(text)]
        tokens = prompt_of(tokenizer, messages, [tool("f", text, a={"const": text})]).tokens
        return [mark for mark in map(tokenizer.token_name, tokens) if "｜" in mark]

    assert marks_of("".join(MARKS) + END) == marks_of("plain")


@pytest.mark.parametrize(
    ("name", "think", "options", "ending", "stage"),
    [
        ("V3.1", None, {}, "</think>", "thought"),
        ("V3.1", True, {}, "<think>", "thinking"),
        ("V3.1", False, {}, "</think>", "thought"),
        ("V3.1", False, {"thinking": True}, "<think>", "thinking"),
        ("V3.1", True, {"thinking": False}, "</think>", "thought"),
        ("R1", None, {}, "<think>\n", "thinking"),
        ("R1", False, {}, "<think>\n\n</think>\n\n", "thought"),
        ("R1-0528", True, {}, "", "start"),
        ("R1-0528", False, {}, "<think>\n\n</think>\n\n", "thought"),
        ("V3-0324", False, {}, "", "start"),
    ],
)
def test_thinking_is_switched(name, think, options, ending, stage):
    fields = {"think": think, "options": options}
    assert text_of(name, [user("Q")], **fields) == f"{USER}Q{ASSISTANT}{ending}"
    assert prompt_of(tokenizer_of(name), [user("Q")], **fields).stage == stage


@in_both_formats
@in_both_vocabularies
@pytest.mark.parametrize(
    ("choice", "before", "text"),
    [
        ("auto", "Hm {</think>On it.\n\n", "On it."),
        ("auto", "Hm {", ""),
        ("required", "Hm {\n</think>\n\n", ""),
        ("required", "Hm {", ""),
    ],
)
def test_calls_follow_thinking_or_end_it(name, special, choice, before, text):
    made = Reply(tokenizer_of(name, special), TOOLS, choice, think=True)
    assert made.takes(before + written(name, LOOK, TURN).removesuffix(CALLS_END))
    assert not made.can_end() and made.takes(CALLS_END)
    assert (made.finish().reasoning, made.text, made.calls) == ("Hm {", text, READ)


@in_both_formats
@in_both_vocabularies
def test_the_grammar_holds_calls_to_the_choice_and_the_schemas(name, special):
    def takes(*calls, **fields):
        made = Reply(tokenizer_of(name, special), TOOLS, think=False, **fields)
        return made.takes(written(name, *calls)) and made.can_end()

    named = {"type": "function", "function": {"name": "turn"}}
    assert takes(LOOK) and takes(TURN, choice=named)
    assert not (takes(LOOK, choice=named) or takes(TURN, TURN, choice=named))
    assert not (takes(LOOK, TURN, parallel=False) or takes(LOOK, choice="none") or takes())
    assert not (takes(("turn", '{"degrees": 91}')) or takes(("gone", "{}")))


@in_both_formats
def test_any_required_call_fits_its_strict_tool(name):
    strict = tool("set", on={"type": "boolean"}, to={"enum": ["up", "down"]})
    strict["function"]["strict"] = True
    for seed in range(3):
        made = Reply(tokenizer_of(name), [strict], "required", think=False)
        assert made.wander(np.random.default_rng(seed)).calls and not made.text.strip()
        for _, arguments in made.calls:
            jsonschema.validate(arguments, strict["function"]["parameters"])


@in_both_formats
def test_markers_that_ordinary_tokens_spell_are_text(name):
    tokenizer, quoted = tokenizer_of(name), written(name, LOOK)
    made = Reply(tokenizer, TOOLS, think=False)
    assert made.takes_tokens(tokenizer.encode_plain(quoted))
    assert (made.finish().text, made.calls) == (quoted, [])


@in_both_formats
def test_a_reply_that_is_cut_anywhere_keeps_its_whole_calls_and_shows_no_marker(name):
    tokenizer, whole = tokenizer_of(name), "Hm</think>So" + written(name, LOOK, TURN)
    prompt = prompt_of(tokenizer, [user("Q")], TOOLS, think=True)
    tokens = tokenizer.encode(whole)
    for length in range(len(tokenizer.encode("Hm</think>So")), len(tokens) + 1):
        transcript, parsed = Transcript(tokenizer, prompt), Parsed()
        for token in tokens[:length]:
            parsed.extend(transcript.push(token))
        parsed.extend(transcript.flush())
        sent = tokenizer.decode(tokens[:length])
        calls = [(made.name, made.arguments) for made in parsed.tool_calls]
        assert (parsed.reasoning, parsed.text) == ("Hm", "So"), sent
        assert calls == READ[: sent.count("}")] and len(calls) >= sent.count(CALL_END), sent


@pytest.mark.parametrize(("name", "opener"), [("R1", ""), ("R1-0528", "<think>"), ("V3.1", "")])
def test_a_call_follows_a_spent_budget(name, opener):
    made = Reply(tokenizer_of(name), TOOLS, "required", think=True, thinking_budget=3)
    assert made.takes(opener + "abc") and made.transcript.dictated() is not None
    while (token := made.transcript.dictated()) is not None:
        assert made.takes_tokens([token])
    assert made.takes(written(name, LOOK))
    assert (made.finish().reasoning, made.calls) == ("abc", READ[:1])


def test_a_marker_can_be_a_stop_string_and_stays_text_in_a_completion():
    tokenizer = tokenizer_of("V3.1")
    tokens = tokenizer.encode(f"A{USER}")
    chat = Transcript(tokenizer, prompt_of(tokenizer, [user("Q")]), stop=[USER])
    assert "".join(chat.push(token).text for token in tokens) == "A" and chat.stop_string == USER
    completion = Transcript(tokenizer, [])
    assert "".join(completion.push(token).text for token in tokens) == f"A{USER}"
