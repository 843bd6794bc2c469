"""A long prompt's cold experts cross to the GPU, in groups and beside its work."""

from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from budgets import budget_for, count_only_the_model
from gpu_parts import KIND, error, new_backend, new_device
from random_weights import FORMATS, floats, random_site
from small_mixtures import small_mixture
from synthetic_layers import synthetic

import hotcold
from benchmarks.common.synthetic_mixtures import mixture_config
from hotcold.backends import gpu, reference
from hotcold.backends.cpu import CpuBackend
from hotcold.backends.gpu import expert_stream, list_bytes
from hotcold.backends.gpu.experts import ExpertShape
from hotcold.formats.packed import PackedFile
from hotcold.model.checkpoints import CheckpointRule
from hotcold.model.gpu.check import check_kinds
from hotcold.model.gpu.placed import PlacedTransformer
from hotcold.model.transformer import Chunk, Transformer
from hotcold.parts.common.operators import Picks
from hotcold.parts.common.specs import NeuronSpec
from hotcold.parts.common.weights import Cutoff, Expert
from hotcold.placement import memory
from hotcold.placement.placement import LayerPlacement, Placement, Streaming
from hotcold.rows import rounding
from hotcold.weights.contents import OnGpu

TOKENS = np.random.default_rng(0).integers(0, 100, 64).tolist()
SPEC = NeuronSpec(64, 64, "silu")


def placement_of(config, layers, tokens, hot=(1,)):
    """Its buffers hold two experts."""
    pairs = list(zip(config.layer_specs, layers, strict=True))
    unit = max(int(memory.unit_bytes(*pair)[0]) for pair in pairs if pair[0].experts)
    buffer = 2 * unit + list_bytes(memory.most_picks(config, tokens))
    each = (hot if spec.experts else range(spec.units) for spec in config.layer_specs)
    placed = tuple(LayerPlacement(True, np.array(units, np.int32)) for units in each)
    return Placement(placed, True, 0, stream_from=4, streaming=Streaming(tokens, buffer))


@pytest.mark.parametrize(("kind", "length"), [("gemma4-experts", 34), ("single parts", 6)])
def test_logits_equal_the_cpus_and_each_picked_cold_expert_crosses_once(kind, length, monkeypatch):
    config, outer, layers = parts = synthetic(kind)
    placement = placement_of(config, layers, 40)  # without streaming, a step has 32 tokens
    model = PlacedTransformer(CpuBackend(1), new_device(), *parts, 0, placement, 64)
    staged, stage = Counter(), expert_stream._stage
    monkeypatch.setattr(
        expert_stream, "_stage", lambda one, *rest: staged.update([id(one)]) or stage(one, *rest)
    )

    def prompt(model):
        state = model.new_state(40)
        state.checkpoints.rule = CheckpointRule(interval=2)
        return model.step([Chunk(state, TOKENS[:length], length, 3)])

    if model.gpu.recurrent:
        model.gpu.recurrent.slots = 4  # too few for all of the step's checkpoints
    model.count_firings(True)
    before, found = model.device.uploaded, prompt(model)
    (index,) = (index for index, spec in enumerate(config.layer_specs) if spec.experts)
    picked = set(np.flatnonzero(model.tallies()[index].firings)) - {1}
    assert len(picked) > 2 and staged == {id(layers[index].experts.each[n]): 1 for n in picked}
    unit = memory.unit_bytes(config.layer_specs[index], layers[index])[0]
    assert model.device.uploaded - before == len(picked) * unit
    assert model.device.peak_bytes() <= model.vram + model.device.overhead
    assert error(found, prompt(Transformer(CpuBackend(1), *parts))) < 0.05
    monkeypatch.setattr(rounding, "round_multipliers", lambda x, *_, **__: x)
    assert error(found, prompt(Transformer(reference.ReferenceBackend(), *parts))) < 0.005

    before = model.device.uploaded
    model.step([Chunk(model.new_state(4), [5])])
    assert model.device.uploaded == before, "decoding moves nothing"


def test_a_long_step_stays_inside_the_vram_that_placement_counted(tmp_path):
    """No kernel runs, so the step can be long. All its tokens pick the same cold experts."""
    config = mixture_config(width=256, layers=1, experts=16, picks=8, neurons=256)
    packed = PackedFile(small_mixture(config, "f16").save(tmp_path / "mixture.hotcold"))
    layers, device, launched = list(packed.layers()), new_device(), Counter()
    placement = placement_of(config, layers, 2000)

    def launch(kernel, grid, *arguments, **options):
        launched[kernel.__name__] += 1
        if kernel.__name__ == "route":
            device.upload(np.tile(np.arange(8, dtype=np.int32), (2000, 1)), arguments[2])

    device.launch = launch
    parts = config, packed.outer(), layers, 0, replace(placement, head=False), 2000
    model = PlacedTransformer(CpuBackend(1), device, *parts)
    model.step([Chunk(model.new_state(2000), [1] * 2000, 2000, 0)])
    assert launched["route"] == 1 and launched["add_to_tokens"] > 4
    assert device.peak_bytes() <= model.vram + device.overhead


def streamed_error(form, spoil=lambda device: None):
    """Three groups of one expert, so that the first lane is used again."""
    random, device = np.random.default_rng(0), new_device()
    experts = [
        Expert(*(random_site(random, form, site.inputs, site.outputs) for site in SPEC.sites))
        for _ in range(3)
    ]
    x, cutoffs = floats(random, 2, 64), (Cutoff(0),) * 2
    picks = Picks(np.array([[2, 0], [1, 3]], np.int32), floats(random, 2, 2, scale=0.1, mean=1))
    with device.working():
        backend, shape = new_backend(device), ExpertShape.of(SPEC, experts[0], 4)
        size = shape.unit + list_bytes(4)
        stream = expert_stream.ExpertStream(backend.products, backend.arena, size, 4)
        for lane in stream._lanes:
            lane.host[:] = 255  # as another layer's experts may have left it
        total, sparse = backend.empty(x.shape).zero_(), backend.flags(2, False)
        work = shape, device.upload(x), picks, cutoffs, sparse, total, backend.counters
        spoil(device)
        stream.mix(expert_stream.Streamed(*work), [dict(enumerate(experts))], 4)
        found = device.download(total)
    exact = reference.ReferenceBackend()
    own = picks.only(np.arange(4) < 3)
    expected = exact.mix(exact.load_experts(experts, SPEC), x, own, cutoffs, np.zeros(2, bool))
    return error(found, expected)


@pytest.fixture
def unrounded(monkeypatch):
    monkeypatch.setattr(rounding, "round_multipliers", lambda x, *_, **__: x)


@pytest.mark.parametrize("form", ["rotated", *FORMATS[:-1], "mxfp4_t"])
def test_experts_of_every_format_stream(form, unrounded):
    assert streamed_error(form) < 0.005


@pytest.mark.skipif(KIND != "emulated", reason="on a card, a race may go either way")
@pytest.mark.parametrize("reused", ["the GPU's buffer", "the pinned buffer"])
def test_the_emulation_notices_a_buffer_that_is_reused_too_soon(reused, unrounded):
    def spoil(device):
        copy = device.copy_ahead
        if reused == "the GPU's buffer":
            device.copy_ahead = lambda target, pinned, after: copy(target, pinned, None)
        else:
            device.copy_ahead = lambda *arguments: copy(*arguments) and None

    assert not streamed_error("f16", spoil) < 0.1


def test_the_first_use_check_finds_a_fault_in_streaming(monkeypatch):
    monkeypatch.setattr("hotcold.model.gpu.check._STEPS", (4,))
    monkeypatch.setattr("hotcold.model.gpu.check.Placement", partial(Placement, stream_from=4))
    monkeypatch.setattr(expert_stream.ExpertStream, "mix", lambda *_: None)
    config, outer, layers = parts = synthetic("gemma4-experts")
    placement = placement_of(config, layers, 32, hot=())
    with pytest.raises(gpu.DeviceError, match="differs from the CPU's"):
        check_kinds(CpuBackend(1), new_device(), *parts, placement.layers, placement.streaming)


@pytest.fixture
def load(tmp_path, monkeypatch):
    config = mixture_config(width=64, layers=1, experts=12, picks=3, neurons=64)
    path = small_mixture(config, "f16").save(tmp_path / "mixture.hotcold")

    def place(demand, *_, **__):
        layers = [layer.weights for layer in demand.layers]
        placement = placement_of(config, layers, 400)
        vram = memory.placed_bytes(config, demand.outer, layers, placement, 512)
        return replace(placement, vram=vram)

    def load(share=None, device=KIND):
        budget = share and budget_for(path, share, 512, OnGpu(0, (), 1))
        return hotcold.load(path, 1, 512, 0, device=device, ram_budget=budget, quiet=True)

    monkeypatch.setattr("hotcold.loading.devices.place_demand", place)
    monkeypatch.setattr("hotcold.loading.devices.pinned_bytes", lambda *_: 0)
    count_only_the_model(monkeypatch)
    return load


def test_experts_stream_from_a_cache_that_is_fed_from_disk(load):
    llm = load(0.3)
    device, store = llm.loaded.transformer.device, llm.loaded.ram.store
    before, found = device.uploaded, llm.logits(TOKENS[:6], 6)
    _, hits, misses = store.traffic()
    assert misses > store.tiers.slots, "slots were reused while experts waited to cross"
    unit = llm.loaded.transformer._split[0]._shape.unit
    assert device.uploaded - before == (hits + misses) * unit
    assert error(found, load(device="cpu").logits(TOKENS[:6], 6)) < 0.01


def test_a_long_step_is_cut_after_a_move_to_the_cpu(load, monkeypatch):
    def runs_out(*_):
        raise gpu.OutOfMemory("full")

    monkeypatch.setattr(gpu, "has_driver", lambda: True)
    monkeypatch.setattr(gpu, "open_device", lambda kind: new_device())
    monkeypatch.setattr("hotcold.model.gpu.check.check_kinds", lambda *_: 0)
    llm, prompt, steps, embed = load(device="auto"), TOKENS * 6, [], Transformer.embed
    expected = load(device="cpu").generate(prompt, 3).token_ids
    monkeypatch.setattr(llm.loaded.transformer.gpu, "run", runs_out)
    monkeypatch.setattr(
        Transformer, "embed", lambda *both: steps.append(len(both[1][0].tokens)) or embed(*both)
    )
    assert llm.generate(prompt, 3).token_ids == expected
    assert steps[:4] == [384, 264, 119, 1]
