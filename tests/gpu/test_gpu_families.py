"""Every kind of layer on the GPU and split, against the CPU."""

import itertools

import numpy as np
import pytest
import torch
from budgets import budget_for, count_only_the_model
from gpu_parts import KIND, error, new_device
from small_mixtures import ATTENTION, FFN, PLAIN, small_mixture
from synthetic_layers import KINDS, synthetic

import hotcold
from benchmarks.common.synthetic_mixtures import with_layers
from hotcold.backends import gpu, reference
from hotcold.backends.cpu import CpuBackend
from hotcold.engine.choice import Choice
from hotcold.engine.engine import Batching, Engine
from hotcold.engine.request import Request
from hotcold.formats.packed import PackedFile
from hotcold.model.checkpoints import CheckpointRule
from hotcold.model.gpu.check import check_kinds
from hotcold.model.gpu.placed import PlacedTransformer
from hotcold.model.transformer import Chunk, Transformer
from hotcold.placement import memory
from hotcold.placement.hardware import Hardware
from hotcold.placement.placement import LayerPlacement, Placement
from hotcold.rows import rounding
from hotcold.weights.contents import OnGpu

TOKENS = np.random.default_rng(0).integers(0, 100, 64).tolist()


@pytest.fixture(autouse=True)
def free_waits(monkeypatch):
    hardware = Hardware("test", 50, 0, 1, 1000, 25, sync_microseconds=0)
    monkeypatch.setattr("hotcold.loading.devices.hardware_of", lambda *_, **__: hardware)


def placement_of(config, share):
    """Of the experts; an ordinary FFN is placed whole, and with "some" in every second layer."""
    layers = []
    for index, spec in enumerate(config.layer_specs):
        every = np.arange(spec.units, dtype=np.int32)
        some = every[::2] if spec.experts else every[: len(every) * (index % 2)]
        layers.append(LayerPlacement(True, {"none": every[:0], "some": some, "all": every}[share]))
    return Placement(tuple(layers), True, 0)


def both(kind, share, host, setting=0):
    config, outer, layers = synthetic(kind)
    parts = config, outer, layers, setting
    placed = PlacedTransformer(host, new_device(), *parts, placement_of(config, share), 128)
    return placed, Transformer(host, *parts)


def session(model):
    """Two prompts, a batch of three that is padded, a draft of which one token stays, a token."""
    first, second = model.new_state(40), model.new_state(40)
    steps = [[Chunk(first, TOKENS[:22], 22, 3), Chunk(second, TOKENS[30:33], 3)]]
    steps += [[Chunk(first, [5]), Chunk(second, [6, 7], 0, 2)]]
    logits = [model.step(chunks) for chunks in steps]
    assert second.rewind(4) == 4
    return np.concatenate([*logits, model.step([Chunk(second, [9])])])


# In these, another share already splits the layer's units in that way.
_REPEATS = {("qwen4", "some"), ("latent", "none")}
_CASES = [c for c in itertools.product(KINDS, ["none", "some", "all"]) if c not in _REPEATS]


@pytest.mark.parametrize(("kind", "share"), _CASES)
def test_logits_equal_the_cpus(kind, share, monkeypatch):
    placed, cpu = both(kind, share, CpuBackend(1))
    assert error(found := session(placed), session(cpu)) < 0.05
    if share == "all":  # nearly all of that is the CPU's rounding of its multipliers
        monkeypatch.setattr(rounding, "round_multipliers", lambda x, *_, **__: x)
        exact = Transformer(reference.ReferenceBackend(), *synthetic(kind))
        assert error(found, session(exact)) < 0.005
    assert placed.device.peak_bytes() <= placed.vram + placed.device.overhead


@pytest.mark.parametrize("kind", ["experts", "gpt-oss"])
def test_split_experts_skip_and_count_as_the_cpus_do(kind, monkeypatch):
    monkeypatch.setattr(rounding, "round_multipliers", lambda x, *_, **__: x)
    found, expected = map(session, both(kind, "some", reference.ReferenceBackend(), 0.3))
    assert np.median([error(a[None], b[None]) for a, b in zip(found, expected, strict=True)]) < 0.01
    models = both(kind, "some", CpuBackend(1), 0.3)
    for model in models:
        model.count_firings(True)
        session(model)
    for ours, theirs in zip(*(model.tallies() for model in models), strict=True):
        assert ours.skipped == pytest.approx(theirs.skipped, rel=0.1)
        assert np.abs(ours.firings - theirs.firings).sum() <= 0.1 * theirs.firings.sum()


def test_recurrent_snapshots_move_to_the_host_and_back():
    results = []
    for model in both("recurrent", "all", CpuBackend(1)):
        if isinstance(model, PlacedTransformer):
            model.gpu.recurrent.slots = 3  # fewer than the step needs
        state = model.new_state(40)
        state.checkpoints.rule = CheckpointRule(interval=8)
        logits = [model.step([Chunk(state, TOKENS[:36], 36)])]
        forks = [state.fork(length) for length in (9, 17, 36)]
        assert [len(fork.tokens) for fork in forks] == [8, 16, 36]
        results.append(np.concatenate([*logits, model.step([Chunk(fork, [3]) for fork in forks])]))
    assert error(*results) < 0.03


@pytest.mark.parametrize("kind", KINDS)
def test_the_first_use_check_finds_a_fault_in_any_kind_of_layer(kind, monkeypatch):
    monkeypatch.setattr("hotcold.model.gpu.check._STEPS", (2, 1))
    config, outer, layers = synthetic(kind)
    parts = CpuBackend(1), new_device(), config, outer, layers, placement_of(config, "some").layers
    assert check_kinds(*parts) < 0.05
    spoiled = {
        "recurrent": "hotcold.backends.gpu.delta.GpuDelta.run",
        "qwen4": "hotcold.backends.gpu.backend.GpuBackend.add_to_streams",
        "gemma4": "hotcold.backends.gpu.backend.GpuBackend.norm_in_place",
    }.get(kind, "hotcold.model.gpu.experts.SplitExperts._on_cpu")
    if kind == "recurrent":
        monkeypatch.setattr(spoiled, lambda self, x, rates, table, out: out.fill_(1))
    elif kind in ("gemma4", "qwen4"):
        monkeypatch.setattr(spoiled, lambda *_: None)
    else:
        monkeypatch.setattr(spoiled, lambda self, sparse, x, picks: x)
    with pytest.raises(gpu.DeviceError, match="differs from the CPU's"):
        check_kinds(*parts)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return small_mixture(PLAIN, "auto").save(tmp_path_factory.mktemp("gpu") / "mixture.hotcold")


def half_of_the_experts(path):
    """A VRAM budget, in GiB."""
    packed = PackedFile(path)
    parts = packed.config, packed.outer(), list(packed.layers())
    return (
        memory.placed_bytes(*parts, placement_of(packed.config, "some"), 64) + new_device().overhead
    ) / 2**30


def test_placement_follows_the_live_counts_between_requests(mixture):
    llm = hotcold.load(mixture, 1, 64, 0, device=KIND, vram_budget=half_of_the_experts(mixture))
    model, prompt = llm.loaded.transformer, [7, 8] * 15
    expected = hotcold.load(mixture, 1, 64, 0, device="cpu").logits(prompt[:3], 3)
    for layer in model._split:
        layer._counts[:] = 0  # as after a long time
    shares, vram = [], model.device.peak_bytes
    for _ in range(2):
        engine, before = Engine(llm.loaded, Batching()), sum(t.on_gpu for t in model.tallies())
        engine.add(Choice(Request(prompt, max_tokens=1), llm.loaded))
        while engine.step() or not engine.idle:
            pass
        engine.scheduler.pool.drop_idle()
        shares.append(sum(tally.on_gpu for tally in model.tallies()) - before)
    assert shares[1] > 1.1 * shares[0] and vram() <= model.vram + model.device.overhead
    assert error(llm.logits(prompt[:3], 3), expected) < 0.03


@pytest.mark.parametrize("kind", ["mixture", "dense"])
def test_a_vram_budget_and_a_ram_budget_combine(mixture, tmp_path, monkeypatch, kind):
    count_only_the_model(monkeypatch)
    path, gib, held = mixture, half_of_the_experts(mixture), OnGpu(0, (), 12)
    if kind == "dense":
        config = with_layers(PLAIN, [(ATTENTION, FFN)] * 4)
        path = small_mixture(config, "auto").save(tmp_path / "dense.hotcold")
        gib, held = 0.5, OnGpu(0, (0, 1, 2, 3))
    options = {"device": KIND, "vram_budget": gib, "quiet": True}
    whole = hotcold.load(path, 1, 64, 0, **options)
    tiered = hotcold.load(path, 1, 64, 0, ram_budget=budget_for(path, 0.3, 64, held), **options)
    assert np.array_equal(tiered.logits(TOKENS[:5], 5), whole.logits(TOKENS[:5], 5))
    store, layers = tiered.loaded.ram.store, tiered.loaded.transformer.placement.layers
    if kind == "dense":
        assert store.tiers.in_ram < PackedFile(path).size / 2 and not store.tiers.on_disk
    else:
        assert not any(
            row[layer.hot].any() for row, layer in zip(store.cache.held(), layers, strict=True)
        )
        counts, tokens = store.cache.popularity.seen()  # for the next start, with the GPU's picks
        picks = whole.loaded.config.layer_specs[0].experts.routing.picks
        assert tokens and np.allclose(counts.sum(axis=1), tokens * picks)


def test_auto_goes_on_on_the_cpu_when_vram_runs_out_after_loading(mixture, monkeypatch, capsys):
    monkeypatch.setattr(gpu, "has_driver", lambda: True)
    monkeypatch.setattr(gpu, "open_device", lambda kind: new_device())
    monkeypatch.setattr("hotcold.model.gpu.check._STEPS", (1, 1))
    expected = hotcold.load(mixture, 1, 64, 0, device="cpu").generate(TOKENS[:6], 6).token_ids
    llm = hotcold.load(mixture, 1, 64, 0, device="auto", quiet=True, speculate="off")
    stage, steps = llm.loaded.transformer.gpu, itertools.count()
    launch = stage._launch

    def fails_from_the_third(shape):
        if next(steps) >= 2:
            raise torch.OutOfMemoryError
        launch(shape)

    monkeypatch.setattr(stage, "_launch", fails_from_the_third)
    assert llm.device == KIND
    assert llm.generate(TOKENS[:6], 6).token_ids == expected and llm.device == "cpu"
    assert "ran out of memory, so the model goes on on the CPU" in capsys.readouterr().err
    assert llm.generate(TOKENS[:6], 6).token_ids == expected
