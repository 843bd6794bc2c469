"""The cost model against sums done by hand, the probe, and `hotcold plan`."""

import json
import sys
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from budgets import count_only_the_model
from commands import call

import hotcold
from benchmarks.common.synthetic_relu import SyntheticModel
from hotcold.backends import gpu
from hotcold.backends.cpu import CpuBackend
from hotcold.formats.packed import PackedFile
from hotcold.formats.profile import Profile, add_to_profile
from hotcold.placement import cache, hardware, memory, timings
from hotcold.placement.blank import shape_demand
from hotcold.placement.costs import CostModel
from hotcold.placement.demand import Read, packed_demand
from hotcold.placement.hardware import GpuRates, Hardware
from hotcold.placement.placement import Placement, with_units
from hotcold.placement.steps import Matrices, Prices
from hotcold.rows.float16 import Float16
from hotcold.sources.shapes import Shape
from hotcold.sources.synthetic import relu_llama

# In f16 and with no skew, so that every sum is plain. A tenth fires, and 15% is predicted.
FIELDS = {"layers": 2, "width": 256, "ffn_width": 1024, "heads": 4, "kv_heads": 4}
FIELDS |= {"vocab_size": 500, "skew": 0.8}
DEMAND = shape_demand(Shape(**FIELDS), "f16")
PC = Hardware("pc", 10, ram=1, vram=1, gpu_bandwidth=100, link_bandwidth=5, sync_microseconds=3)
PC = replace(PC, launch_microseconds=0)
MODEL = CostModel(DEMAND, PC, position=10)
ATTENTION, MATRIX, HEAD, KV = 2 * 4 * 256**2, 2 * 256 * 1024, 2 * 500 * 256, 4 * 256 * 10
PREDICTOR = sum(read.bytes for read in DEMAND.layers[0].predictor)
SCRATCH, CACHE = memory.scratch_bytes(DEMAND.config, 64), memory.kv_bytes(DEMAND.config, 64)


def seconds(cpu=0, gpu=0, link=0, syncs=0):
    return pytest.approx(cpu / 10e9 + gpu / 100e9 + link / 5e9 + 3e-6 * syncs, rel=2e-3)


def hybrid(hot):
    layer = with_units(hot)
    return MODEL.hybrid(Placement((layer, layer), True, 1)).seconds


@pytest.fixture
def quick_probe(monkeypatch):
    monkeypatch.setattr(timings, "SIDES", (64, 128))
    monkeypatch.setattr(timings, "SLOT", 1 << 20)
    monkeypatch.setattr(timings, "ROUNDS", 1)
    monkeypatch.setattr(timings, "MOST_WAITING", 1)  # other tests run beside these


def test_the_cpu_alone_reads_predicted_gates_and_fired_downs():
    layer = ATTENTION + KV + PREDICTOR + (0.15 + 0.1) * MATRIX
    assert MODEL.cpu_only().seconds == seconds(cpu=2 * layer + HEAD)


def test_a_split_layer_takes_its_slower_unit_and_a_round_trip():
    """The step takes a round trip too, and the head another."""
    always, on_gpu = 2 * (ATTENTION + KV + PREDICTOR) + HEAD, 0.125 * 1024 * (1024 + 24)
    assert hybrid(0) == seconds(cpu=2 * 0.25 * MATRIX, gpu=always, syncs=4)
    assert hybrid(512) == seconds(cpu=0.25 * MATRIX, gpu=always, syncs=4)
    assert hybrid(992) == seconds(gpu=always + 2 * on_gpu * 992 / 1024, syncs=4)
    assert hybrid(1024) == seconds(gpu=always + 2 * on_gpu, syncs=2)


def test_offloading():
    fixed, layer = SCRATCH + memory.head_bytes(DEMAND.outer), ATTENTION + 2 * MATRIX
    found = MODEL.offloading(fixed + layer + CACHE, 64, whole_layers=True).seconds
    assert found == seconds(cpu=layer + KV, gpu=layer + KV + HEAD, syncs=2)
    budget, always = fixed + 2 * (ATTENTION + CACHE), 2 * (ATTENTION + KV) + HEAD
    found = MODEL.offloading(budget, 64, whole_layers=False).seconds
    assert found == seconds(4 * MATRIX, always, syncs=4)
    found = MODEL.offloading(budget + 2 * MATRIX, 64, whole_layers=False).seconds
    assert found == seconds(2 * MATRIX, always + 2 * MATRIX, syncs=3)


def test_streaming():
    budget = SCRATCH + 2 * CACHE + HEAD + 2 * ATTENTION + MATRIX
    assert MODEL.weight_streaming(budget, 64).seconds == seconds(link=3 * MATRIX, syncs=1)
    budget += 2 * DEMAND.layers[0].weights.neurons.predictor.nbytes
    read = 2 * (ATTENTION + KV + PREDICTOR + 0.3 * MATRIX) + HEAD
    found = MODEL.neuron_streaming(budget, 64).seconds
    assert found == seconds(gpu=read, link=0.15 * 3 * MATRIX, syncs=4)


@pytest.mark.parametrize(("relu", "sparsity"), [(0, 0), (0, 0.3), (1, 0), (1, "auto")])
def test_predicted_bytes_are_those_that_the_engine_reads(tiny_packed, tmp_path, relu, sparsity):
    model = SyntheticModel(relu_llama(256, 1024, 2, vocab_size=256))
    packed = PackedFile(model.save(tmp_path / "relu.hotcold") if relu else tiny_packed)
    llm = hotcold.load(packed.path, threads=1, context=64, sparsity=sparsity, device="cpu")
    usage = llm.generate([10], 38, temperature=5, seed=0, ignore_eos=True).usage
    demand = packed_demand(packed, sparsity)
    predicted = CostModel(demand, PC, position=20).cpu_only().cpu_bytes
    assert predicted == pytest.approx(usage.bytes_per_step, rel=0.06)


def test_timings_interpolate_in_share_and_in_one_over_the_side():
    table = [
        [(1 + 10 * share) * (1 + 512 / side) for share in timings.SHARES] for side in timings.SIDES
    ]
    prices = Prices(timings.CpuTimings(1, {"dot f16": table}, 0, 0).price)
    for share in (0, 0.01, 0.4, 1):
        expected = 2 * 512 * 2048 * (1 + 10 * share) * (1 + (1 + 1 / 4) / 2)
        read = Read("dot", Float16.blank(512, 2048), share)
        assert Matrices([read], prices).seconds(sparse=1) == pytest.approx(expected)


@pytest.fixture
def card(monkeypatch):
    card = Mock(kind="cuda", total_bytes=8 << 30, overhead=1 << 20, free_bytes=lambda: 1 << 30)
    card.name, card.measure.return_value = "Card", GpuRates(500, 12, 15, 2, 8, 30, True)
    monkeypatch.setitem(sys.modules, "hotcold.backends.gpu.rates", Mock(measure=card.measure))
    return card


def test_the_probe_measures_once_for_each_machine(quick_probe, card):
    cpu = CpuBackend(1)
    first = hardware.probe(cpu, card)
    assert (first.vram, first.gpu_bandwidth, first.link_bandwidth) == (8, 500, 12)
    assert np.min(list(first.timings.kernels.values())) > 0 and first.timings.layer > 0
    assert hardware.probe(cpu, card) == first and card.measure.call_count == 1
    assert hardware.probe(cpu).timings == first.timings != hardware.probe(CpuBackend(2)).timings
    assert hardware.probe(cpu, card, reset=True).timings != first.timings
    assert card.measure.call_count == 2


def test_a_noisy_probe_is_noticed_and_not_kept(quick_probe, card, monkeypatch, capsys):
    calm = np.ones((5, 9))
    calm[0], calm[:, 0] = 3, np.arange(1, 6)  # one slow round, and one measurement that wavers
    assert timings.is_steady(calm, 0.02)
    assert not timings.is_steady(calm * np.array([[1], [1], [1], [2], [2]]), 0.02)

    monkeypatch.setattr(timings, "MOST_WAITING", 0.15)
    monkeypatch.setattr(timings.time, "thread_time", lambda: timings.time.perf_counter() / 2)
    card.measure.return_value = GpuRates(500, 12, 15, 2, 8, 30, False)
    assert hardware.probe(CpuBackend(1), card).gpu_bandwidth == 500
    warnings = capsys.readouterr().err
    assert "the CPU is busy" in warnings and "the GPU is busy" in warnings
    assert not cache.folder("hardware").exists()


def test_plan_for_this_machine(capsys, tiny_packed, quick_probe, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    report = call(capsys, "plan", tiny_packed, "--json").json()
    sparse, dense = report["strategies"]
    assert report["gpu_bytes"] == 0 and sparse["predicted_tokens_per_second"] > 0
    assert sparse["predicted_cpu_bytes"] <= dense["predicted_cpu_bytes"]
    assert "--hardware" in call(capsys, "plan", tiny_packed, "--vram-budget", 1).error()


def test_plan_uses_the_gpu_or_says_why_not(capsys, tiny_packed, quick_probe, card, monkeypatch):
    monkeypatch.setattr(gpu, "has_driver", lambda: True)
    monkeypatch.setattr(gpu, "open_device", Mock(side_effect=[card, RuntimeError("old driver")]))
    report = call(capsys, "plan", tiny_packed, "--json").json()
    assert report["hardware"]["gpu_bandwidth"] == 500 and report["gpu_neurons"] == 1
    assert report["budget_bytes"] == (1024 - 256 - 1) << 20
    result = call(capsys, "plan", tiny_packed, "--json")
    assert "old driver" in result.err and result.json()["gpu_bytes"] == 0


def test_plan_for_a_named_shape_and_machine(capsys):
    command = "plan", "OPT-30B", "--hardware", "pc-low", "--vram-budget", 10, "-c", 512
    report = call(capsys, *command, "--json").json()
    assert 9.99 * 2**30 < report["gpu_bytes"] <= report["budget_bytes"] == 10 * 2**30
    assert sum(part["gpu_bytes"] for part in report["parts"]) == report["gpu_bytes"]
    assert 0 < report["gpu_neurons"] < 0.5 < report["predicted_gpu_activations"] < 1
    ours, *others = (way["predicted_tokens_per_second"] for way in report["strategies"])
    assert len(others) == 5 and ours > max(others)
    text = call(capsys, *command, "--disable-gpu-index").out
    assert "48 of 48 layers, and 0.0% of neurons" in text and "Predictions, not measurem" in text


def test_plan_from_files(capsys, tmp_path, monkeypatch):
    count_only_the_model(monkeypatch)
    (shape := tmp_path / "shape.json").write_text(json.dumps(FIELDS | {"activation": "silu"}))
    (pc := tmp_path / "pc.json").write_text('{"cpu_bandwidth": 10, "ram": 0.001}')
    command = "plan", shape, "--hardware", pc, "--weights", "f16", "--position", 10
    way, _ = call(capsys, *command, "--sparsity", 0.5, "--json").json()["strategies"]
    assert 1 / way["predicted_tokens_per_second"] == seconds(ATTENTION + 2 * (MATRIX + KV) + HEAD)
    assert "It would not run, since a RAM budget" in call(capsys, *command).out
    printed = call(capsys, *command, "--json").json()
    pc.write_text(json.dumps(printed["hardware"]))
    assert call(capsys, *command, "--json").json() == printed


def test_a_profile_moves_the_placement(capsys, tmp_path, tiny_packed):
    command = "plan", tiny_packed, "--hardware", "a100", "--json"
    budget = (call(capsys, *command).json()["gpu_bytes"] - 1) / 2**30
    packed, path = PackedFile(tiny_packed), tmp_path / "use.profile"
    add_to_profile(path, packed, Profile(np.array([[9] * 200, [1] * 200]), 10))
    report = call(capsys, *command, "--vram-budget", repr(budget), "--profile", path).json()
    share = 9.5 / 11 if report["layers"][0]["gpu_neurons"] else 1.5 / 11
    assert report["gpu_neurons"] == 0.5
    assert report["predicted_gpu_activations"] == pytest.approx(share)


@pytest.mark.parametrize(
    ("arguments", "text", "cause"),
    [
        ("opt-30b --hardware pc", "", "pc-high, pc-low, a100"),
        ("opt-30b --hardware FILE", "{", "is not JSON"),
        ("opt-30b --hardware FILE", "[]", "must hold an object"),
        ("opt-30b --hardware FILE", '{"ram": 1}', "lacks the field 'cpu_bandwidth'"),
        ("opt-30b --hardware FILE", '{"cpu_bandwith": 1}', "has the field 'cpu_bandwith'"),
        ("opt-30b --hardware FILE", '{"cpu_bandwidth": NaN}', "must be a number"),
        ("opt-30b --hardware FILE", '{"cpu_bandwidth": 9, "vram": 8}', "gpu_bandwidth must"),
        ("FILE", json.dumps(FIELDS | {"skew": 0.9}), "skew must be"),
        ("FILE", json.dumps(FIELDS | {"layers": "2"}), "layers must be a whole number"),
        ("FILE", json.dumps(FIELDS | {"kv_heads": 3}), "cannot share"),
        ("FILE --hardware pc-low --vram-budget 12", json.dumps(FIELDS), "exceeds the 11 GiB"),
        ("FILE --vram-budget nan", "", "vram_budget must be"),
        ("FILE --weights q3", json.dumps(FIELDS), "q4, q8 or f16"),
        ("FILE -c 5000", json.dumps(FIELDS), "from 2 to 2048"),
        ("FILE --profile FILE", json.dumps(FIELDS), "needs the packed model"),
        ("model.hotcold --weights q8", "", "is for shapes"),
    ],
)
def test_mistakes_get_one_line(capsys, tmp_path, arguments, text, cause):
    (path := tmp_path / "given.json").write_text(text)
    words = [path if word == "FILE" else word for word in arguments.split()]
    assert cause in call(capsys, "plan", *words).error()
