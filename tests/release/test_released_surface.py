"""Programs written against release 0.1.0 keep working. The surface may only grow."""

import pytest
import surface
from released import recorded, unpack

import hotcold
from hotcold.formats.packed import PackedFile
from hotcold.formats.profile import read_profile

RELEASED = recorded("surface")
# Defaults that are free to change, since every value gives a model that works the same way.
FREE_DEFAULTS = {("prepare", "weights"), ("prepare", "--weights")}
# Flags that carry the user's text. The release dropped all but the last of each.
JOINED = {("run", "--file"), ("run", "--prompt"), ("run", "--system"), ("eval", "--text")}
POSITIONAL = "POSITIONAL_OR_KEYWORD"


@pytest.fixture
def packed(home):
    name = recorded("logits")["files"]["predictors"]["in the cache"]
    return unpack("predictors", home / "models" / name)


def positional(parameters):
    return [name for name, parameter in parameters.items() if parameter["kind"] == POSITIONAL]


@pytest.mark.parametrize("function", RELEASED["signatures"])
def test_arguments_keep_their_names_places_and_defaults(function):
    """Those that pass through *args or **settings, then or now, are called in the next test."""
    old, new = RELEASED["signatures"][function], surface.signatures()[function]
    assert positional(new)[: len(positional(old))] == positional(old)
    open_ended = any(parameter["kind"] == "VAR_KEYWORD" for parameter in new.values())
    passed_on = function.startswith("Model.") and open_ended
    for name, parameter in old.items():
        if parameter["kind"].startswith("VAR_") or (passed_on and name not in new):
            continue
        assert name in new and new[name]["kind"] in (parameter["kind"], POSITIONAL), name
        if parameter["default"] is not None and (function, name) not in FREE_DEFAULTS:
            assert new[name]["default"] == parameter["default"], name
    for name in new.keys() - old.keys():
        assert new[name]["default"] is not None or new[name]["kind"].startswith("VAR_"), name


def test_generate_stream_and_chat_take_every_setting(packed):
    leading = {"max_tokens": 6, "temperature": 1.5, "seed": 3, "stop": "never", "ignore_eos": True}
    filters = {"top_k": 20, "top_p": 0.95, "min_p": 0.01, "repeat_penalty": 1.1}
    messages = [{"role": "user", "content": "hi"}]
    with hotcold.load(packed, device="cpu") as llm:
        result = llm.generate("hi", *leading.values(), **filters)
        assert (len(result.token_ids), result.finish_reason) == (6, "length")
        assert llm.generate(prompt="hi", **leading, **filters).token_ids == result.token_ids
        assert "".join(llm.stream("hi", *leading.values(), **filters)) == result.text
        reply = llm.chat(messages, *leading.values(), **filters)
        assert len(reply.token_ids) == 6
        stream = llm.chat(messages=messages, stream=True, **leading, **filters)
        assert isinstance(stream, hotcold.Stream) and isinstance(reply, hotcold.Generation)
        assert next(stream) + "".join(stream) == stream.result.text == reply.text
    with pytest.raises(hotcold.Error):
        llm.generate("hi")


def test_objects_keep_their_attributes(packed):
    now = surface.attributes(packed)
    for kind, names in RELEASED["attributes"].items():
        assert not set(names) - set(now[kind]), kind
    assert all(hasattr(hotcold, name) for name in now["hotcold"])


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_commands_keep_their_arguments_and_flags(command):
    old, new = RELEASED["commands"][command], surface.commands()[command]
    assert new["arguments"][: len(old["arguments"])] == old["arguments"]
    assert not any(added["required"] for added in new["arguments"][len(old["arguments"]) :])
    assert not old["flags"].keys() - new["flags"].keys()
    for spelling, flag in old["flags"].items():
        now = new["flags"][spelling]
        assert set(flag["spellings"]) <= set(now["spellings"]), spelling
        for fact in ("takes a value", "variable"):
            assert now[fact] == flag[fact], (spelling, fact)
        repeatable = flag["repeatable"] or (command, flag["spellings"][0]) in JOINED
        assert now["repeatable"] == repeatable, spelling
        if (command, spelling) not in FREE_DEFAULTS:
            assert now["default"] == flag["default"], spelling


def test_json_reports_keep_their_keys(packed):
    now = surface.reports(packed)
    for command, keys in RELEASED["reports"].items():
        assert not set(keys) - set(now[command]), command


def test_environment_variables_are_still_read(packed, monkeypatch):
    assert not set(RELEASED["variables"]) - set(surface.variables())
    monkeypatch.setenv("HOTCOLD_KERNELS", "no-such-kernels")
    with pytest.raises(hotcold.Error, match="no-such-kernels"):
        hotcold.load(packed, device="cpu")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Ray's own
def test_ray_keeps_its_arguments_and_their_defaults():
    now = surface.ray_arguments()
    assert {name: now[name] for name in RELEASED["ray"]} == RELEASED["ray"]


def test_routes_keep_their_answers_and_a_server_adds_to_the_profile(packed, tmp_path):
    profile = unpack("profile", tmp_path / "profile")
    answers = surface.routes(packed, profile)
    for request, old in RELEASED["routes"].items():
        new = answers[request]
        assert (new["status"], new["type"]) == (old["status"], old["type"]), request
        assert not set(old["keys"]) - set(new["keys"]), request
    assert read_profile(profile, PackedFile(packed)).tokens > 1000
