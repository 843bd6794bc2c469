"""Budgets, fallbacks and commands, as a user meets them."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from gpu_parts import KIND, error, new_device, stream_from
from random_weights import CONFIG, random_model

import hotcold
from benchmarks.common.synthetic_relu import SyntheticModel
from benchmarks.gpu import timings
from hotcold.backends import gpu
from hotcold.cli.main import main
from hotcold.formats.manifest import Manifest, Quality, Recipe
from hotcold.formats.packed import PackedFile
from hotcold.formats.packed_writer import PackedWriter
from hotcold.formats.profile import Profile, add_to_profile
from hotcold.model.transformer import Chunk
from hotcold.placement import memory
from hotcold.placement.hardware import Hardware
from hotcold.sources.synthetic import relu_llama

CONTEXT = 64
TOKENS = np.random.default_rng(0).integers(0, 100, CONTEXT).tolist()


@pytest.fixture(autouse=True)
def free_waits(monkeypatch):
    """On a real GPU, no share of so small a layer would pay for its synchronisation."""
    hardware = Hardware("test", 50, 0, 1, 1000, 25, sync_microseconds=0)
    monkeypatch.setattr("hotcold.loading.devices.hardware_of", lambda *_, **__: hardware)


@pytest.fixture(scope="module")
def relu(tmp_path_factory):
    model = SyntheticModel(relu_llama(96, 256, 1, 256), 0.2, 0.4, 0.4, predictor_width=96)
    return model.save(tmp_path_factory.mktemp("gpu") / "relu.hotcold")


@pytest.fixture(scope="module")
def swiglu(relu):
    config, path = CONFIG.with_activation("silu"), relu.with_name("swiglu.hotcold")
    outer, layers = random_model(config, "even", by_neuron=False)
    with path.open("w+b") as file:
        writer = PackedWriter(file, config.layers)
        writer.add_tokenizer(PackedFile(relu).tokenizer_files())
        writer.add_outer(outer)
        for index, layer in enumerate(layers):
            writer.add_layer(index, layer)
        levels = (Quality(0, 0, 0, 1, 1),)
        writer.finish(Manifest("random", "", Recipe("q4", 4.25, "quick", None), config, levels))
    return path


def budget(path, ffn_share, layers=None):
    """GiB for the scratch, the head, the layers' attention, and a share of the FFNs."""
    packed = PackedFile(path)
    size = memory.scratch_bytes(packed.config, CONTEXT) + memory.head_bytes(packed.outer())
    for layer in list(zip(packed.config.layer_specs, packed.layers(), strict=True))[:layers]:
        size += memory.resident_bytes(packed.config, *layer)
        size += memory.kv_bytes(packed.config, CONTEXT)
        size += ffn_share * (memory.ffn_fixed_bytes(*layer) + memory.unit_bytes(*layer).sum())
    return (int(size) + new_device().overhead) / 2**30


def load(path, gib=None, device=KIND, **options):
    return hotcold.load(path, 1, CONTEXT, device=device, vram_budget=gib, **options)


def hot(llm):
    return np.concatenate([layer.hot for layer in llm.loaded.transformer.placement.layers])


def session(llm):
    """Prefill and decode, alone and in a batch."""
    model = llm.loaded.transformer
    first, second = model.new_state(CONTEXT), model.new_state(CONTEXT)
    stream_from(model, 9)
    steps = [[Chunk(first, TOKENS[:9], 9, 2), Chunk(second, TOKENS[9:11], 2)]]
    steps += [[Chunk(first, [1])], [Chunk(first, [3]), Chunk(second, [4])]]
    return np.concatenate([model.step(chunks) for chunks in steps])


@pytest.mark.parametrize("share", [0, 0.6, 1])
@pytest.mark.parametrize("kind", ["relu", "swiglu"])
def test_logits_equal_the_cpus_with_none_some_and_all_neurons_on_the_gpu(request, kind, share):
    path = request.getfixturevalue(kind)
    llm, config = load(path, gib := budget(path, share)), PackedFile(path).config
    placed = len(hot(llm)) / (config.layers * config.ffn_units)
    assert llm.device == KIND and (0 < placed < 1 if 0 < share < 1 else placed == share)
    assert error(session(llm), session(load(path, device="cpu"))) < 0.03
    assert llm.loaded.transformer.device.peak_bytes() <= gib * 2**30


def test_a_small_budget_leaves_whole_layers_or_everything_to_the_cpu(swiglu, capsys):
    expected = load(swiglu, device="cpu").logits(TOKENS[:2], 1)
    llm = load(swiglu, budget(swiglu, 0, layers=1))
    assert "1 of 2 layers" in capsys.readouterr().err
    assert error(llm.logits(TOKENS[:2], 1), expected) < 0.03
    for gib, message in ((1e-6, "too small for one layer"), (0, "")):
        llm = load(swiglu, gib)
        assert message in capsys.readouterr().err and llm.device == "cpu"
        assert np.array_equal(llm.logits(TOKENS[:2], 1), expected)


def test_a_profile_the_index_flags_and_kv_tokens_steer_the_placement(relu, tmp_path):
    gib, profile = budget(relu, 0.6), tmp_path / "counts"
    add_to_profile(profile, PackedFile(relu), Profile(np.arange(256)[None], 1000))
    neurons = hot(load(relu, gib, profile=profile, reset_gpu_index=True))
    assert 0 < len(neurons) < 256 and neurons.tolist() == list(range(256 - len(neurons), 256))
    assert not len(hot(load(relu, disable_gpu_index=True)))
    assert load(relu, gib, kv_tokens=4096).device == "cpu"
    with pytest.raises(hotcold.Error, match=r"^\S+relu.hotcold is not a profile"):
        load(relu, profile=relu)


def test_the_engine_gives_up_its_spare_cache_for_room(relu):
    llm = load(relu)
    out = llm.generate(TOKENS[:33], 3)
    assert out.usage.decode_steps == 2 and 0.2 < out.usage.skipped < 0.8
    assert llm.logits(TOKENS[:32], 32).shape == (32, 256)


def wrong(monkeypatch):
    monkeypatch.setattr("hotcold.backends.gpu.backend.GpuBackend.norm", lambda _, x, *__: x * 3)


def fails_with(problem):
    def fail(*args, **options):
        raise problem

    return lambda monkeypatch: monkeypatch.setattr(type(new_device()), "launch", fail)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (wrong, "differs from the CPU's by"),
        (fails_with(RuntimeError("ptxas failed\nat line 3")), "ptxas failed at line 3"),
        (fails_with(torch.OutOfMemoryError()), "out of memory"),
    ],
)
def test_a_faulty_gpu_is_a_warning_under_auto_and_an_error_under_cuda(
    relu, spoil, message, monkeypatch, capsys
):
    monkeypatch.setattr(gpu, "has_driver", lambda: True)
    monkeypatch.setattr(gpu, "open_device", lambda kind: new_device())
    monkeypatch.setattr("hotcold.model.gpu.check._STEPS", (1,))
    assert load(relu, device="auto", quiet=True).device == KIND
    spoil(monkeypatch)
    assert load(relu, device="auto").device == "cpu"
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("Warning") and message in line
    with pytest.raises(hotcold.Error, match=message):
        load(relu, device="cuda")
    assert main(["doctor"]) == 1 and message in capsys.readouterr().out


def test_without_a_gpu_nothing_imports_pytorch_and_cuda_is_an_error(relu, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    script = "import sys, hotcold; hotcold.load(sys.argv[1]).generate([1], 2); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, relu], text=True).split()
    assert "hotcold.api" in modules and not {"torch", "triton", "scipy"} & set(modules)
    assert main(["run", str(relu), "-p", "a", "--device", "cuda"]) == 1
    assert "no NVIDIA driver" in capsys.readouterr().err
    assert main(["doctor"]) == 0 and "no NVIDIA driver" in capsys.readouterr().out


def test_doctor_run_and_bench_use_the_device(relu, capsys, monkeypatch):
    monkeypatch.setattr("hotcold.measure.speed._PROBE_MIB", 1)
    monkeypatch.setattr("hotcold.measure.speed._LEAD", 1)
    assert main(["doctor", "--device", KIND, "--json"]) == 0
    assert 0 < json.loads(capsys.readouterr().out)["layer_error"] < 0.03
    flags = [str(relu), "--device", KIND, "--vram-budget", "0.5", "--disable-gpu-index", "-n", "1"]
    assert main(["run", *flags, "-p", "a", "--reset-gpu-index"]) == 0
    assert "1 of 1 layers and 0% of the neurons" in capsys.readouterr().err
    assert main(["bench", *flags, "-p", "1", "-r", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["device"] == KIND


def test_the_probe_measures_the_device(monkeypatch):
    from hotcold.backends.gpu import rates

    monkeypatch.setattr(rates, "_BLOCK", 1 << 20)
    if KIND == "emulated":
        monkeypatch.setattr(rates, "_EXPERT", rates.NeuronSpec(64, 64, "silu"))
        monkeypatch.setattr(rates, "_PICKS", 1)
    assert all(0 < rate < np.inf for rate in rates.measure(new_device())[:-1])


def test_gpu_check_streams_weights_only_in_that_mode(tmp_path, monkeypatch):
    monkeypatch.setattr("hotcold.model.gpu.check._STEPS", (1,))
    flags = (
        f"--device {KIND} --shape tiny --batches 1 --steps 1 --prompt 1 --modes hybrid streaming"
    )
    assert (
        timings.main([*flags.split(), "--parts", "relu", "--json", str(tmp_path / "out.json")]) == 0
    )
    hybrid, streaming = json.loads((tmp_path / "out.json").read_text())["modes"]
    assert hybrid["runs"][0]["weight_bytes_moved_per_step"] == 0
    assert streaming["runs"][0]["weight_bytes_moved_per_step"] > 3 * 128 * 512 * 18 / 32


def test_gpu_check_times_a_prompt_with_and_without_streaming(tmp_path):
    flags = f"--device {KIND} --shape tiny --prompt 2 --parts prompt"
    assert timings.main([*flags.split(), "--json", str(tmp_path / "out.json")]) == 0
    report = json.loads((tmp_path / "out.json").read_text())["prompt"]
    assert report["streamed"]["weight_bytes_moved"] > report["on_cpu"]["weight_bytes_moved"] == 0
    assert report["speedup"] > 0 and 0 < report["logit_error"] < 0.1


def test_gpu_check_times_every_other_part_after_a_failed_one(tmp_path, monkeypatch):
    monkeypatch.setitem(timings.PARTS, "dense", lambda *_: 1 / 0)
    monkeypatch.setattr("hotcold.measure.speed._PROBE_MIB", 1)
    flags = f"--device {KIND} --shape tiny --steps 1 --prompt 1 --parts dense mixture cpu_threads"
    assert timings.main([*flags.split(), "--json", str(tmp_path / "out.json")]) == "Failed: dense"
    report = json.loads((tmp_path / "out.json").read_text())
    assert "ZeroDivision" in report["failures"]["dense"] and report["mixture"]["speedup"] > 0
    assert report["cpu_threads"]["1"]["bandwidth"] > 0
