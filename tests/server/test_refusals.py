"""Bad input, limits and access."""

import json
import os
import subprocess
import sys
import threading
from contextlib import closing

import openai
import pytest
from commands import call, edit_json, save_small, user
from servers import Client, stepped

import hotcold
from hotcold.chat.prompt import Chat
from hotcold.server.listen import bind

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
GOOD = {CHAT: {"messages": [user("Hi")]}, TEXT: {"prompt": "Hi"}, "/completion": {"prompt": "Hi"}}
TOOL = {"type": "function", "function": {"name": "f"}}


def schema(body):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": body}}}


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": [{"role": "user"}]}, "content"),
        (CHAT, {"messages": [{"role": "king", "content": "Hi"}]}, "role"),
        (CHAT, {"messages": [user([{"type": "text"}])]}, "part"),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "tool_calls[0]"),
        (CHAT, {"messages": [user([{"type": "hologram"}])]}, "messages[0].content[0]"),
        (CHAT, {"thinking_token_budget": -2}, "thinking_token_budget"),
        (CHAT, {"reasoning": {"max_tokens": "few"}}, "reasoning.max_tokens"),
        (CHAT, {"repetition_penalty": 0}, "repetition_penalty"),
        (CHAT, {"tools": [TOOL, TOOL]}, "two tools"),
        (CHAT, {"tool_choice": "required"}, "tools"),
        (CHAT, {"modalities": ["audio"]}, "modalities"),
        (CHAT, {"top_logprobs": 2}, "logprobs"),
        (CHAT, {"n": 17}, "16"),
        (CHAT, {"n": 0}, "n:"),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"temperature": float("nan")}, "temperature"),
        (CHAT, {"max_tokens": "many"}, "max_tokens"),
        (CHAT, {"presence_penalty": 3}, "presence_penalty"),
        (CHAT, {"logit_bias": {"300": 1}}, "logit_bias"),
        (CHAT, {"logit_bias": {"5": 101}}, "logit_bias"),
        (CHAT, {"stop": [1]}, "stop"),
        (CHAT, {"stop": ["a"] * 65}, "64"),
        (CHAT, {"response_format": {"type": "yaml"}}, "response_format"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "json_schema"),
        (CHAT, schema({"type": "colour"}), "schema"),
        (CHAT, schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (CHAT, schema({}) | {"ignore_eos": True}, "ignore_eos"),
        (CHAT, {"continue_final_message": True}, "continue_final_message"),
        (CHAT, {"max_tokens": -2}, "max_tokens"),
        (TEXT, {"truncate_prompt_tokens": 5}, "truncate_prompt_tokens"),
        (TEXT, {"prompt": ""}, "empty"),
        (TEXT, {"prompt": []}, "empty"),
        (TEXT, {"prompt": 5}, "prompt"),
        (TEXT, {"prompt": [5, 300]}, "299"),
        (TEXT, {"prompt": [[5], [True]]}, "token id"),
        (TEXT, {"prompt": "\ud800"}, "JSON"),
        (TEXT, {"prompt": ["a"] * 9, "n": 16}, "128"),
        (TEXT, {"suffix": "end"}, "suffix"),
        (TEXT, {"best_of": 2}, "best_of"),
        (TEXT, {"logprobs": 21}, "20"),
        ("/completion", {"mirostat": 2}, "mirostat"),
        ("/completion", {"grammar": 'root ::= "a"'}, "grammar"),
        ("/detokenize", {"tokens": [-1]}, "token id"),
        ("/tokenize", {"content": 5}, "content"),
    ],
)
def test_a_bad_field_gets_a_400_that_names_it(server, path, fields, named):
    status, message = server.refusal(path, GOOD.get(path, {}) | {"stream": True} | fields)
    assert status == 400 and named in message


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"null", b"\xff\xfe", b"[" * 5000])
def test_a_body_that_is_no_json_object_gets_a_400(server, body):
    assert server.refusal(CHAT, body)[0] == 400


def test_a_value_of_any_type_in_any_field_never_gets_a_5xx(server):
    names = "prompt messages stop seed top_k top_p logit_bias response_format logprobs echo tools"
    for path, good in GOOD.items():
        for name in names.split():
            for value in (True, -(10**40), 1e308, "", [[]], [None], {"1": {}}):
                body = good | {"max_tokens": 1, "n_predict": 1, name: value}
                assert server.request(path, body).status in (200, 400), body


def test_fields_that_ask_for_nothing_pass(server):
    idle = {"tools": [], "tool_choice": "auto", "store": False, "mirostat": 0, "stop": [""]}
    assert server.json(CHAT, GOOD[CHAT] | idle | {"max_tokens": 1})["choices"]


def test_a_limit_is_honoured_in_either_dialect(server):
    body = {"prompt": "Hi", "ignore_eos": True}
    assert server.json(TEXT, body | {"n_predict": 3})["usage"]["completion_tokens"] == 3
    assert server.json("/completion", body | {"max_tokens": 3})["tokens_predicted"] == 3
    nearly_full = body | {"prompt": [5] * 2028, "max_tokens": -1}
    assert server.json(TEXT, nearly_full)["usage"]["completion_tokens"] == 20


@pytest.mark.parametrize("chat", [False, True])
def test_other_threads_run_while_a_long_prompt_is_tokenized(library, chat):
    tokenizer, text = library.loaded.tokenizer, "Hi there. " * 30_000
    encode = (lambda text: Chat(tokenizer).encode([user(text)])) if chat else tokenizer.encode
    short, go, ran = encode(text[:100]), threading.Event(), []
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so the other thread runs only if this one lets go of the lock
    try:
        other.start()
        go.set()
        ids, ran_meanwhile = encode(text), bool(ran)
    finally:
        sys.setswitchinterval(interval)
    other.join()
    assert ran_meanwhile and ids[:20] == short[:20]


def test_a_schema_cannot_name_a_file(server, tmp_path):
    (path := tmp_path / "schema.json").write_text('{"type": "boolean"}')
    assert server.refusal(CHAT, GOOD[CHAT] | schema({"$ref": path.as_uri()}))[0] == 400


def test_unknown_routes_and_methods_have_the_same_shape(server):
    assert server.refusal("/v1/moderations", {})[0] == 404
    assert server.refusal(CHAT)[0] == 405


def test_a_large_body_gets_a_413_without_being_read(server):
    assert server.refusal(CHAT, b"", {"Content-Length": "100001"})[0] == 413
    assert server.refusal(CHAT, iter([b" " * 50_001] * 2)) == (
        413,
        "the request body is larger than 100000 bytes",
    )


def test_a_client_that_leaves_during_its_upload_does_no_harm(server):
    with closing(server.begin(CHAT, b"{", {"Content-Length": "50"})):
        pass
    assert server.json("/health") == {"status": "ok"}


def test_other_sites_have_no_access(server):
    body = {"content": "Hi"}
    assert server.request("/tokenize", body, {"Origin": server.url}).status == 200
    assert server.request("/health", None, {"Host": f"localhost:{server.port}"}).status == 200
    for headers in (
        {"Origin": "https://site.example"},
        {"Origin": "null"},
        {"Host": "site.example"},
    ):
        response = server.request("/tokenize", body, headers)
        assert response.status == 403 and "Access-Control-Allow-Origin" not in response.headers


def test_an_api_key_and_an_allowed_origin(scripted):
    site = "https://site.example"
    with stepped(scripted, api_key="secret", allow_origin=[site]) as server:
        server.stepper.let_go()
        assert server.complete("t", temperature=0).choices[0].text == "uvwxyz"
        with pytest.raises(openai.AuthenticationError):
            Client(server.port, "wrong").complete("t")
        for path in ("/v1/models", "/metrics", "/activity"):
            assert server.refusal(path, None, {"Authorization": "Bearer sécret"})[0] == 401
        assert server.request("/health", None, {}).status == 200

        asking = {"Origin": site, "Access-Control-Request-Method": "POST"}
        asking["Access-Control-Request-Headers"] = "authorization"
        preflight = server.request(CHAT, None, asking, "OPTIONS")
        answer = server.request("/v1/models", None, server.headers | {"Origin": site})
        for response in (preflight, answer):
            assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (200, site)
        other = server.headers | {"Origin": "https://other.example"}
        assert server.refusal("/v1/models", None, other)[0] == 403


def test_a_base_model_says_that_it_cannot_chat(tmp_path):
    folder = save_small(tmp_path / "base")
    (folder / "chat_template.jinja").unlink()
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    with stepped(hotcold.prepare(folder, quiet=True)) as server:
        status, message = server.refusal(CHAT, GOOD[CHAT])
    assert status == 400 and "no chat template" in message


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (["--parallel", 0], "parallel"),
        (["--max-media", -1], "max_media"),
        (["--batching", "best"], "look-ahead"),
        (["--api-key", ""], "API key"),
        (["--allow-origin", "site.example"], "origin"),
        (["--kv-tokens", 100, "-c", 2048], "2048"),
        (["--profile", os.devnull], os.devnull),
        (["--profile", "missing/folder/counts"], "cannot write"),
    ],
)
def test_a_bad_option_gets_one_line(capsys, tiny_packed, options, named):
    assert named in call(capsys, "serve", tiny_packed, "--port", 0, *options).error()


def test_a_port_in_use_is_reported_before_the_model_is_opened(capsys):
    with bind("127.0.0.1", 0) as taken:
        taken.listen()
        port = taken.getsockname()[1]
        assert f"port {port}" in call(capsys, "serve", "absent.hotcold", "--port", port).error()


def test_other_commands_do_not_import_the_servers_libraries():
    code = "import json, sys, hotcold.cli.main; print(json.dumps(list(sys.modules)))"
    modules = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert not {"fastapi", "uvicorn", "prometheus_client", "llguidance", "pydantic"} & {*modules}
