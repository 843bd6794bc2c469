"""A model that never stops thinking is stopped at its budget, and then answers."""

import pytest
from chat_templates import styled, tool
from commands import save_scripted, user
from tiny import CHATML

import hotcold
from hotcold.chat.messages import Conversation, read_messages
from hotcold.chat.parser import Parsed
from hotcold.chat.prompt import Chat
from hotcold.chat.tools import read_tools
from hotcold.chat.transcript import Transcript
from hotcold.grammar import masks as grammar_module
from hotcold.grammar.masks import Grammars
from hotcold.grammar.reply import reply_grammar

OPENERS = {
    "hermes": "<think>",
    "qwen-xml": "",  # the prompt has opened it
    "mistral": "[THINK]",
    "gemma-4": "<|channel>thought\n",
    "harmony": "<|channel|>analysis<|message|>",
}


@pytest.mark.parametrize("style", OPENERS)
@pytest.mark.parametrize("with_tools", [False, True])
def test_thinking_is_closed_after_the_character_that_spends_the_budget(
    style, with_tools, monkeypatch
):
    monkeypatch.setattr(grammar_module, "survives", lambda source: True)
    tokenizer, tools = styled(style), read_tools([tool("note")] * with_tools)
    conversation = Conversation(read_messages([user("Hi")]), tools, thinking_budget=5)
    prompt = Chat(tokenizer).prompt(conversation)
    transcript, tokens, reply = Transcript(tokenizer, prompt), [], Parsed()

    def push(token):
        tokens.append(token)
        reply.extend(transcript.push(token))

    for token in tokenizer.encode(OPENERS[style] + "ééé"):  # two tokens each
        assert transcript.dictated() is None
        push(token)
    while (token := transcript.dictated()) is not None:
        push(token)
    answer = "<|channel|>final<|message|>" * (style == "harmony" and with_tools) + "Yes"
    for token in tokenizer.encode(answer):
        push(token)
    reply.extend(transcript.flush())
    assert (reply.reasoning, reply.text, transcript.dictated()) == ("ééé", "Yes", None)
    if with_tools:
        grammars = Grammars(tokenizer, tokenizer.vocab_size, [tokenizer.eos_token_id])
        grammar = reply_grammar(grammars, prompt)
        assert all(grammar.allowed()[token] and not grammar.advance(token) for token in tokens)


def test_a_call_that_begins_in_the_thinking_is_not_cut_but_false_starts_are():
    def dictated_within(text):
        tokenizer, tools = styled("qwen-xml"), read_tools([tool("note")])
        conversation = Conversation(read_messages([user("Hi")]), tools, thinking_budget=3)
        transcript = Transcript(tokenizer, Chat(tokenizer).prompt(conversation))
        return any(
            transcript.push(t).text or transcript.dictated() is not None
            for t in tokenizer.encode(text)
        )

    assert not dictated_within("Hm<tool_call>\n<function=note>\n</function>\n</tool_call>")
    assert dictated_within("Hm" + "<" * 40)


@pytest.fixture(scope="module")
def ponderer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ponderer")
    save_scripted(folder, "\n<think>UU", "</think>7<|im_end|>", words=["<think>", "</think>"])
    (folder / "chat_template.jinja").write_text(CHATML)
    with hotcold.load(hotcold.prepare(folder, folder / "m.hotcold", quiet=True), 1) as llm:
        yield llm


@pytest.mark.parametrize("budget", [0, 12])
@pytest.mark.parametrize("schema", [None, {"type": "json_schema", "schema": {"type": "integer"}}])
def test_an_answer_follows(ponderer, budget, schema):
    reply = ponderer.chat([user("?")], thinking_budget=budget, response_format=schema)
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("U" * budget, "7", "stop")


def test_without_a_budget_none_does(ponderer):
    reply = ponderer.chat([user("?")], max_tokens=20)
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("U" * 19, "", "length")


@pytest.mark.parametrize("budget", [-1, 1.5, "9", True])
def test_a_budget_is_a_whole_number(ponderer, budget):
    with pytest.raises(hotcold.Error, match="thinking_budget"):
        ponderer.chat([user("?")], thinking_budget=budget)
