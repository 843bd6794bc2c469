"""A model with the habits of published ones: advice on sampling, a template that renders the last
reply unlike earlier ones, and a turn mark that no setting names as an end."""

import pytest
from chat_templates import RECENT_THINKING, chatml
from commands import edit_json, save_scripted, user
from servers import stepped

import hotcold

ROUTES = {
    "/v1/chat/completions": {"messages": [user("Hi")]},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": [user("Hi")], "max_tokens": 5},
    "/completion": {"prompt": "Hi"},
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = save_scripted(
        tmp_path_factory.mktemp("habits"), "\nABCDEFG<|im_end|>", "iHxy<|im_start|>z<|im_end|>"
    )
    (folder / "chat_template.jinja").write_text(chatml(reasoning=RECENT_THINKING))
    edit_json(folder / "tokenizer_config.json", eos_token="<|endoftext|>")
    edit_json(folder / "config.json", eos_token_id=0, max_position_embeddings=96)
    edit_json(folder / "generation_config.json", eos_token_id=0, temperature=0.25, top_k=1)
    with stepped(hotcold.prepare(folder, folder / "m.hotcold", quiet=True)) as server:
        server.stepper.let_go()
        yield server


def test_a_turn_ends_at_the_templates_mark(served):
    [choice] = served.chat("Hi").choices
    assert (choice.message.content, choice.finish_reason) == ("ABCDEFG", "stop")


@pytest.mark.parametrize("path", ROUTES)
def test_the_models_advice_holds_where_the_request_is_silent(served, path, monkeypatch):
    batcher, seen = served.service.batcher, []
    submit = batcher.submit

    def noting(choices, deliver):
        seen.extend((c.request.sampling.temperature, c.request.sampling.top_k) for c in choices)
        submit(choices, deliver)

    monkeypatch.setattr(batcher, "submit", noting)
    for fields in ({}, {"temperature": None}, {"temperature": 1}):
        served.json(path, ROUTES[path] | fields)
    assert seen == [(0.25, 1), (0.25, 1), (1, 1)]


def test_a_reply_is_cached_as_the_next_turn_renders_it(served):
    reply = served.chat("Again").choices[0].message.content
    served.settle()
    usage = served.chat([user("Again"), {"role": "assistant", "content": reply}, user("Z")]).usage
    new = served.service.tokenizer.encode("\nZ<|im_end|>\n<|im_start|>assistant\n")
    assert usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens == len(new)


def test_a_control_token_can_stop_a_reply(served):
    def text(**fields):
        return served.complete("x", extra_body=fields).choices[0].text

    assert (text(), text(stop="<|im_start|>"), text(stop_token_ids=[1])) == ("yz", "y", "y")


def test_the_openai_package_adds_up_the_logprobs_of_two_streamed_choices(served):
    fields = {"model": "any", "messages": [user("Hi")], "n": 2, "logprobs": True}
    with served.openai.chat.completions.stream(**fields) as stream:
        choices = stream.get_final_completion().choices
    assert [[entry.token for entry in c.logprobs.content] for c in choices] == [[*"ABCDEFG"]] * 2
