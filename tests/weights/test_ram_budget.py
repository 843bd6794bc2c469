"""A model that is larger than its RAM budget gives the resident model's bits, or a clear error."""

import errno
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from budgets import budget_for, count_only_the_model
from commands import call
from platforms import posix_only
from small_mixtures import EVERY_OPTION, PLAIN, small_mixture

import hotcold
from benchmarks.common.synthetic_relu import SyntheticModel
from hotcold.errors import InputError, ModelError, WeightsLost
from hotcold.formats.packed import PackedFile
from hotcold.loading import ram
from hotcold.sources.synthetic import relu_llama
from hotcold.system.files import OpenFile
from hotcold.weights.budget import GIB
from hotcold.weights.disk import THREADS

CONTEXT = 256
TOKENS = np.random.default_rng(0).integers(0, 256, 70).tolist()


@pytest.fixture(autouse=True)
def only_the_model(monkeypatch):
    count_only_the_model(monkeypatch)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("larger")
    models = {
        "mixture": small_mixture(replace(PLAIN, layer_specs=PLAIN.layer_specs * 2, context=40_000)),
        "shared": small_mixture(EVERY_OPTION, "auto"),
        "relu": SyntheticModel(relu_llama(128, 256, 7, vocab_size=256)),
    }
    return {name: model.save(folder / f"{name}.hotcold") for name, model in models.items()}


@pytest.fixture
def copied(files, tmp_path):
    return lambda name: shutil.copy(files[name], tmp_path / f"{name}.hotcold")


def load(path, share=None, **options):
    budget = None if share is None else budget_for(path, share, CONTEXT)
    options = {"context": CONTEXT, "quiet": True, "device": "cpu"} | options
    llm = hotcold.load(path, threads=2, ram_budget=budget, **options)
    if store := llm.loaded.ram.store:
        store.filler.wait()
    return llm


def reply(llm, prompt=TOKENS[:20], tokens=24):
    return llm.generate(prompt, tokens, temperature=1, seed=1, ignore_eos=True)


@pytest.mark.parametrize("name", ["mixture", "shared", "relu"])
@pytest.mark.parametrize("share", [0, 0.5])
def test_logits_keep_their_bits_at_any_budget(files, name, share):
    sparsity = "auto" if name == "relu" else 0.4
    whole, tiered = (load(files[name], part, sparsity=sparsity) for part in (None, share))
    assert np.array_equal(tiered.logits(TOKENS, 30), whole.logits(TOKENS, 30))
    expected, result = reply(whole), reply(tiered)
    assert result.token_ids == expected.token_ids
    assert result.usage.skipped == pytest.approx(expected.usage.skipped, abs=0.02)
    assert result.usage.disk_bytes > 0 and result.usage.hit_rate < 1
    assert (expected.usage.disk_bytes, expected.usage.hit_rate) == (0, None)


def test_a_dense_model_reads_in_proportion_to_its_part_on_disk(files):
    read = {}
    for share in (0, 0.5):
        llm = load(files["relu"], share, speculate="off")
        usage = reply(llm, tokens=40).usage
        read[share] = usage.disk_bytes / 40
        assert read[share] == pytest.approx(llm.loaded.ram.store.tiers.on_disk, rel=0.05)
    assert read[0.5] < 0.8 * read[0]


def test_one_line_says_what_lies_where(files, capsys):
    load(files["mixture"], 0.5, quiet=False)
    assert re.fullmatch(
        r"The model is larger than the RAM budget: \d+ of 48 experts .* from disk\. "
        r"More experts stay in RAM while prompts and the KV cache leave room\.\n",
        capsys.readouterr().err,
    )
    llm = hotcold.load(files["mixture"], ram_budget=1, device="cpu")
    assert llm.loaded.ram.store is None and capsys.readouterr().err == ""


def test_the_default_budget_is_what_the_machine_has_free(files, monkeypatch):
    free = budget_for(files["mixture"], 0.5, CONTEXT) * GIB + (256 << 20)
    monkeypatch.setattr(ram, "free_memory_bytes", lambda: int(free))
    assert reply(load(files["mixture"])).usage.disk_bytes > 0


def test_a_conversation_keeps_its_cache_in_a_pool_of_one_context(files):
    budget = budget_for(files["mixture"], 0.5, 1024)
    llm = hotcold.load(files["mixture"], 2, 1024, device="cpu", ram_budget=budget, quiet=True)
    prompt = TOKENS * 9
    reply(llm, prompt[:600], 4)
    second = reply(llm, prompt, 380)
    assert second.usage.cached_tokens >= 599
    assert llm.loaded.ram.shares.longest == 1024
    assert second.token_ids == reply(load(files["mixture"], context=1024), prompt, 380).token_ids


def test_a_tight_budget_shortens_the_default_context_and_says_so(files, capsys):
    budget = budget_for(files["mixture"], 0.5, 2048)
    assert hotcold.load(files["mixture"], 2, device="cpu", ram_budget=budget).context == 2048
    assert "The context is 2048 tokens" in capsys.readouterr().err


def test_the_default_context_is_long_where_memory_allows(files):
    path, options = files["mixture"], {"device": "cpu", "quiet": True}
    assert hotcold.load(path, **options).context == 32768
    assert hotcold.load(path, kv_tokens=10_000, **options).context == 8192
    assert hotcold.load(path, ram_budget=budget_for(path, 2, 20_000), **options).context == 16384
    assert hotcold.load(path, ram_budget=budget_for(path, 2, 8192), **options).context == 8192
    # Half of the cache makes room for all the weights.
    assert hotcold.load(path, ram_budget=budget_for(path, 0.5, 8192), **options).context == 4096


@pytest.mark.parametrize("name", ["mixture", "relu"])
def test_a_budget_that_is_too_small_names_one_that_works(files, name):
    with pytest.raises(InputError, match="too small") as refusal:
        load(files[name], -0.05)
    assert "\n" not in str(refusal.value)
    least = float(re.search(r"at least ([\d.]+) GiB", str(refusal.value))[1])
    assert reply(hotcold.load(files[name], context=CONTEXT, ram_budget=least)).token_ids


@pytest.mark.parametrize("budget", [-1, float("nan"), float("inf"), "4", True])
def test_a_budget_must_be_a_size(files, budget):
    with pytest.raises(InputError, match="ram_budget"):
        hotcold.load(files["mixture"], ram_budget=budget)


def test_the_cache_starts_with_the_profile_s_commonest_experts(files):
    held = load(files["mixture"], 0.5).loaded.ram.store.cache.held()
    counts = np.stack([layer.counts for layer in PackedFile(files["mixture"]).layers()])
    assert 0 < held.sum() < held.size and counts[held].min() >= counts[~held].max()


def test_a_prompt_reads_each_missing_expert_once_and_spares_the_hot_set(files):
    llm = load(files["mixture"], 0.8)
    store = llm.loaded.ram.store
    held = store.cache.held()
    usage = llm.generate(TOKENS * 3, 1).usage
    assert 0 < usage.disk_bytes <= 1.25 * (~held).sum() * store.tiers.sizes.expert
    # Only the slots that reads in flight need are given up, though every expert was used.
    assert (held & ~store.cache.held()).sum() <= THREADS < held.sum() / 2


@pytest.mark.parametrize("name", ["mixture", "relu"])
def test_streams_at_once_give_what_each_gives_alone(files, name):
    prompts = [TOKENS[:20], TOKENS[20:60], TOKENS[5:30]]
    alone = [reply(load(files[name]), prompt).token_ids for prompt in prompts]
    llm = load(files[name], 0)
    with ThreadPoolExecutor(3) as threads:
        together = list(threads.map(lambda prompt: reply(llm, prompt).token_ids, prompts))
    assert together == alone
    batch = llm.generate_many(prompts, max_tokens=24, temperature=1, seed=1, ignore_eos=True)
    assert [each.token_ids for each in batch] == alone


@posix_only
def test_plain_reads_serve_where_direct_ones_are_refused(files, monkeypatch):
    def refuse(descriptor, command, flags=0):
        if flags:
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr("fcntl.fcntl", refuse)
    llm = load(files["mixture"], 0.2)
    assert not llm.loaded.ram.store._reader.disk.direct
    assert reply(llm).token_ids == reply(load(files["mixture"])).token_ids


def flip(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))


def test_a_damaged_expert_is_found_when_it_is_first_read(copied):
    path = copied("mixture")
    packed = PackedFile(path)
    rare = 1 + int(np.argsort(next(packed.layers()).counts[1:])[6])  # loading reads the first
    start, _ = packed.file.span("layers.0.experts")
    flip(path, start + rare * packed.stored_experts()[0].unit_bytes + 5000)
    llm = load(path, 0)  # which has not read it
    for _ in range(2):
        with pytest.raises(WeightsLost, match=rf"mixture.hotcold is damaged.*experts\[{rare}\]"):
            llm.generate(TOKENS, 2)


@pytest.mark.parametrize("share", [None, 0])
@pytest.mark.parametrize("tensor", ["embedding.rows", "layers.3.qkv.rows"])
def test_other_damage_is_found_while_loading(copied, share, tensor):
    path = copied("relu")
    flip(path, PackedFile(path).file.span(tensor)[0] + 100)
    with pytest.raises(ModelError, match="relu.hotcold is damaged"):
        load(path, share)


@pytest.mark.parametrize("name", ["mixture", "relu"])
@pytest.mark.parametrize("fault", [pytest.param("cut", marks=posix_only), "changed", "unreadable"])
def test_a_file_that_fails_in_use_is_named(copied, monkeypatch, name, fault):
    path = copied(name)
    llm = load(path, 0)
    reply(llm)

    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    if fault == "cut":
        os.truncate(path, path.stat().st_size // 2)
    elif fault == "changed":
        flip(path, path.stat().st_size // 2)
    else:
        monkeypatch.setattr(OpenFile, "read", fail)
    with pytest.raises(WeightsLost, match=f"{name}.hotcold"):
        reply(llm, TOKENS[30:])
    assert llm.loaded.failure


def test_the_commands_report_the_disk(files, capsys):
    budget = "--ram-budget", budget_for(files["mixture"], 0.5, CONTEXT)
    common = files["mixture"], *budget, "--device", "cpu"
    result = call(capsys, "run", *common, "-c", CONTEXT, "--raw", "-p", "abc", "-n", 8)
    assert result.status == 0 and re.search(r"\d+% RAM hits, \d+ MB from disk\]", result.err)
    report = call(capsys, "bench", *common, "-p", 8, "-n", 24, "-r", 1, "--json").json()
    (decode,) = report["decode"]
    assert decode["disk_bytes_per_token"] > 0 and 0 < decode["hit_rate"] < 1
    assert "too small" in call(capsys, "run", files["relu"], "--ram-budget", 0, "-p", "a").error()


@pytest.mark.parametrize("name", ["mixture", "relu"])
def test_plan_predicts_what_loading_leaves_on_disk(files, capsys, tmp_path, name):
    machine = tmp_path / "pc.json"
    machine.write_text('{"cpu_bandwidth": 10, "disk_bandwidth": 0.001}')
    common = "plan", files[name], "--hardware", machine, "-c", CONTEXT
    assert call(capsys, *common, "--json").json()["disk"] is None
    budget = "--ram-budget", budget_for(files[name], 0.3, CONTEXT)
    report = call(capsys, *common, *budget, "--json").json()
    llm, disk = load(files[name], 0.3), report["disk"]
    # Pages pad these tiny experts and layers, which the plan does not count.
    assert disk["stored_bytes"] == pytest.approx(llm.loaded.ram.store.tiers.on_disk, rel=0.6)
    rate = disk["predicted_tokens_per_second"]
    assert rate == pytest.approx(1e6 / disk["predicted_disk_bytes"], rel=0.01)
    assert re.search(r"GPU +RAM +disk.*moved to disk", call(capsys, *common, *budget).out, re.S)


@pytest.mark.parametrize("model", ["mixture", "qwen3-30b-a3b"])
def test_plan_measures_a_disk_that_it_is_not_told_of(files, capsys, model):
    given = files.get(model, model), "--hardware", "pc-low", "--vram-budget", 0, "--ram-budget", 0
    disk = call(capsys, "plan", *given, "--json").json()["disk"]
    assert disk["disk_bandwidth"] > 0 and not disk["runs"]
