"""`hotcold bench` and `eval`, alone and beside a stand-in for llama.cpp."""

import re
import shutil
import sys
from ctypes import memmove
from statistics import median
from types import SimpleNamespace

import numpy as np
import pytest
from commands import call, save_small
from comparisons import kl, transformers_logits
from tiny import TRAINING_TEXT

import hotcold
from hotcold.loading.loaded import LoadedModel
from hotcold.measure.baseline import LlamaCpp

SHORT = ["-p", 20, "-n", 6, "-t", 1, "--sparsity", 0.3]


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TRAINING_TEXT)
    return tmp_path / "text.txt"


@pytest.fixture
def rival(tiny_packed, tmp_path, monkeypatch):
    """A `llama_cpp` module that records its input, and answers as hotcold does at sparsity 0."""
    rival = SimpleNamespace(path=tmp_path / "model.gguf", vocabulary=300, sequences=[], runs=[])
    rival.path.write_bytes(b"GGUF")
    rival.has_q8, rival.hybrid, rival.restored = True, False, []

    class Llama:
        model = ctx = None

        def __init__(self, path, **settings):
            if rival.path.read_bytes() != b"GGUF":
                raise ValueError(f"Failed to load model from file: {path}")
            if "type_k" in settings and not rival.has_q8:
                raise ValueError("Failed to create llama_context")
            rival.settings, self.calls = settings, []  # calls: (position, tokens)
            rival.runs.append((settings, self.calls))

        def n_vocab(self):
            return rival.vocabulary

        def reset(self):
            rival.sequences.append([])
            self.n_tokens = 0

        def eval(self, tokens):
            rival.sequences[-1].append(list(tokens))
            self.calls.append((self.n_tokens, len(tokens)))
            self.n_tokens += len(tokens)
            assert self.n_tokens <= rival.settings["n_ctx"]
            if rival.settings["logits_all"]:
                self.scores = hotcold.load(tiny_packed, sparsity=0).logits(tokens, len(tokens))

    module = SimpleNamespace(
        Llama=Llama, __version__="0.0", llama_print_system_info=lambda: b"CPU : AVX2 = 1 | "
    )
    module.GGML_TYPE_Q8_0, module.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY = 8, 1
    module.llama_model_is_hybrid = lambda model: rival.hybrid
    module.llama_state_seq_get_size_ext = lambda *_: 5
    module.llama_state_seq_get_data_ext = lambda _, data, size, *__: memmove(data, b"state", size)
    module.llama_state_seq_set_data_ext = lambda _, data, *__: rival.restored.append(bytes(data))
    monkeypatch.setitem(sys.modules, "llama_cpp", module)
    return rival


def rows(table):
    return [re.split(" {2,}", line) for line in table.splitlines()]


def test_bench_reports_medians_bytes_and_ratios(tiny_packed, rival, capsys):
    command = ["bench", tiny_packed, *SHORT, "-r", 3, "--against", rival.path, "--json"]
    report = call(capsys, *command).json()
    assert (report["prefill_tokens"], report["decode_tokens"], report["threads"]) == (20, 6, 1)
    assert report["bandwidth"] > 0 and "AVX2" in report["llama_cpp"]
    assert [rate["name"] for rate in report["prefill"]] == ["dense", "llama.cpp"]
    assert [rate["name"] for rate in report["decode"]] == ["dense", "sparsity 0.3", "llama.cpp"]
    for rates in (report["prefill"], report["decode"]):
        for rate in rates:
            assert len(rate["runs"]) == 3 and rate["tokens_per_second"] == median(rate["runs"])
            assert rate["ratio"] == pytest.approx(
                median(np.divide(rate["runs"], rates[-1]["runs"]))
            )
    dense, sparse, _ = report["decode"]
    assert dense["skipped"] == 0 and sparse["skipped"] == pytest.approx(0.3, abs=0.1)
    assert 0 < sparse["bytes_per_token"] < dense["bytes_per_token"] < tiny_packed.stat().st_size
    read = sparse["bytes_per_token"] * sparse["tokens_per_second"]
    assert sparse["gb_per_second"] == pytest.approx(read / 1e9)

    # llama.cpp gets as many threads, whole prompts, and then single tokens.
    assert rival.settings["n_threads"] == rival.settings["n_threads_batch"] == 1
    steps = [list(map(len, sequence)) for sequence in rival.sequences]
    assert steps.count([20]) == [step[1:] for step in steps].count([1] * 6) == 3


@pytest.mark.parametrize("against", [False, True])
def test_the_bench_table(tiny_packed, rival, against, capsys):
    extra = ["--against", rival.path] * against
    status, out, err = call(capsys, "bench", tiny_packed, *SHORT, "-r", 1, *extra)
    assert status == 0 and "GB/s" in out and "Measuring" in err
    table = {(row[0], row[1]): row[2:] for row in rows(out) if re.match("prefill|decode", row[0])}
    assert len(table) == 3 + 2 * against and ("llama.cpp" in out) == against
    assert float(table["prefill 20", "dense"][0]) > 0
    assert "0.0%" in table["decode 6", "dense"] and "0.0%" not in table["decode 6", "sparsity 0.3"]
    if against:
        assert table["decode 6", "llama.cpp"][-1] == "1.00x"


@pytest.mark.parametrize("sparsity", [0, 0.3])
def test_bench_fills_each_cache_once_and_returns_to_its_depth(
    tiny_packed, rival, capsys, monkeypatch, sparsity
):
    ours, step = [], LoadedModel.step

    def recorded(model, chunks):
        (chunk,) = chunks
        ours.append((len(chunk.state.tokens), len(chunk.tokens)))
        return step(model, chunks)

    monkeypatch.setattr(LoadedModel, "step", recorded)
    monkeypatch.setattr("hotcold.measure.speed._PROBE_MIB", 1)
    command = ["bench", tiny_packed, *SHORT, "-n", 2, "-r", 2, "-d", 100, "--json"]
    command += ["--sparsity", sparsity]
    report = call(capsys, *command, "--kv-cache", "q8", "--against", rival.path).json()
    assert (report["depth"], report["kv_cache"]) == (100, "q8")
    for rates in (report["prefill"], report["decode"]):
        default, quantized = rates[-2:]
        assert (default["name"], default["ratio"]) == ("llama.cpp", 1)
        assert quantized["name"] == "llama.cpp, q8_0 cache"
    assert [(s.get("type_k"), s.get("type_v")) for s, _ in rival.runs] == [(None, None), (8, 8)]
    for calls in (ours, *(calls for _, calls in rival.runs)):
        assert calls[0] == (0, 100) and set(calls[1:]) == {(100, 20), (100, 8), (108, 1), (109, 1)}

    halves = call(capsys, *command, "-p", 0, "-r", 1).json()
    assert (halves["prefill"], halves["kv_cache"]) == ([], "f16")
    saved = halves["decode"][0]["bytes_per_token"] - report["decode"][0]["bytes_per_token"]
    assert saved == 109.5 * 2 * 2 * 2 * (2 * 24 - (24 + 4))  # layers, heads, keys and values


def test_llama_cpp_goes_back_to_a_recurrent_state_and_does_not_clear_it(rival):
    rival.hybrid = True
    baseline = LlamaCpp(rival.path, 300, threads=1, context=16)
    baseline.fill([1, 2, 3])
    baseline.prefill([4, 5])
    baseline.prefill([6])
    assert len(rival.sequences) == 1 and rival.restored == [b"state", b"state"]
    assert rival.runs[0][1] == [(0, 3), (3, 2), (3, 1)]


def test_bench_adds_llama_cpp_without_flash_attention(tiny_packed, rival, capsys, monkeypatch):
    monkeypatch.setattr("hotcold.measure.speed._PROBE_MIB", 1)
    command = ["bench", tiny_packed, *SHORT, "-r", 1, "--without-flash", "--json"]
    default, plain = call(capsys, *command, "--against", rival.path).json()["decode"][-2:]
    assert (default["ratio"], plain["name"]) == (1, "llama.cpp, no flash attention")
    assert [settings["flash_attn"] for settings, _ in rival.runs] == [True, False]
    status, _, err = call(capsys, *command)
    assert status != 0 and "needs --against" in err


def test_bench_goes_on_without_a_q8_0_cache_that_llama_cpp_refuses(
    tiny_packed, rival, capsys, monkeypatch
):
    monkeypatch.setattr("hotcold.measure.speed._PROBE_MIB", 1)
    rival.has_q8, flags = False, ["-p", 0, "-r", 1, "--kv-cache", "q8", "--against", rival.path]
    status, out, err = call(capsys, "bench", tiny_packed, *SHORT, *flags)
    assert status == 0 and "left out" in err and "cache is q8" in out and "1.00x" in out
    assert "q8_0" not in out and "prefill" not in out


@pytest.mark.parametrize("kv_cache", ["f16", "q8"])
def test_eval_gives_what_logits_give_against_transformers(
    tiny_packed, tiny_folder, text, rival, kv_cache, capsys
):
    levels = ["--sparsity", 0.3, "--sparsity", 0, "--kv-cache", kv_cache]
    command = ["eval", tiny_packed, "--text", text, *levels, "--against", rival.path, "--json"]
    report = call(capsys, *command).json()
    ids = hotcold.load(tiny_packed).tokenize(TRAINING_TEXT)
    half = len(ids) // 2
    truth, targets = transformers_logits(tiny_folder, ids)[half:-1], ids[half + 1 :]

    def perplexity(logits):
        chosen = logits[np.arange(len(targets)), targets]
        return np.exp(np.mean(np.log(np.exp(logits).sum(axis=1)) - chosen))

    assert (report["windows"], report["scored_tokens"]) == (1, len(targets))
    assert report["source_perplexity"] == pytest.approx(perplexity(truth), rel=1e-3)
    runs = (0, kv_cache), (0.3, kv_cache), (0, "f16")
    for level, (sparsity, cache) in zip(
        [*report["levels"], report["llama_cpp"]], runs, strict=True
    ):
        llm = hotcold.load(tiny_packed, sparsity=sparsity, kv_cache=cache)
        ours = llm.logits(ids, half)[half:-1]
        assert level["kl"] == pytest.approx(kl(truth, ours).mean(), rel=1e-3)
        assert level["top1"] == pytest.approx((truth.argmax(1) == ours.argmax(1)).mean())
        assert level["perplexity"] == pytest.approx(perplexity(ours), rel=1e-3)


def test_the_eval_table_has_every_level_of_the_file(tiny_packed, rival, capsys):
    command = ["eval", tiny_packed, "--windows", 1]
    report = call(capsys, *command, "--json").json()
    assert report["llama_cpp"] is None and len(report["levels"]) > 3
    out = call(capsys, *command, "--against", rival.path).out
    *table, last = rows(out)[-len(report["levels"]) - 1 :]
    for row, level in zip(table, report["levels"], strict=True):
        assert float(row[0].split()[0]) == level["sparsity"] and f"{level['kl']:.4f}" in row
        assert ("auto" in row[0]) == (level["sparsity"] == report["auto_sparsity"])
    assert last[0] == "llama.cpp"


def test_eval_needs_the_source_that_was_packed(tiny_folder, text, tmp_path, capsys):
    folder = save_small(tmp_path / "model")
    command = ["eval", hotcold.prepare(folder, quiet=True), "--text", text, "--sparsity", "auto"]
    before = call(capsys, *command, "--json").json()
    moved = shutil.move(folder, tmp_path / "moved")
    assert "--source" in call(capsys, *command).error()
    assert call(capsys, *command, "--source", moved, "--json").json() == before
    assert "not the model" in call(capsys, *command, "--source", tiny_folder).error()
    save_small(folder, seed=1)
    assert "has changed" in call(capsys, *command).error()


@pytest.mark.parametrize("command", ["bench", "eval"])
def test_a_rival_that_cannot_run_gets_one_line(tiny_packed, rival, command, capsys, monkeypatch):
    def error(path=rival.path):
        return call(capsys, command, tiny_packed, "--against", path).error()

    assert "absent.gguf does not exist" in error(rival.path.with_name("absent.gguf"))
    rival.vocabulary = 32000
    assert re.search("another model.*32000.*300", error())
    rival.path.write_bytes(b"junk")
    assert f"cannot load {rival.path}" in error()
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    assert "llama-cpp-python" in error()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("bench -r 0", "--rounds"),
        ("bench -p 5000", "2048.*5000|5000.*2048"),
        ("bench -d 2000", "-d.*2512.*2048"),
        ("bench --kv-cache q4", "f16 or q8"),
        ("eval --kv-cache q4", "f16 or q8"),
        ("bench --sparsity 2", "sparsity"),
        ("eval --sparsity most", "sparsity"),
        ("eval --text absent.txt", "absent.txt"),
        ("eval --text text.txt", "at least 8"),
    ],
)
def test_a_mistake_gets_one_line(tiny_packed, text, command, cause, capsys, monkeypatch):
    monkeypatch.chdir(text.parent)
    text.write_text("Hi")
    assert re.search(cause, call(capsys, *command.split(), tiny_packed).error())


def test_inspect_says_that_a_smooth_models_sparsity_is_not_what_a_run_skips(tiny_packed, capsys):
    shown = call(capsys, "inspect", tiny_packed).out
    assert "Under silu they still count, so it is not the share that a run skips" in shown
