"""Several models in one server: their names, and how they come and go within one budget."""

import json
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from itertools import combinations

import pytest
from commands import call, save_small, save_thinker, user
from hypothesis import given
from hypothesis import strategies as st
from platforms import posix_only
from servers import Stepper, ask_to_stop, eventually, process, serving
from without_torch import needs_torch

import hotcold
from hotcold import store
from hotcold.errors import InputError
from hotcold.loading import sharing
from hotcold.loading.options import LoadOptions
from hotcold.loading.sharing import Footprint, allot
from hotcold.server.catalog import open_catalog
from hotcold.server.settings import Settings
from hotcold.server.turns import Turns
from hotcold.system import in_use
from hotcold.weights.budget import GIB, REQUEST_BYTES

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
NAMES = ["a", "b", "c"]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """Three models of one size that say different things."""
    folder = tmp_path_factory.mktemp("several")
    sources = [save_small(folder / name, seed=seed) for seed, name in enumerate(NAMES)]
    return [hotcold.prepare(s, s.with_suffix(".hotcold"), "f16", quiet=True) for s in sources]


@pytest.fixture
def files(originals, tmp_path):
    return [tmp_path / shutil.copy(path, tmp_path) for path in originals]


@pytest.fixture(scope="module")
def truths(originals):
    models = [hotcold.load(path, 1, device="cpu") for path in originals]
    texts = [llm.generate([5, 6], max_tokens=8, temperature=0).text for llm in models]
    assert len(set(texts)) == len(NAMES)
    return dict(zip(NAMES, texts, strict=True))


def catalog(models, everything=False, options=None, **settings):
    options = LoadOptions(1, **{"device": "cpu", "serving": True} | (options or {}))
    return open_catalog(list(map(str, models)), everything, options, Settings(**settings))


@contextmanager
def room_for_two(files, in_turns=False, **settings):
    need = catalog(files).offers[0].need.ram
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sharing, "own_memory_bytes", lambda: 0)
        if not in_turns:  # so that two can be held in a step
            patch.setattr(Turns, "take", lambda *_: None)
        budget = {"ram_budget": (REQUEST_BYTES + 2.5 * need) / GIB}
        with serving(catalog(files, options=budget, **settings)) as server:
            yield server


def asking(name, **fields):
    return {"model": name, "prompt": [5, 6], "max_tokens": 8, "temperature": 0} | fields


def text(server, name):
    reply = server.json(TEXT, asking(name))
    assert reply["model"] == name
    return reply["choices"][0]["text"]


def loaded(server):
    return [offer.name for offer in server.catalog.offers if offer.running]


def hold(server, name, stack):
    """Begins a request that stays in its first step until the stepper lets go."""
    text(server, name)
    service = server.catalog.named(name).running
    eventually(lambda: not service.batcher.replay_tokens and service.batcher.engine.idle)
    stepper = Stepper(service.model.transformer)
    stack.callback(stepper.let_go)
    connection = stack.enter_context(closing(server.begin(TEXT, asking(name))))
    stepper.reach(1)
    return stepper, connection


def wait_for(server, name, stack):
    before = len(server.residency.waiting)
    connection = stack.enter_context(closing(server.begin(TEXT, asking(name))))
    eventually(lambda: len(server.residency.waiting) > before)
    return connection


def answer(connection):
    return json.load(connection.getresponse())["choices"][0]["text"]


def test_the_command_serves_each_under_its_alias_and_unloads_idle_ones(originals, truths):
    flags = "-a", "one", "--alias", "two", "--idle-unload", 0.2
    with process(*originals, *flags) as server:
        listed = server.json("/v1/models")["data"]
        assert [(m["id"], m["max_model_len"]) for m in listed] == [
            (name, 48) for name in ("one", "two", "c")
        ]
        assert [text(server, m["id"]) for m in listed] == list(truths.values())
        eventually(lambda: not any(server.metric("model_loaded", m["id"]) for m in listed))
        assert text(server, "two") == truths["b"]
        assert server.metric("model_loads_total", "two") == 2
        status = ask_to_stop(server)
        log = server.child.communicate()[1]
        assert (
            server.child.returncode == status and "Unloaded one." in log and "Traceback" not in log
        )


def test_every_route_chooses_by_name_and_no_other_name_loads_anything(files, tiny_packed):
    bodies = {
        CHAT: {"messages": [user("Hi")], "max_tokens": 1},
        "/v1/messages": {"messages": [user("Hi")], "max_tokens": 1},
        "/v1/responses": {"input": "Hi", "max_output_tokens": 1},
        "/completion": {"prompt": "Hi", "n_predict": 1},
    }
    with serving(catalog(files)) as server:
        for path in [*bodies, TEXT, "/tokenize", "/v1/embeddings"]:
            for name in (str(tiny_packed), str(files[0]), "HuggingFaceTB/SmolLM2-135M", "x" * 900):
                response = server.request(path, {"model": name})
                assert response.status == 404 and "only: a, b, c" in response.text
        assert server.refusal(TEXT, asking(["a"]))[0] == server.refusal(TEXT, b"{")[0] == 400
        status, message = server.refusal("/v1/embeddings", {"model": "a", "input": "Hi"})
        assert status == 400 and "sentence-transformers" in message
        for path in ("/health", "/metrics", "/v1/models/b", "/activity?model=b"):
            assert server.request(path).status == 200
        assert server.json("/markdown", {"text": "Hi"}) and loaded(server) == []
        page = server.json("/activity?model=b")
        assert (page["model"], page["models"], page["loaded"]) == ("b", NAMES, False)

        for path, body in bodies.items():
            assert server.json(path, body | {"model": "b"})["model"] == "b"
        assert loaded(server) == ["b"] and server.json("/activity?model=b")["chat"] == page["chat"]
        assert server.json("/completion", bodies["/completion"])["model"] == "a"


def test_the_least_recently_used_leaves_and_nothing_keeps_its_memory(files, truths):
    with room_for_two(files) as server:
        for name in "aba":
            assert text(server, name) == truths[name]
        model = server.catalog.named("b").running.model
        parts = [
            weakref.ref(part)
            for part in (model.transformer, model.tokenizer, model.packed.file.mapping)
        ]
        del model
        with closing(server.begin(TEXT, asking("b", stream=True))) as kept_alive:
            kept_alive.getresponse().read()
            text(server, "a")
            steps = server.metric("steps_total", "b")
            assert text(server, "c") == truths["c"] and loaded(server) == ["a", "c"]
            assert [part() for part in parts] == [None] * 3
        assert text(server, "b") == truths["b"] and loaded(server) == ["b", "c"]
        assert server.metric("steps_total", "b") > steps > 0


def test_a_model_leaves_once_its_requests_end_and_new_ones_do_not_keep_it(files, truths):
    with room_for_two(files, parallel=1, queue=1) as server, ExitStack() as stack:
        (first, on_a), _ = hold(server, "a", stack), hold(server, "b", stack)
        on_c = wait_for(server, "c", stack)
        eventually(lambda: server.residency._leaving)
        later = wait_for(server, "a", stack)
        assert server.refusal(TEXT, asking("c"))[0] == 429 and loaded(server) == ["a", "b"]
        first.let_go()
        assert [answer(each) for each in (on_a, on_c, later)] == [truths[name] for name in "aca"]
        assert [server.metric("model_loads_total", name) for name in NAMES] == [2, 1, 1]
        assert server.catalog.named("b").running.load == 1


def test_an_idle_model_leaves_before_a_busy_one(files):
    with room_for_two(files) as server, ExitStack() as stack:
        hold(server, "a", stack)
        text(server, "b")
        text(server, "c")
        assert loaded(server) == ["a", "c"]


def test_no_model_leaves_for_a_client_that_has_left(files, truths):
    with room_for_two(files) as server, ExitStack() as stack:
        steppers = [hold(server, name, stack)[0] for name in "ab"]
        wait_for(server, "c", stack).close()
        eventually(lambda: not server.residency.waiting)
        for stepper in steppers:
            stepper.let_go()
        assert [text(server, name) for name in "ab"] == [truths["a"], truths["b"]]
        assert [server.metric("model_loads_total", name) for name in NAMES] == [1, 1, 0]


def test_many_clients_all_get_their_own_model_s_reply(files, truths):
    with room_for_two(files, in_turns=True) as server, ThreadPoolExecutor(8) as clients:
        names = NAMES * 12
        assert list(clients.map(lambda name: text(server, name), names)) == [
            truths[name] for name in names
        ]
        assert len(loaded(server)) == 2


@pytest.mark.parametrize("harm", ["deleted", "cut", "flipped"])
def test_a_model_that_cannot_load_gets_a_503_and_the_others_go_on(files, truths, harm):
    sound = files[2].read_bytes()
    middle = len(sound) // 2
    with room_for_two(files) as server:
        files[2].unlink()
        if harm != "deleted":
            rest = bytes([sound[middle] ^ 1]) + sound[middle + 1 :] if harm == "flipped" else b""
            files[2].write_bytes(sound[:middle] + rest)
        for _ in range(2):
            assert [text(server, name) for name in "ab"] == [truths["a"], truths["b"]]
            status, message = server.refusal(TEXT, asking("c"))
            assert status == 503 and "c.hotcold" in message and str(files[2].parent) not in message
        # Only damage to the weights is found as late as after making room, and only once.
        assert loaded(server) == ["a", "b"] and server.json("/health")
        files[2].write_bytes(sound)
        assert text(server, "c") == truths["c"]


def test_a_damaged_file_does_not_stop_the_start_but_a_missing_one_does(files, truths, capsys):
    files[1].write_bytes(b"not a model")
    with serving(catalog(files)) as server:
        said = capsys.readouterr().err
        assert "Warning: b cannot be loaded" in said and "c needs 0." in said
        assert server.refusal(TEXT, asking("b"))[0] == 503 and text(server, "c") == truths["c"]
    files[1].unlink()
    assert "b.hotcold" in call(capsys, "serve", *files, "--port", 0).error()


@posix_only
def test_a_model_whose_file_was_overwritten_is_loaded_again(files, truths):
    with serving(catalog(files)) as server:
        text(server, "a")
        files[0].write_bytes(files[1].read_bytes())
        assert text(server, "a") == truths["b"]


def test_an_only_model_comes_back_from_an_idle_unload_under_any_name(files, truths):
    with serving(catalog(files[:1], idle_unload=0)) as server:
        for _ in range(2):
            eventually(lambda: server.json("/health") and not loaded(server))
            assert server.json(TEXT, asking("any"))["choices"][0]["text"] == truths["a"]
        eventually(lambda: not loaded(server))
        in_use.delete(files[0])  # on Windows, once the unloading is over
        assert server.refusal(TEXT, asking("any"))[0] == server.refusal("/health")[0] == 503
        shutil.copy(files[1], files[0])
        assert server.json("/health")


def test_a_prompt_outlasts_its_model_s_unload_on_disk(tiny_packed):
    body = {"prompt": list(range(5, 105)) * 4, "max_tokens": 3, "temperature": 0, "logprobs": 1}
    with serving(catalog([tiny_packed], idle_unload=0, prompt_cache=0.1)) as server:
        first = server.json(TEXT, body)
        eventually(lambda: not loaded(server))
        again = server.json(TEXT, body)
        assert again["choices"] == first["choices"]
        assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == 399
        assert server.metric("tokens_total", "restored") == 399
        assert server.metric("stored_bytes_total") > 0


@needs_torch
def test_models_share_the_vram_budget(originals):
    def on_gpu(**budget):
        return catalog(originals[:2], options={"device": "emulated"} | budget)

    need = on_gpu().offers[0].need.vram
    with serving(on_gpu(vram_budget=1.5 * need / GIB)) as server:
        for name in "ab":
            server.json(TEXT, asking(name, max_tokens=1))
            model = server.catalog.named(name).running.model
            assert loaded(server) == [name] and model.device == "emulated"
            assert 0 < model.transformer.vram <= need
            del model


def test_all_serves_the_cache_and_tells_sizes_of_one_source_apart(originals, tmp_path, capsys):
    assert "no model has been prepared" in call(capsys, "serve", "--all", "--port", 0).error()
    source = originals[0].with_suffix("")
    other, usual = (hotcold.prepare(source, None, w, quiet=True) for w in ("q8", "f16"))

    def names(*given, **options):
        return [offer.name for offer in catalog(given, True, **options).offers]

    assert set(names()) == {"a", store.name_of(other)}
    assert names(originals[1], usual, alias=["x", "y"]) == ["x", "y", "a"]
    namesake = hotcold.prepare(shutil.copytree(source, tmp_path / "a"), None, "f16", quiet=True)
    assert set(names()) == {store.name_of(path) for path in (other, usual, namesake)}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-a", "x", "-a", "x"], "two models would be called x"),
        (["-a", "x"] * 4, "more aliases (4) than models (3)"),
        (["-a", ""], "alias"),
        (["--profile", "counts"], "--profile needs just one"),
        (["--ram-budget", 0.01], "RAM budget is too small"),
        (["-c", 40, "--kv-tokens", 20], "20 KV tokens cannot hold"),
        (["--idle-unload", -1], "idle_unload"),
        (["--prompt-cache", "nan"], "prompt_cache"),
        (["--top-p", 2], "top_p"),
        (["-m", "another"], "-m"),
    ],
)
def test_a_mistake_is_named_at_the_start(originals, flags, cause, capsys):
    assert cause in call(capsys, "serve", *originals, "--port", 0, *flags).error()


def test_a_context_is_cut_to_each_model_s_own(originals, tiny_packed):
    offers = catalog([originals[0], tiny_packed], options={"context": 100}).offers
    assert [offer.context for offer in offers] == [48, 100]
    with pytest.raises(InputError, match="context"):
        catalog(originals[:1], options={"context": 100})


@given(st.lists(st.integers(1, 100), min_size=1, max_size=6), st.integers(100, 400))
def test_allotments_keep_together_any_two_that_fit_and_all_if_they_do(sizes, total):
    room, needs = Footprint(total), [Footprint(size) for size in sizes]
    parts = [allot(room, need, needs[:i] + needs[i + 1 :]) for i, need in enumerate(needs)]
    assert all(part.holds([need]) for part, need in zip(parts, needs, strict=True))
    for count in (1, 2, len(needs)):
        for group in combinations(range(len(needs)), count):
            assert room.holds(parts[i] for i in group) == room.holds(needs[i] for i in group)


def test_the_server_s_sampling_is_for_requests_that_are_silent(originals, truths):
    silent = {"prompt": [5, 6], "max_tokens": 8, "seed": 1}
    for default, own in [
        ({"temperature": 0}, {"temperature": 1}),
        ({"top_k": 1}, {"top_k": 0}),
        ({"top_p": 0}, {"top_p": 1}),
        ({"min_p": 1}, {"min_p": 0}),
    ]:
        with serving(catalog(originals[:1], **default)) as server:
            assert server.json("/activity")["sampling"] == default
            assert server.json(TEXT, silent)["choices"][0]["text"] == truths["a"]
            assert server.json("/completion", silent)["content"] == truths["a"]
            assert server.json(TEXT, silent | own)["choices"][0]["text"] != truths["a"]


def test_so_is_its_thinking(tmp_path):
    model = hotcold.prepare(save_thinker(tmp_path / "t"), tmp_path / "t.hotcold", "f16", quiet=True)
    hello = {"messages": [user("Hi")], "max_tokens": 8}
    routes = {CHAT: hello, "/v1/messages": hello, "/v1/responses": {"input": "Hi"}}
    for think in (True, False):
        with serving(catalog([model], think=think, temperature=0)) as server:
            for path, body in routes.items():
                assert ('"Um"' in server.request(path, body).text) is think
                switch = {"thinking": {"type": "disabled" if think else "enabled"}}
                assert ('"Um"' in server.request(path, body | switch).text) is not think
            effort = {"reasoning_effort": "none" if think else "high"}
            assert ('"Um"' in server.request(CHAT, hello | effort).text) is not think
