"""The predicted file against the real one, and the checks that come before the work."""

import re
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
from budgets import count_only_the_model
from families import SIZES, create
from newer_families import create_newer, save_in_mxfp4
from recurrent_families import create_recurrent
from tiny import save_llama
from tiny_transformers import save_model

import hotcold
from hotcold.backends import gpu
from hotcold.errors import InputError, ModelError, StorageError
from hotcold.formats.packed import PackedFile
from hotcold.loading import ram
from hotcold.loading.options import LoadOptions
from hotcold.offline import resources
from hotcold.offline.forecast import file_bytes, predicted_file
from hotcold.offline.job import Job
from hotcold.offline.lone_config import config_job
from hotcold.offline.prepare import survey
from hotcold.offline.recipe import make_recipe
from hotcold.offline.resources import announcement, check_resources, check_runs, disk_bytes
from hotcold.sources.shapes import NAMED
from hotcold.sources.source import locate
from hotcold.weights.budget import GIB
from hotcold.weights.contents import Contents, OnGpu

SHORT = SIZES | {"max_position_embeddings": 48}
SOURCES = {
    "dense": lambda folder: save_llama(folder, max_position_embeddings=48),
    "positions": lambda folder: save_model(create("gpt2", SHORT, n_inner=384), folder),
    "mxfp4": lambda folder: save_in_mxfp4(create_newer("gpt-oss", SHORT), folder),
    "recurrent mixture": lambda f: save_model(create_recurrent("qwen3_5_moe_text", SHORT), f),
    "per-layer embeddings": lambda folder: save_model(create_newer("gemma4", SHORT), folder),
}
LLAMA_70B = Job(
    name="owner/large",
    config=NAMED["llama-70b"].config.with_activation("silu"),
    recipe=make_recipe(),
    threads=4,
    usual_bits=4.6,
    download_bytes=138 * 10**9,
    held_bytes=3 * 10**9,
)


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(gpu, "has_driver", lambda: False)


def job_of(folder, **size):
    return survey(locate(folder), make_recipe(**size), 1, sized=True)


def prepared(folder, **options):
    (text := folder.parent / "text").write_text(" ".join(map(str, range(200))))
    return PackedFile(hotcold.prepare(folder, text=text, threads=1, quiet=True, **options))


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("dense", {"weights": "f16"}),
        ("positions", {"bits": 6}),
        ("mxfp4", {"weights": "q8"}),
        ("recurrent mixture", {"bits": 3}),
        ("per-layer embeddings", {"bits": 4.6}),
    ],
)
def test_the_predicted_size_is_the_real_one(tmp_path, name, size):
    folder = SOURCES[name](tmp_path / "model")
    job, packed = job_of(folder, **size), prepared(folder, **size)
    assert file_bytes(job) == pytest.approx(packed.size, rel=0.02)
    sizes, real = predicted_file(job).sizes(OnGpu()), Contents(packed).sizes()
    assert (sizes.experts, sizes.expert, sizes.slot) == (real.experts, real.expert, real.slot)
    assert (sizes.layers.keys(), sizes.tables.keys()) == (real.layers.keys(), real.tables.keys())

    alone = config_job(folder / "config.json", job.recipe, 1)
    assert file_bytes(alone) == pytest.approx(packed.size, rel=0.02)
    assert alone.download_bytes == pytest.approx(job.source_bytes, rel=0.05)


def test_predictors_and_hot_copies_are_counted_at_their_most(tmp_path):
    folder = save_llama(tmp_path / "relu", hidden_act="relu", max_position_embeddings=48)
    job = job_of(folder, hot_weights="f16")
    real = prepared(folder, hot_weights="f16").size
    assert job.by_neuron and file_bytes(replace(job, by_neuron=False)) < real <= file_bytes(job)


def leave_disk(monkeypatch, free):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))


def test_the_disk_must_hold_the_file_and_some_of_the_download(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "memory_bytes", lambda: 1 << 40)
    needed = disk_bytes(LLAMA_70B)
    assert 0 < needed - file_bytes(LLAMA_70B) - LLAMA_70B.held_bytes < 200e6
    leave_disk(monkeypatch, needed - 5)
    check_resources(LLAMA_70B, tmp_path, kept_bytes=5)
    with pytest.raises(StorageError, match=r"MB more, but .* MB free.*--bits 4\.5 would fit"):
        check_resources(LLAMA_70B, tmp_path, kept_bytes=4)
    leave_disk(monkeypatch, 10**9)
    with pytest.raises(StorageError, match="HOTCOLD_HOME moves it$"):
        check_resources(LLAMA_70B, tmp_path, kept_bytes=0)


@pytest.mark.parametrize(
    ("gib", "advice"), [(12, "--effort quick would"), (7, "--threads 2 would"), (1, "a larger one")]
)
def test_too_little_memory_names_what_would_fit(tmp_path, monkeypatch, gib, advice):
    def needs(job):
        return (job.threads + (9 if job.recipe.effort == "full" else 4.5)) * GIB

    leave_disk(monkeypatch, 10**12)
    monkeypatch.setattr(resources, "preparing_bytes", needs)
    monkeypatch.setattr(resources, "memory_bytes", lambda: gib * GIB)
    job = replace(LLAMA_70B, recipe=make_recipe(effort="full" if gib == 12 else "quick"))
    with pytest.raises(ModelError, match=f"MB of memory.*{advice}"):
        check_resources(job, tmp_path, kept_bytes=0)


@pytest.mark.parametrize(
    ("gib", "verdict"),
    [(64, "will fit in"), (32, r"from disk; --bits 3\.\d would fit"), (16, r"from disk\.$")],
)
def test_the_announcement(monkeypatch, gib, verdict):
    monkeypatch.setattr(resources, "memory_bytes", lambda: gib * GIB)
    facts = r"owner/large downloads 138\.0 GB, should take about .* 39\.\d GB \(4\.6 bits\)"
    assert re.search(f"{facts}.*{verdict}", announcement(LLAMA_70B))
    assert "download" not in announcement(replace(LLAMA_70B, download_bytes=0))


def test_only_what_a_load_would_refuse_is_refused_before(tiny_folder, tiny_packed, monkeypatch):
    count_only_the_model(monkeypatch)
    job = job_of(tiny_folder)
    with pytest.raises(InputError, match="from 2 to 2048"):
        check_runs(job, LoadOptions(context=2049))
    # A long cache dwarfs the rounding of the least budget that a message names.
    options = {"kv_tokens": 10**6, "quiet": True}
    with pytest.raises(InputError) as refusal:
        hotcold.load(tiny_packed, 1, ram_budget=0.1, **options)
    least = float(re.search(r"at least ([\d.]+)", str(refusal.value))[1])
    with pytest.raises(InputError, match=re.escape(str(refusal.value))):
        check_runs(job, LoadOptions(ram_budget=0.1, **options))
    with pytest.raises(InputError, match="too small"):
        check_runs(job, LoadOptions(ram_budget=0.8 * least, **options))
    check_runs(job, LoadOptions(ram_budget=least - 0.02, **options))
    check_runs(job, LoadOptions(ram_budget=0.8 * least, kv_cache="q8", **options))
    check_runs(job, LoadOptions(ram_budget=0.1, device="emulated", **options))


def test_a_busy_machine_refuses_no_preparation_but_a_small_one_does(monkeypatch):
    monkeypatch.setattr(ram, "free_memory_bytes", lambda: 0)
    monkeypatch.setattr(resources, "memory_bytes", lambda: 8 * GIB)
    check_runs(LLAMA_70B, LoadOptions())
    monkeypatch.setattr(resources, "memory_bytes", lambda: GIB)
    with pytest.raises(InputError, match="not prepared, since too little memory"):
        check_runs(LLAMA_70B, LoadOptions())
