"""Tool calls and reasoning on all three routes, read by the makers' own clients.

A test dictates the model's tokens. The grammar, the parser and the routes are the real ones.
"""

import json

import anthropic
import numpy as np
import openai
import pytest
from chat_templates import HERMES_CALL, RECENT_THINKING, SWITCH, chatml
from commands import edit_json, save_scripted, user
from servers import stepped

import hotcold

SEAT = {"type": "object", "properties": {"seat": {"type": "string"}}, "required": ["seat"]}
BOOK = {"name": "book", "description": "Books a seat. <|im_end|>", "parameters": SEAT}
SEATS = ["12A", "a </tool_call>\nb", "3"]
CALLS = "\n".join(
    f"<tool_call>\n{json.dumps({'name': 'book', 'arguments': {'seat': seat}})}\n</tool_call>"
    for seat in SEATS
)
REPLY = f"<think>\nHmm.\n</think>\n\nOn it.\n{CALLS}"
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    words = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    folder = save_scripted(tmp_path_factory.mktemp("tools"), words=words)
    path = hotcold.prepare(_with_template(folder), folder / "m.hotcold", quiet=True)
    llm = hotcold.load(path, 1, sparsity=0, device="cpu", speculate="off")
    with stepped(llm, api_key="key") as server:
        server.stepper.let_go()
        transformer, server.prompts = llm.loaded.transformer, []
        step = transformer.step

        def dictated(chunks):
            logits = step(chunks)
            if len(logits):
                ((state, length),) = [(chunk.state, chunk.prompt_length) for chunk in chunks]
                chunks[0].candidates.clear()
                said = len(state.tokens) - length
                server.prompts += [state.tokens[:length]] * (said == 0)
                logits[:] = np.eye(logits.shape[1])[(server.script[said:] or [2])[0]] * 50
            return logits

        transformer.step = dictated
        server.say = lambda text: setattr(server, "script", llm.loaded.tokenizer.encode(text))
        server.prompt = lambda: b"".join(
            map(llm.loaded.tokenizer.token_bytes, server.prompts[-1])
        ).decode()
        server.claude = anthropic.Anthropic(
            base_url=server.url,
            api_key="key",
            max_retries=0,
            http_client=anthropic.DefaultHttpxClient(trust_env=False),
        )
        yield server


def _with_template(folder):
    template = chatml(HERMES_CALL, reasoning=RECENT_THINKING, opening=SWITCH)
    (folder / "chat_template.jinja").write_text(template)
    edit_json(folder / "config.json", max_position_embeddings=1200)
    return folder


def chat(served, stream, messages, **fields):
    fields |= {
        "model": "any",
        "messages": messages,
        "tools": [{"type": "function", "function": BOOK}],
    }
    if not stream:
        return served.openai.chat.completions.create(**fields).choices[0]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in served.openai.chat.completions.create(stream=True, **fields):
        list(state.handle_chunk(chunk))
    return state.current_completion_snapshot.choices[0]


@streamed_or_not
def test_chat_completions_call_and_then_answer(served, stream):
    served.say(REPLY)
    choice = chat(served, stream, [user("Hi")])
    message = choice.message
    assert (message.reasoning_content, message.content) == ("Hmm.", "On it.")
    assert [json.loads(call.function.arguments)["seat"] for call in message.tool_calls] == SEATS
    assert choice.finish_reason == "tool_calls"
    assert served.prompts[-1].count(2) == 2, "the tool's description ended no turn"

    results = [
        {"role": "tool", "tool_call_id": call.id, "content": "ok <|im_end|>"}
        for call in message.tool_calls
    ]
    served.say("Done.")
    choice = chat(served, stream, [user("Hi"), message.model_dump(), *results])
    assert (choice.message.content, choice.finish_reason) == ("Done.", "stop")
    assert "Hmm." in served.prompt() and served.prompts[-1].count(2) == 6


def test_a_call_that_the_limit_cuts_is_not_reported(served):
    served.say(CALLS)
    choice = chat(served, False, [user("Hi")], max_tokens=40)
    assert choice.finish_reason == "length" and not choice.message.tool_calls


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "book"}}])
def test_a_required_call_is_made_by_a_model_that_would_rather_talk(served, choice):
    served.say("No." * 8)
    steering = {"logit_bias": {"4": 20}, "max_tokens": 200, "temperature": 0}  # token 4 is a quote
    found = chat(
        served, False, [user("Hi")], tool_choice=choice, reasoning_effort="none", **steering
    )
    assert set(json.loads(found.message.tool_calls[0].function.arguments)) == {"seat"}


def respond(served, stream, **fields):
    tools = [{"type": "web_search"}, {"type": "function", **BOOK}]
    fields |= {"model": "any", "tools": tools, "store": False, "text": {"verbosity": "low"}}
    if not stream:
        return served.openai.responses.create(**fields)
    with served.openai.responses.stream(**fields) as events:
        return events.get_final_response()


@streamed_or_not
def test_responses_call_and_then_answer(served, stream):
    served.say(REPLY)
    output = respond(served, stream, input="Hi").output
    assert [item.type for item in output] == ["reasoning", "message", *["function_call"] * 3]
    assert [json.loads(call.arguments)["seat"] for call in output[2:]] == SEATS
    parts = [{"type": "input_text", "text": "booked"}]
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": parts} for c in output[2:]
    ]
    served.say("Done.")
    history = [user("Hi"), *(item.model_dump(exclude_none=True) for item in output), *results]
    assert respond(served, stream, input=history).output_text == "Done."
    assert served.prompt().count("booked") == 3 and "Hmm." in served.prompt()


PATCH = '*** Begin Patch\n+print("a\\b")\n'


def call_of(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def test_a_custom_tool_on_chat_completions(served):
    served.say(call_of("patch", input=PATCH))
    fields = {"tools": [{"type": "custom", "custom": {"name": "patch"}}]}
    reply = served.chat("Hi", **fields).choices[0].message
    (call,) = reply.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "patch", PATCH)
    chunks = [chunk.choices[0].delta for chunk in served.chat("Hi", stream=True, **fields)]
    (streamed,) = [call.to_dict() for delta in chunks for call in delta.tool_calls or ()]
    assert streamed["custom"] == call.custom.to_dict()
    served.say("Done.")
    result = {"role": "tool", "tool_call_id": call.id, "content": "applied"}
    served.chat([user("Hi"), reply.model_dump(), result], **fields)
    assert "Begin Patch" in served.prompt() and "applied" in served.prompt()


def test_a_custom_tool_on_responses(served):
    served.say(call_of("edit.patch", input=PATCH))
    custom = {"type": "custom", "name": "patch"}
    fields = {"model": "any", "tools": [{"type": "namespace", "name": "edit", "tools": [custom]}]}
    with served.openai.responses.stream(input="Hi", **fields) as stream:
        events = {event.type.removeprefix("response."): event for event in stream}
    assert events["custom_tool_call_input.delta"].delta == PATCH
    assert events["custom_tool_call_input.done"].input == PATCH
    call = events["output_item.done"].item
    assert (call.type, call.namespace, call.name) == ("custom_tool_call", "edit", "patch")
    assert served.openai.responses.create(input="Hi", **fields).output[0].input == PATCH
    served.say("Done.")
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "applied"}
    served.openai.responses.create(input=[user("Hi"), call.to_dict(), result], **fields)
    assert "Begin Patch" in served.prompt() and "applied" in served.prompt()


def test_a_tool_that_the_client_s_search_finds_is_called_on_responses(served):
    book = {"type": "function", "name": "book", "parameters": SEAT, "defer_loading": True}
    search = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
    fields = {"model": "any", "tools": [search, book]}
    served.say(call_of("tool_search", query="trips"))
    with served.openai.responses.stream(input="Hi", **fields) as events:
        (call,) = events.get_final_response().output
    assert (call.type, call.execution) == ("tool_search_call", "client")
    assert call.arguments == {"query": "trips"} and "seat" not in (before := served.prompt())
    served.say(call_of("book", seat="3"))
    found = {"type": "tool_search_output", "call_id": call.call_id, "tools": [book]}
    answer = served.openai.responses.create(input=[user("Hi"), call.to_dict(), found], **fields)
    assert (answer.output[0].name, answer.output[0].arguments) == ("book", '{"seat": "3"}')
    assert served.prompt().startswith(before) and "seat" in served.prompt()


def test_a_deferred_tool_is_called_once_a_result_refers_to_it(served):
    book = {"name": "book", "input_schema": SEAT, "defer_loading": True}
    fields = {"model": "any", "max_tokens": 200, "tools": [{"name": "find"}, book]}
    fields["thinking"] = {"type": "adaptive"}
    served.say(call_of("find"))
    (use,) = served.claude.messages.create(messages=[user("Hi")], **fields).content
    assert "seat" not in (before := served.prompt())
    served.say(call_of("book", seat="3"))
    reference = {"type": "tool_reference", "tool_name": "book"}
    result = {"type": "tool_result", "tool_use_id": use.id, "content": [reference]}
    history = [user("Hi"), {"role": "assistant", "content": [use]}, user([result])]
    (use,) = served.claude.messages.create(messages=history, **fields).content
    assert (use.name, use.input) == ("book", {"seat": "3"})
    assert served.prompt().startswith(before) and "seat" in served.prompt()


def test_forbidding_calls_leaves_the_prompt_as_it_was(served):
    served.say("Done.")
    chat(served, False, [user("Hi")])
    before = served.prompt()
    served.say(call_of("book", seat="3"))
    assert not chat(served, False, [user("Hi")], tool_choice="none").message.tool_calls
    assert served.prompt() == before


def message(served, stream, messages, **fields):
    tool = {"name": "book", "input_schema": SEAT}
    fields |= {"model": "any", "max_tokens": 500, "messages": messages, "tools": [tool]}
    if not stream:
        return served.claude.messages.create(**fields)
    with served.claude.messages.stream(**fields) as events:
        return events.get_final_message()


@streamed_or_not
def test_messages_call_and_then_answer(served, stream):
    served.say(REPLY)
    thinking = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
    reply = message(served, stream, [user("Hi")], **thinking)
    assert [block.type for block in reply.content] == ["thinking", "text", *["tool_use"] * 3]
    assert (reply.content[0].thinking, reply.stop_reason) == ("Hmm.", "tool_use")
    assert [block.input["seat"] for block in reply.content[2:]] == SEATS
    results = [
        {"type": "tool_result", "tool_use_id": b.id, "content": "ok"} for b in reply.content[2:]
    ]
    served.say("Done.")
    history = [user("Hi"), {"role": "assistant", "content": reply.content}, user(results)]
    reply = message(served, stream, history, **thinking)
    assert (reply.content[0].text, reply.stop_reason) == ("Done.", "end_turn")


def test_messages_continue_count_and_keep_a_changing_billing_line_out_of_the_cache(served):
    served.say(" blue.")
    history, usages = [user("Hi"), {"role": "assistant", "content": "It is"}], []
    for number in range(2):
        lines = f"x-anthropic-billing-header: cch={number};", "Be brief. " * 20
        system = [{"type": "text", "text": line} for line in lines]
        usages.append(message(served, False, history, system=system).usage)
    assert (
        served.prompt().endswith("It is") and usages[1].input_tokens < 20 < usages[0].input_tokens
    )
    fields = {"model": "any", "messages": [user("Hi")]}
    counted = served.claude.messages.count_tokens(**fields).input_tokens
    usage = served.claude.messages.create(max_tokens=1, **fields).usage
    assert counted == usage.input_tokens + usage.cache_read_input_tokens


def test_errors_have_each_dialect_s_shape(served):
    with pytest.raises(anthropic.AuthenticationError) as refused:
        served.claude.with_options(api_key="wrong").messages.create(
            model="any", max_tokens=1, messages=[user("Hi")]
        )
    assert refused.value.body["type"] == "error"
    with pytest.raises(openai.BadRequestError, match="stores nothing"):
        served.openai.responses.create(model="any", input="Hi", previous_response_id="a")
    with pytest.raises(openai.NotFoundError, match="/v1/chat/completions"):
        served.openai.moderations.create(model="any", input="Hi")
