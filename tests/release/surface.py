"""Describes the public surface of whichever hotcold is installed, as plain data.

`record.py` runs this on the release, and the tests run it on today's code.
"""

import contextlib
import http.client
import inspect
import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import typer

import hotcold

CHAT = {"messages": [{"role": "user", "content": "hi"}], "model": "any"}
SAMPLING = {
    "temperature": 0.5,
    "top_k": 5,
    "top_p": 0.9,
    "min_p": 0.01,
    "repeat_penalty": 1.1,
    "presence_penalty": 0.1,
    "frequency_penalty": 0.1,
    "logit_bias": {"5": 1},
    "seed": 1,
    "stop": ["never"],
    "ignore_eos": True,
}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "flag", "schema": {"type": "boolean"}}}
LOGPROBS = {"logprobs": True, "top_logprobs": 2}
# The path, then the body of a POST.
REQUESTS = {
    "page": ("/", None),
    "page's style": ("/page.css", None),
    "page's script": ("/page.js", None),
    "health": ("/health", None),
    "models": ("/v1/models", None),
    "one model": ("/v1/models/tiny", None),
    "another model": ("/v1/models/other", None),
    "chat": ("/v1/chat/completions", CHAT | SAMPLING | LOGPROBS | {"max_tokens": 3}),
    "chat, streamed": ("/v1/chat/completions", CHAT | SAMPLING | STREAM | {"max_tokens": 3}),
    "chat, two choices": ("/v1/chat/completions", CHAT | {"n": 2, "max_completion_tokens": 2}),
    "chat, with a schema": ("/v1/chat/completions", CHAT | {"response_format": SCHEMA}),
    "chat, with no messages": ("/v1/chat/completions", {"messages": []}),
    "completion": ("/v1/completions", SAMPLING | {"prompt": "hi", "echo": True, "logprobs": 1}),
    "completion, streamed": ("/v1/completions", SAMPLING | STREAM | {"prompt": [5, 6]}),
    "upstream's": ("/completion", SAMPLING | {"prompt": "hi", "n_predict": 3}),
    "upstream's, streamed": ("/completion", {"prompt": "hi", "n_predict": 3, "stream": True}),
    "tokenize": ("/tokenize", {"content": "hi", "add_special": True}),
    "detokenize": ("/detokenize", {"tokens": [72, 73]}),
    "activity": ("/activity", None),
    "metrics": ("/metrics", None),
}
_KEY = "a-key"
_PATIENCE = 120  # seconds


def signatures():
    methods = {
        f"{owner.__name__}.{name}": member
        for owner in (hotcold.Model, hotcold.Stream)
        for name, member in inspect.getmembers(owner, inspect.isfunction)
        if not name.startswith("_")
    }
    functions = {"load": hotcold.load, "prepare": hotcold.prepare, **methods}
    functions["Generation"] = hotcold.Generation
    return {name: _parameters(function) for name, function in functions.items()}


def _parameters(function):
    return {
        name: {
            "kind": parameter.kind.name,
            "default": None if parameter.default is parameter.empty else repr(parameter.default),
        }
        for name, parameter in inspect.signature(function).parameters.items()
        if name != "self"
    }


def attributes(packed):
    """The public names on the package and on each object that it hands out."""
    with hotcold.load(packed, threads=1, device="cpu") as llm:
        stream = llm.stream("hi", max_tokens=2)
        result = stream.finish()
        objects = {"Model": llm, "Stream": stream, "Generation": result, "usage": result.usage}
        public = {
            kind: [name for name in dir(value) if not name.startswith("_")]
            for kind, value in objects.items()
        }
    return public | {"hotcold": sorted(hotcold.__all__)}


def commands():
    try:
        from hotcold.cli.commands import app
    except ModuleNotFoundError:  # in the release
        from hotcold.cli.main import app

    group = typer.main.get_command(app)
    return {name: _command(command) for name, command in {"": group, **group.commands}.items()}


def _command(command):
    arguments, flags = [], {}
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            arguments.append({"required": parameter.required, "many": parameter.nargs == -1})
            continue
        for spelling in parameter.opts:
            flags[spelling] = {
                "spellings": sorted(parameter.opts),
                "takes a value": not parameter.is_flag,
                "repeatable": parameter.multiple,
                "variable": parameter.envvar,
                "default": parameter.default,
            }
    return {"arguments": arguments, "flags": flags}


def reports(packed):
    """The keys in what commands print with --json. `packed` is in the cache."""
    from hotcold.cli.main import main

    found = {}
    for name, *arguments in (["list"], ["inspect", str(packed)]):
        printed = io.StringIO()
        with contextlib.redirect_stdout(printed):
            assert main([name, *arguments, "--json"]) == 0
        found[name] = sorted(_keys(json.loads(printed.getvalue())))
    return found


def variables():
    """The environment variables that the source names."""
    files = Path(hotcold.__file__).parent.rglob("*.py")
    source = "\n".join(file.read_text("utf-8") for file in files)
    return sorted(set(re.findall(r'"(HOTCOLD_[A-Z_]+|XDG_[A-Z_]+)"', source)))


def ray_arguments():
    from hotcold.server.replicas import build

    (parameter,) = inspect.signature(build, eval_str=True).parameters.values()
    return {name: field.default for name, field in parameter.annotation.model_fields.items()}


def routes(packed, profile):
    """What a server answers to each of REQUESTS. It adds to `profile` when it ends."""
    command = [sys.executable, "-m", "hotcold", "serve", str(packed), "--profile", str(profile)]
    command += ["--port", "0", "-t", "1", "--device", "cpu", "-a", "tiny"]
    environment = os.environ | {"HOTCOLD_API_KEY": _KEY}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            log = ""
            while not (address := re.search(r"http://127\.0\.0\.1:(\d+)", log)):
                line = server.stderr.readline()
                assert line, log
                log += line
            port = int(address[1])
            answers = {name: _ask(port, *request) for name, request in REQUESTS.items()}
            return answers | {"a wrong key": _ask(port, "/v1/models", None, key="wrong")}
        finally:
            server.terminate()
            server.communicate(timeout=_PATIENCE)


def _ask(port, path, body, key=_KEY):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=_PATIENCE)
    with contextlib.closing(connection):
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
        connection.request(method, path, data, {"Authorization": f"Bearer {key}"})
        response = connection.getresponse()
        text, kind = response.read().decode(), response.headers.get_content_type()
    if kind == "application/json":
        keys = _keys(json.loads(text))
    elif kind == "text/event-stream":
        events = re.findall(r"^data: (.*)$", text, re.MULTILINE)
        keys = _keys([json.loads(event) for event in events if event != "[DONE]"])
        keys |= {"[DONE]"} & set(events)
    else:
        keys = set(re.findall(r"^# TYPE (hotcold_\w+ \w+)$", text, re.MULTILINE))
    return {"status": response.status, "type": kind, "keys": sorted(keys)}


def _keys(value, path=""):
    """Every key's path, such as `choices.message.content`. Lists add nothing to a path."""
    if isinstance(value, list):
        return {key for item in value for key in _keys(item, path)}
    if not isinstance(value, dict) or path == "choices.logprobs.top_logprobs.":  # keyed by token
        return set()
    inner = {key for name, item in value.items() for key in _keys(item, f"{path}{name}.")}
    return inner | {path + name for name in value}
