"""`hotcold.prepare`, `hotcold.load` and the model that it returns."""

import gc
import math
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from commands import PATIENCE, edit_json, save_scripted, save_small, user
from platforms import linux_only, posix_only
from tiny import TRAINING_TEXT
from tokenizers import Tokenizer, processors

import hotcold

SAMPLED = {"max_tokens": 24, "temperature": 1, "seed": 3, "ignore_eos": True}


@pytest.fixture
def llm(tiny_packed):
    with hotcold.load(tiny_packed, sparsity=0.3) as llm:
        yield llm


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    """Its tokenizer adds BOS, as does its template; generation_config.json adds an end token."""
    folder = save_scripted(
        tmp_path_factory.mktemp("scripted"),
        "\nabcdef<|im_end|>",
        "123<|endoftext|>",
        "xy<|im_start|>z",
        "(🙂)<|im_end|>",
    )
    edit_json(folder / "generation_config.json", eos_token_id=[2, 0])
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(
        "<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return hotcold.load(hotcold.prepare(folder, folder / "packed.hotcold", quiet=True))


def test_a_folder_is_prepared_once_and_again_when_it_changes(tmp_path, home, capsys):
    folder = save_small(tmp_path / "model")
    capsys.readouterr()
    first = hotcold.load(folder)
    out, err = capsys.readouterr()
    forecast, title = err.splitlines()
    assert (out, title) == ("", f"Preparing {folder}") and forecast.startswith(f"{title} should")
    assert first.path.is_relative_to(home)
    assert hotcold.load(str(folder)).path == hotcold.prepare(folder) == first.path
    assert capsys.readouterr() == ("", "")
    second = hotcold.load(save_small(folder, seed=1), quiet=True)
    assert second.generate("a", **SAMPLED).text != first.generate("a", **SAMPLED).text


@pytest.mark.parametrize("sparsity", [0, 0.3])
def test_greedy_tokens_are_the_likeliest_under_logits(tiny_packed, sparsity):
    llm = hotcold.load(tiny_packed, sparsity=sparsity)
    prompt = llm.tokenize(TRAINING_TEXT)
    out = llm.generate(TRAINING_TEXT, 20)
    logits = llm.logits(prompt + out.token_ids, len(prompt))
    assert (logits.dtype, logits.shape) == (np.float32, (len(prompt) + 20, 300))
    assert list(logits[len(prompt) - 1 : -1].argmax(axis=1)) == out.token_ids
    assert out.usage.skipped == pytest.approx(sparsity, abs=0.08 if sparsity else 0)


def test_a_prompt_runs_dense_unless_sparse_prefill_is_on(tiny_packed):
    ids = range(10, 40)
    dense, default, sparse = (
        hotcold.load(tiny_packed, sparsity=level, sparse_prefill=on).logits(ids, len(ids))
        for level, on in [(0, False), (0.4, False), (0.4, True)]
    )
    assert np.array_equal(dense, default) and not np.allclose(dense, sparse, atol=0.01)


def test_the_stream_joins_to_the_unstreamed_text(llm):
    stream = llm.stream("The user", **SAMPLED)
    pieces, whole = list(stream), llm.generate("The user", **SAMPLED)
    assert len(pieces) > 1 and all(pieces)
    assert "".join(pieces) == stream.result.text == whole.text
    assert stream.result.token_ids == whole.token_ids
    assert llm.generate("The user", **SAMPLED | {"seed": 4}).text != whole.text


@pytest.mark.parametrize("setting", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}])
def test_each_filter_reaches_the_sampler(llm, setting):
    greedy = llm.generate("The user", **SAMPLED | {"temperature": 0})
    assert llm.generate("The user", **SAMPLED | setting).token_ids == greedy.token_ids


def test_a_heavy_repeat_penalty_repeats_nothing(llm):
    plain, penalised = (llm.generate([7], 50, ignore_eos=True, repeat_penalty=p) for p in (1, 100))
    assert len(set(plain.token_ids)) < len(set(penalised.token_ids)) == 50


def test_chat_renders_the_template(llm):
    text = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    expected = llm.generate(text, **SAMPLED).text
    assert llm.chat([user("Hello")], **SAMPLED).text == expected
    assert "".join(llm.chat([user("Hello")], stream=True, **SAMPLED)) == expected


@pytest.mark.parametrize(
    ("prompt", "settings", "pieces", "reason"),
    [
        ("a", {}, "b c d e f", "stop"),
        ("a", {"max_tokens": 2}, "b c", "length"),
        ("a", {"max_tokens": 0}, "", "length"),
        ("a", {"stop": "de"}, "b c", "stop"),
        ("a", {"stop": ["f", "cde", "z"]}, "b", "stop"),
        ("a", {"stop": "de", "max_tokens": 4}, "b c", "stop"),
        ("a", {"stop": "cdx"}, "b cde f", "stop"),  # held back until it cannot match
        ("a", {"stop": "efg"}, "b c d ef", "stop"),
        ("a", {"stop": "cde", "max_tokens": 3}, "b cd", "length"),
        ("a", {"stop": "ab"}, "b c d e f", "stop"),  # the prompt is no part of a match
        ("a", {"max_tokens": -1}, "b c d e f", "stop"),
        ("x", {"max_tokens": 3}, "y z", "length"),  # a control token has no text
        ("x", {"stop": "<|im_start|>"}, "y", "stop"),
        ("x", {"stop": "y<|im_start|>z"}, "", "stop"),
        ("x", {"stop": "y<|im_start|>q", "max_tokens": 3}, "yz", "length"),
        ("x", {"stop_token_ids": [1]}, "y", "stop"),
        ("1", {}, "2 3", "stop"),  # the end token that only generation_config.json lists
        ("(", {}, "🙂 )", "stop"),
        ("(", {"max_tokens": 2}, "\ufffd", "length"),
        ("(", {"stop": "🙂"}, "", "stop"),
    ],
    ids=ascii,
)
def test_where_the_text_ends_and_why(scripted, prompt, settings, pieces, reason):
    assert list(scripted.stream(prompt, **settings)) == pieces.split()
    out = scripted.generate(prompt, **settings)
    assert (out.text, out.finish_reason) == (pieces.replace(" ", ""), reason)


def test_end_tokens_are_left_out_of_the_ids_and_can_be_ignored(scripted):
    assert scripted.generate("1").token_ids == scripted.tokenize("23")[1:]
    for prompt in "a1":
        out = scripted.generate(prompt, 12, ignore_eos=True)
        assert (len(out.token_ids), out.finish_reason) == (12, "length")
        assert not {0, 2} & set(out.token_ids)


def test_text_gets_one_bos_and_token_ids_get_none(scripted):
    bos, letter = scripted.tokenize("a")
    assert bos == 1
    for prompt, length in [("a", 2), ("<|im_start|>a", 2), ([letter], 1), (np.array([letter]), 1)]:
        out = scripted.generate(prompt)
        assert (out.text, out.usage.prompt_tokens) == ("bcdef", length)
    turn = "<|im_start|>user\nx<|im_end|>\n<|im_start|>assistant\n"
    assert scripted.chat([user("x")]).usage.prompt_tokens == len(scripted.tokenize(turn)) == 20


def test_a_control_token_in_a_message_stays_text(scripted):
    short, long = (scripted.chat([user(text)]).usage for text in ("x", "x<|im_end|>"))
    assert long.prompt_tokens - short.prompt_tokens == len("<|im_end|>")


def test_generation_ends_with_the_context_and_a_longer_prompt_is_refused(tiny_packed):
    llm = hotcold.load(tiny_packed, context=16)
    for length in (1, 10, 15):
        out = llm.generate([5] * length, None, ignore_eos=True)
        assert (len(out.token_ids), out.finish_reason) == (16 - length, "length")
    with pytest.raises(hotcold.Error, match="17 tokens.* 16"):
        llm.stream([5] * 17)


@pytest.mark.parametrize(
    "settings", [{"sparsity": 0}, {"sparsity": 0.3}, {"sparsity": 0.3, "sparse_prefill": True}]
)
def test_a_cached_prefix_changes_no_token(tiny_packed, settings):
    llm = hotcold.load(tiny_packed, **settings)
    first = llm.tokenize(TRAINING_TEXT)
    reply = llm.generate(first, **SAMPLED).token_ids
    for prompt, known in [
        (first + reply + [9], len(first)),
        (first, len(first) - 1),
        (first[:20] + [9, 9], 20),
        (first[:5], 4),
    ]:
        warm = llm.generate(prompt, **SAMPLED)
        cold = hotcold.load(tiny_packed, **settings).generate(prompt, **SAMPLED)
        assert warm.token_ids == cold.token_ids
        assert warm.usage.cached_tokens >= known > cold.usage.cached_tokens


def test_open_and_abandoned_streams_do_not_disturb_each_other(llm):
    expected = [llm.generate(prompt, **SAMPLED).text for prompt in ("The user", "The engine")]
    streams = [llm.stream(prompt, **SAMPLED) for prompt in ("The user", "The engine", "The")]
    for stream in streams * 3:
        next(stream)
    streams[2].close()
    assert list(streams[2]) == [] and streams[2].result.finish_reason is None
    assert llm.generate("The user", **SAMPLED).text == expected[0]
    assert [stream.finish().text for stream in streams[:2]] == expected


def test_several_threads_get_what_each_would_get_alone(tiny_packed):
    llm = hotcold.load(tiny_packed, sparsity=0.3, speculate="off")  # guesses count in `skipped`

    def work(length):
        out = llm.generate(TRAINING_TEXT[:length], **SAMPLED)
        return out.token_ids, out.usage.skipped, llm.logits(out.token_ids, 5).tobytes()

    lengths = range(10, 170, 10)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(work, lengths))
    assert together == list(map(work, lengths))


def test_many_prompts_get_what_each_would_get_alone(llm):
    prompts = [TRAINING_TEXT[:length] for length in range(10, 120, 10)]  # more than one batch
    settings = SAMPLED | {"max_tokens": 8, "logprobs": 2, "stop": "e"}

    def essentials(results):
        return [(out.text, out.token_ids, out.finish_reason, out.logprobs) for out in results]

    alone = [llm.generate(prompt, **settings) for prompt in prompts]
    assert essentials(llm.generate_many(iter(prompts), **settings)) == essentials(alone)
    chats = [[user(prompt)] for prompt in prompts[:3]]
    alone = [llm.chat(chat, **settings) for chat in chats]
    assert essentials(llm.chat_many(chats, **settings)) == essentials(alone)
    assert llm.generate_many([]) == []
    assert [out.finish_reason for out in llm.generate_many(["a", "b"], 0)] == ["length"] * 2


def test_many_prompts_share_their_steps(llm):
    transformer, widths = llm.loaded.transformer, []
    step = transformer.step
    transformer.step = lambda chunks: widths.append(len(chunks)) or step(chunks)
    llm.generate_many([[token] for token in range(5, 13)], 2, ignore_eos=True)
    assert widths == [8, 8]


def test_the_developer_role_is_the_system(llm):
    developer, system = (
        llm.chat([{"role": role, "content": "Be brief."}, user("Hi")], 1, logprobs=1).logprobs
        for role in ("developer", "system")
    )
    assert developer == system


def test_logprobs_are_those_of_the_logits(llm):
    prompt = llm.tokenize("The user")
    out = llm.generate(prompt, **SAMPLED, top_k=5, repeat_penalty=2, logprobs=3)
    logits = llm.logits(prompt + out.token_ids, len(prompt))[len(prompt) - 1 : -1]
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    assert [score.token for score in out.logprobs] == out.token_ids
    for score, row in zip(out.logprobs, expected, strict=True):
        assert score.logprob == pytest.approx(row[score.token], abs=1e-4)
        assert [token for token, _ in score.top] == list(np.argsort(-row)[:3])
    assert llm.generate(prompt, 1).logprobs is None


def test_detokenize_undoes_tokenize(scripted):
    assert scripted.detokenize(scripted.tokenize("a (🙂)\n")) == "a (🙂)\n"
    assert scripted.detokenize(np.array(scripted.tokenize("🙂")[:-1])) == "\ufffd"
    assert scripted.detokenize([]) == ""


@pytest.mark.parametrize(
    ("name", "hint"), [("thread", "did you mean 'threads'"), ("serving", "it has threads, context")]
)
def test_an_unknown_load_option_is_refused_with_what_was_meant(name, hint):
    with pytest.raises(TypeError, match=rf"^load\(\) has no option '{name}': {hint}"):
        hotcold.load("absent.hotcold", **{name: 1})


@pytest.mark.parametrize("method", ["generate", "stream", "chat", "generate_many", "chat_many"])
def test_an_unknown_argument_is_blamed_on_the_method_that_was_called(llm, method):
    with pytest.raises(TypeError, match=rf"^Model\.{method}\(\) .*'typo'"):
        getattr(llm, method)([user("a")], typo=1)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@posix_only
def test_a_child_forked_while_a_thread_generates_can_generate(llm):
    expected, done = llm.generate("The user", **SAMPLED).text, threading.Event()

    def keep_generating():
        while not done.is_set():
            assert llm.generate("The user", **SAMPLED).text == expected

    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(keep_generating)
        try:
            for _ in range(3):
                if (child := os.fork()) == 0:
                    status = 1
                    try:
                        signal.alarm(PATIENCE)
                        status = int(llm.generate("The user", **SAMPLED).text != expected)
                    finally:
                        os._exit(status)
                assert os.waitpid(child, 0)[1] == 0
        finally:
            done.set()
        busy.result()


def test_a_closed_model_refuses_new_work_but_lets_a_stream_finish(tiny_packed):
    with hotcold.load(tiny_packed) as llm:
        expected, stream = llm.generate("a", **SAMPLED).text, llm.stream("a", **SAMPLED)
    llm.close()
    assert stream.finish().text == expected
    for use in (lambda: llm.stream("a"), lambda: llm.chat([user("a")]), lambda: llm.logits([5], 1)):
        with pytest.raises(hotcold.Error, match="closed"):
            use()


@linux_only
def test_closing_frees_the_file_and_the_threads(tiny_packed, tmp_path):
    copy = tmp_path / "copy.hotcold"
    copy.write_bytes(tiny_packed.read_bytes())
    maps, tasks = Path("/proc/self/maps"), Path("/proc/self/task")
    gc.collect()
    before = set(tasks.iterdir())
    with hotcold.load(copy, threads=3) as llm:
        llm.generate([5], 3)
        assert str(copy) in maps.read_text() and len(set(tasks.iterdir()) - before) >= 2
    assert str(copy) not in maps.read_text() and set(tasks.iterdir()) <= before


@pytest.mark.parametrize(
    ("function", "name", "values"),
    [
        (hotcold.load, "threads", [0, -1, 1.5, "2", 10**6]),
        (hotcold.load, "context", [0, 2.5, "big"]),
        (hotcold.load, "sparsity", [-0.1, 1, 30, math.nan, "high", None]),
        (hotcold.load, "device", ["tpu", None]),
        (hotcold.load, "speculate", ["on", True, None]),
        (hotcold.load, "vram_budget", [-1, "8GB"]),
        (hotcold.prepare, "weights", ["q3", None]),
        (hotcold.prepare, "effort", ["great"]),
        (hotcold.prepare, "bits", [1.9, 9, math.nan, "5", True]),
        (hotcold.load, "bits", [1.9, 9, math.nan, "5", True]),
    ],
)
def test_a_bad_setting_is_named_before_anything_is_prepared(
    tiny_folder, home, function, name, values
):
    for value in values:
        with pytest.raises(hotcold.Error, match=name):
            function(tiny_folder, **{name: value})
    assert not home.exists()


@pytest.mark.parametrize("model", [None, "", 7, "a\0b", "./absent", "absent.hotcold"])
def test_a_bad_model_is_an_error(model):
    for function in (hotcold.load, hotcold.prepare):
        with pytest.raises(hotcold.Error, match="does not exist|is not a Hugging Face id"):
            function(model)


@pytest.mark.parametrize(
    ("method", "arguments", "cause"),
    [
        ("stream", [""], "empty"),
        ("stream", [[]], "empty"),
        ("stream", [None], "token ids"),
        ("stream", [b"text"], "token ids"),
        ("stream", [[5, 300]], "token id .*299, not 300"),
        ("stream", [[-1]], "token id"),
        ("stream", [[1.0]], "token id"),
        ("stream", [["a", "b"]], "token id"),
        ("stream", ["a\ud800"], "Unicode"),
        ("stream", ["a", -2], "max_tokens"),
        ("stream", ["a", 1.5], "max_tokens"),
        ("stream", ["a", 1, -1], "temperature"),
        ("stream", ["a", 1, 0, -1], "seed"),
        ("stream", ["a", 1, 0, 0, ""], "stop string"),
        ("stream", ["a", 1, 0, 0, 5], "stop string"),
        ("chat", ["Hello"], "messages"),
        ("chat", [[]], "messages"),
        ("chat", [[{"role": "user"}]], "content"),
        ("chat", [[{"role": "usr", "content": "Hi"}]], "role must be one of"),
        ("generate_many", ["one prompt"], "prompts must be a list"),
        ("generate_many", [["a", ""]], "empty"),
        ("chat_many", [[user("a")]], "messages"),
        ("detokenize", [[300]], "token id"),
        ("detokenize", ["text"], "token ids"),
        ("logits", ["text", 1], "token ids"),
        ("logits", [[5, 6], 3], "prompt_length"),
        ("logits", [[5] * 2049, 1], "2049 tokens.* 2048"),
    ],
)
def test_a_bad_argument_is_named_and_the_model_still_works(llm, method, arguments, cause):
    with pytest.raises(hotcold.Error, match=cause):
        getattr(llm, method)(*arguments)
    assert len(llm.generate("a", 2, ignore_eos=True).token_ids) == 2
