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
        served.openai.embeddings.create(model="any", input="Hi")
