"""A long context on a GPU: its default, its unfilled room, and sequences that wait."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from gpu_parts import KIND, error, new_device
from random_weights import config_of, dense_layer, random_model
from test_gpu_devices import TOKENS, free_waits, load, relu  # noqa: F401

import hotcold
from benchmarks.common.synthetic_relu import SyntheticModel
from hotcold.backends import gpu
from hotcold.backends.cpu import CpuBackend
from hotcold.formats.manifest import Manifest, Recipe
from hotcold.model.gpu.placed import PlacedTransformer
from hotcold.model.transformer import Chunk, Transformer
from hotcold.placement import memory
from hotcold.placement.demand import demand_of
from hotcold.placement.hardware import NAMED
from hotcold.placement.index import place_demand
from hotcold.sources.synthetic import relu_llama

LONG = 16384


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    config = replace(relu_llama(96, 256, 2, 256), context=40_000)
    model = SyntheticModel(config, 0.2, 0.4, 0.4, predictor_width=96)
    return model.save(tmp_path_factory.mktemp("gpu") / "long.hotcold")


def test_the_default_context_is_the_cpus_wherever_the_layers_run(long_model, monkeypatch):
    on_cpu = hotcold.load(long_model, 1, device="cpu")
    config, caches = on_cpu.loaded.config, memory.kv_bytes(on_cpu.loaded.config, 32768)
    gib = (memory.scratch_bytes(config, 32768) + 1.5 * caches + new_device().overhead) / 2**30
    split = hotcold.load(long_model, 1, device=KIND, vram_budget=gib)
    assert len(split.loaded.transformer.gpu_layers) == 1, "the other's cache is in RAM"
    monkeypatch.setattr(gpu, "has_driver", lambda: True)
    monkeypatch.setattr(gpu, "open_device", Mock(side_effect=RuntimeError("old driver")))
    unusable = hotcold.load(long_model, 1)
    assert on_cpu.context == split.context == unusable.context == 32768


@pytest.fixture
def models():
    """On a GPU whose budget holds attention and a long cache but no FFN, and on the CPU."""
    config = config_of(dense_layer("silu"), dense_layer("silu"), context=LONG)
    outer, layers = random_model(config, "f16", by_neuron=False)
    demand = demand_of(Manifest("", "", Recipe("", 4, "", None), config), outer, layers, 0)
    budget = place_demand(demand, NAMED["a100"], 1 << 30, LONG, ffn=False).vram
    placement, cpu = place_demand(demand, NAMED["a100"], budget, LONG), CpuBackend(1)
    assert placement.movable_ffns == {0: 8192, 1: 8192}
    placed = PlacedTransformer(cpu, new_device(), config, outer, layers, 0, placement, LONG)
    return placed, Transformer(cpu, config, outer, layers)


def ffns_on_gpu(model):
    return sum(layer.parts[1].on_gpu is not None for layer in model.gpu_layers)


def crowd(model):
    """Another sequence, which takes the slots up to the cache's first size. Nothing reads them."""
    other = model.new_state(8192)
    model._slots.take(other.sequence, 0, 8192 - 5)
    return other


def test_ffns_use_the_caches_room_until_sequences_need_it(models):
    placed, cpu = models
    states = placed.new_state(9), cpu.new_state(9)

    def agree(*tokens):
        found = placed.step([Chunk(states[0], tokens)])
        return error(found, cpu.step([Chunk(states[1], tokens)])) < 0.03

    assert agree(1, 2, 3) and agree(4) and agree(5) and ffns_on_gpu(placed) == 2
    other = crowd(placed)
    assert agree(6) and ffns_on_gpu(placed) == 0
    other.rewind(0)
    for state in states:
        state.rewind(5)
    assert agree(7), "this shape was recorded before the FFNs and pools moved"
    placed.rebalance()
    assert agree(8) and ffns_on_gpu(placed) == 2
    assert placed.device.peak_bytes() <= placed.vram + placed.device.overhead


def test_an_interrupted_move_of_the_cache_loses_nothing(models, monkeypatch):
    placed, _ = models
    state = placed.new_state(9)
    placed.step([Chunk(state, [1, 2, 3, 4, 5], outputs=0)])

    def kept():
        with placed.device.working():
            return [placed.device.download(p)[:, :5] for p in placed.gpu.pools.by_layer.values()]

    before, other, upload = kept(), crowd(placed), placed.device.upload
    left = iter(range(5))  # the last layer's four heads, and one of the first layer's

    def interrupted(*arguments):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return upload(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(placed.device, "upload", interrupted)
        placed.step([Chunk(state, [6])])
    copy = state.fork(5)
    assert np.array_equal(kept(), before) and np.any(before) and placed.gpu.pools.slots == LONG
    del other
    assert error(*(placed.step([Chunk(one, [6])]) for one in (copy, state))) < 0.003


def test_streams_that_outgrow_the_cache_together_take_turns(relu):  # noqa: F811
    llm = load(relu, speculate="off")
    model = llm.loaded.transformer
    model.device.launch = lambda *_, **__: None  # only the slots matter
    model.gpu.head.capped = lambda scores: np.eye(256, dtype=np.float32)[[65] * len(scores)]
    streams = [llm.stream(prompt, 3) for prompt in (TOKENS[:40], TOKENS[24:])]
    firsts = [next(stream) for stream in streams]
    with ThreadPoolExecutor(2) as threads:
        rests = list(threads.map("".join, streams))
    texts = [first + rest for first, rest in zip(firsts, rests, strict=True)]
    assert texts == [llm.loaded.tokenizer.decode([65] * 3)] * 2


def test_the_cache_holds_the_context_whatever_kv_tokens_says(long_model):
    assert hotcold.load(long_model, 1, device=KIND, kv_tokens=128).context == 128
    llm = hotcold.load(long_model, 1, 256, device=KIND, kv_tokens=128)
    assert llm.loaded.transformer.gpu.pools.slots == 256


def test_logits_take_the_cache_from_a_stream_that_then_goes_on(relu):  # noqa: F811
    llm = load(relu, speculate="off")
    model = llm.loaded.transformer
    model.device.launch = lambda *_, **__: None  # only the slots matter
    model.gpu.head.capped = lambda scores: np.eye(256, dtype=np.float32)[[65] * len(scores)]
    stream = llm.stream(TOKENS[:40], 3)
    first = next(stream)
    assert llm.logits(TOKENS[:40], 40).shape == (40, 256)
    assert first + "".join(stream) == llm.loaded.tokenizer.decode([65] * 3)
