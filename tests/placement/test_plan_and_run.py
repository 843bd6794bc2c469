"""`hotcold plan` says what loading does, for any file that loads."""

import json
import re
from dataclasses import replace
from unittest.mock import Mock

import pytest
from budgets import budget_for, count_only_the_model, leave_free
from commands import call
from small_mixtures import PLAIN, small_mixture
from test_plan import quick_probe  # noqa: F401

import hotcold
from benchmarks.common.synthetic_relu import SyntheticModel
from hotcold.backends import gpu
from hotcold.backends.cpu import CpuBackend
from hotcold.errors import InputError
from hotcold.loading import devices, ram
from hotcold.placement import timings
from hotcold.placement.demand import Read
from hotcold.placement.hardware import NAMED
from hotcold.placement.steps import Matrices, Prices
from hotcold.rows.stored import FORMATS
from hotcold.sources.shapes import Shape
from hotcold.sources.synthetic import relu_llama
from hotcold.weights.budget import GIB, MIB


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    count_only_the_model(monkeypatch)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr("hotcold.placement.hardware.probe", lambda *_, **__: NAMED["pc-low"])
    monkeypatch.setattr("hotcold.cli.planner._disk_rate", lambda *_: 1)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plans")
    models = {
        "mixture": small_mixture(replace(PLAIN, layer_specs=2 * PLAIN.layer_specs, context=40_000)),
        "dense": SyntheticModel(replace(relu_llama(128, 256, 7, vocab_size=256), context=40_000)),
    }
    return {name: model.save(folder / f"{name}.hotcold") for name, model in models.items()}


def test_the_probe_times_every_format_that_a_file_can_have(quick_probe):  # noqa: F811
    prices = Prices(timings.time_cpu(CpuBackend(1)).price)
    for kind in FORMATS.values():
        assert Matrices([Read("axpy", kind.blank(64, 64), 0.5)], prices).seconds(sparse=1) > 0


@pytest.mark.parametrize("name", ["mixture", "dense"])
def test_too_small_a_budget_gets_the_least_that_run_names_and_accepts(files, capsys, name):
    with pytest.raises(InputError) as refusal:
        hotcold.load(files[name], 1, ram_budget=1e-5)
    command = "plan", files[name], "--ram-budget", 1e-5
    text, least = call(capsys, *command).out, call(capsys, *command, "--json").json()
    assert str(refusal.value) in text and not re.search(r" -\d", text)
    assert f"at least {least['least_ram_budget']:g} GiB" in text
    assert hotcold.load(files[name], 1, ram_budget=least["least_ram_budget"], quiet=True).context


def test_a_budget_gets_no_default_context_that_it_would_refuse(tmp_path):
    """This cache is small beside the weights that must stay in RAM, but there is no room for it."""
    config = replace(relu_llama(128, 256, 1, vocab_size=100_000), context=40_000)
    path = SyntheticModel(config).save(tmp_path / "large-head.hotcold")
    llm = hotcold.load(path, 1, ram_budget=budget_for(path, 2, 2200), quiet=True)
    assert llm.context == 2048


@pytest.mark.parametrize("name", ["mixture", "dense"])
@pytest.mark.parametrize("given", [True, False])
@pytest.mark.parametrize(("share", "tokens"), [(0.3, 2048), (2, 6000), (2, 40_000)])
def test_plan_has_the_context_and_the_disk_of_a_load(
    files, capsys, monkeypatch, name, given, share, tokens
):
    gib = budget_for(files[name], share, tokens)
    if not given:
        monkeypatch.setattr(ram, "free_memory_bytes", lambda: int(gib * GIB) + 256 * MIB)
    flags = ["--ram-budget", gib] if given else []
    report = call(capsys, "plan", files[name], *flags, "--json").json()
    loaded = hotcold.load(files[name], 1, ram_budget=gib if given else None, quiet=True).loaded
    assert report["context"] == loaded.context
    on_disk = loaded.ram.store.tiers.on_disk if loaded.ram.store else 0
    assert (report["disk"]["stored_bytes"] if report["disk"] else 0) == on_disk
    assert all(0 <= part["disk_bytes"] <= part["cpu_bytes"] for part in report["parts"])


def test_plan_keeps_a_named_context_as_a_load_does(files, capsys, monkeypatch):
    leave_free(monkeypatch, budget_for(files["dense"], 0.9, 30_000))
    report = call(capsys, "plan", files["dense"], "-c", 30_000, "--json").json()
    loaded = hotcold.load(files["dense"], 1, 30_000, quiet=True).loaded
    assert report["context"] == loaded.context == 30_000
    assert report["disk"]["stored_bytes"] == loaded.ram.store.tiers.on_disk


@pytest.mark.parametrize("budget", [None, 0.05, 64])
def test_plan_places_as_a_load_on_the_emulated_gpu_does(files, capsys, monkeypatch, budget):
    pytest.importorskip("triton", reason="Triton has wheels only for Linux")
    from hotcold.backends.gpu.emulated import EmulatedDevice

    monkeypatch.setattr(EmulatedDevice, "free_bytes", lambda _: 350 * MIB)
    monkeypatch.setattr(gpu, "has_driver", lambda: True)
    monkeypatch.setattr(gpu, "open_device", lambda kind: EmulatedDevice())
    flags = [] if budget is None else ["--vram-budget", budget]
    report = call(capsys, "plan", files["dense"], *flags, "--json").json()
    monkeypatch.setattr(devices, "_load_shrinking", loading := Mock(side_effect=InputError("seen")))
    with pytest.raises(InputError, match="seen"):
        hotcold.load(files["dense"], 1, vram_budget=budget)
    _, placement, *_ = loading.call_args.args
    assert report["context"] == 32768 and report["gpu_bytes"] == placement.vram
    on_gpu = sum(layer.on_gpu for layer in placement.layers)
    cache = next(part for part in report["parts"] if part["name"] == "KV cache")
    assert 0 < on_gpu < 7 and cache["cpu_bytes"] >= cache["gpu_bytes"] / on_gpu * (7 - on_gpu)


def test_a_long_context_costs_a_dense_model_nothing_in_a_short_conversation(capsys, tmp_path):
    llama_8b = Shape(
        layers=32, width=4096, ffn_width=14336, heads=32, kv_heads=8, vocab_size=128256
    )
    llama_8b = replace(llama_8b, context=131072, gated=True, activation="silu")
    (path := tmp_path / "8b.json").write_text(json.dumps(vars(llama_8b)))
    command = "plan", path, "--hardware", "pc-low", "--vram-budget", 7.25

    def rate(*flags):
        ours = call(capsys, *command, *flags, "--json").json()["strategies"][0]
        return ours["predicted_tokens_per_second"]

    assert rate() == pytest.approx(rate("-c", 8192))
    assert rate("--position", 24_000) < rate() / 2
    assert re.search(r"context 32768.*unfilled room: \d+ up to", call(capsys, *command).out, re.S)
