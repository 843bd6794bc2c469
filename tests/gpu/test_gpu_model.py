"""The transformer split between the units, against the same one on the CPU."""

import gc
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from gpu_parts import KIND, error, new_device, stream_from
from random_weights import config_of, dense_layer, random_model

import hotcold
from hotcold.backends import reference
from hotcold.backends.cpu import CpuBackend
from hotcold.backends.gpu.device import Tiles
from hotcold.model.transformer import Chunk, Transformer
from hotcold.placement import memory
from hotcold.placement.placement import LayerPlacement, Placement
from hotcold.rows import rounding

TOKENS = np.random.default_rng(0).integers(0, 100, 200).tolist()
NONE, SOME, ALL = (np.flatnonzero(np.arange(160) * 37 % 100 < share) for share in (0, 37, 100))
ON = 0.3
emulated = pytest.mark.skipif(KIND != "emulated", reason="only the emulated device checks this")


def placed(cpu, config, weights, hot, setting=0, head=True, kv_tokens=128):
    """`hot` has each layer's neurons on the GPU, or None for a layer on the CPU."""
    from hotcold.model.gpu.placed import PlacedTransformer

    layers = tuple(LayerPlacement(h is not None, NONE if h is None else h) for h in hot)
    placement = Placement(layers, head, 0)
    return PlacedTransformer(cpu, new_device(), config, *weights, setting, placement, kv_tokens)


def one_layer(hot=SOME, kind="f16", **options):
    config = config_of(dense_layer())
    return placed(CpuBackend(1), config, random_model(config, kind, True), [hot], **options)


def session(model):
    """A long prompt, a batch that mixes a prompt with decoding, then decoding in a batch."""
    first, second = model.new_state(60), model.new_state(20)
    stream_from(model, 12)
    steps = [[Chunk(first, TOKENS[:12], 8, 6)]]
    steps += [[Chunk(first, [5]), Chunk(second, TOKENS[50:53], 3, 2)]]
    steps += [[Chunk(first, [token]), Chunk(second, [token + 1])] for token in (7, 20, 40)]
    return np.concatenate([model.step(chunks) for chunks in steps])


def gemma(**sizes):
    options = {"cap": 2.0, "normed_output": True, "qk_norms": "head"} | sizes
    sliding = dense_layer("gelu_tanh", window=5, frequencies=(0.5,) * 8, **options)
    full = dense_layer("gelu_tanh", **options)
    return config_of(sliding, full, logit_cap=3.0, embedding_scale=2.0)


VARIANTS = {
    "windows, caps, extra norms": (gemma(), {"kind": "f16", "by_neuron": False}, "FFNs"),
    "parallel, LayerNorm, no gate": (
        config_of(dense_layer("relu2", gated=False, block="parallel", kv_heads=1)),
        {"kind": "q4_0", "by_neuron": True, "layer_norm": True},
        "split",
    ),
    "post-norm, learned positions, 16-bit copies": (
        config_of(dense_layer("drelu", block="post_norm", frequencies=(0,) * 8)),
        {"kind": "q4_0", "by_neuron": True, "layer_norm": True, "learned": True, "copies": True},
        "split",
    ),
    "smooth neurons, a layer and the head on the CPU": (
        config_of(dense_layer("silu"), dense_layer("silu")),
        {"kind": "rotated", "by_neuron": True},
        "offloaded",
    ),
}
HOT = {"FFNs": [NONE, ALL], "split": [SOME], "offloaded": [None, SOME]}


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_feature_matches_the_reference_with_selectors_on(variant, monkeypatch):
    """With float multipliers on both sides, only float16 parts them, and few selections flip."""
    monkeypatch.setattr(rounding, "round_multipliers", lambda x, *_, **__: x)
    config, options, split = VARIANTS[variant]
    host = reference.ReferenceBackend()
    weights = random_model(config, **options)
    found = session(placed(host, config, weights, HOT[split], ON, head=split != "offloaded"))
    expected, dense = (session(Transformer(host, config, *weights, s)) for s in (ON, 0))
    errors = [error(a[None], b[None]) for a, b in zip(found, expected, strict=True)]
    assert max(errors[:2]) < 0.003, "the dense tokens"
    assert np.quantile(errors, 0.6) < 0.003 and max(errors) < error(dense, expected) / 2


def test_split_ffns_may_differ_in_size():
    config = config_of(dense_layer(neurons=96), dense_layer())
    host, weights = reference.ReferenceBackend(), random_model(config, "f16", True)
    models = (
        placed(host, config, weights, [SOME[SOME < 96], SOME]),
        Transformer(host, config, *weights),
    )
    assert error(*(model.step([Chunk(model.new_state(1), [1])]) for model in models)) < 0.003


def test_a_step_that_fails_in_the_head_frees_its_slots():
    model = one_layer(ALL)
    model.device.launch = Mock()  # only the bookkeeping matters
    model.gpu.head.scores = Mock(side_effect=KeyboardInterrupt)
    state = model.new_state(2)
    with pytest.raises(KeyboardInterrupt):
        model.step([Chunk(state, [1, 2])])
    assert not model._slots.table.any()


def test_replays_equal_eager_steps_and_move_no_weights():
    models = one_layer(setting=ON), one_layer(setting=ON)
    models[1].gpu.graphs.enabled, results = False, []
    for model in models:
        loaded, caches = model.device.uploaded, [model.new_state(9), model.new_state(9)]
        # One graph serves both sequences.
        results.append([model.step([Chunk(caches[i % 2], [TOKENS[i]])]) for i in range(5)])
        assert model.device.uploaded == loaded
    assert np.array_equal(*results)
    assert [tally_of(models[0])] == [tally_of(models[1])]
    if KIND == "emulated":  # three steps, cut before and after the hot neurons, and their heads
        assert [model.device.replays for model in models] == [3 * 4, 0]


def replays(model, batch):
    before = model.device.replays
    model.step([Chunk(model.new_state(1), [1]) for _ in range(batch)])
    return model.device.replays - before


@emulated
def test_no_graph_replays_after_an_interrupted_capture(monkeypatch):
    model = one_layer(ALL)
    model.device._enqueue = lambda work: None
    assert [replays(model, batch) for batch in (1, 1, 1, 2)] == [0, 0, 2, 0]  # the layer and head
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(model.device, "_end_graph", Mock(side_effect=KeyboardInterrupt))
        replays(model, 2)
    assert [replays(model, 1) for _ in range(2)] == [0, 2]


def test_steps_run_eagerly_after_a_failed_capture(capsys):
    model = one_layer(ALL)
    model.device._begin_graph = Mock(side_effect=RuntimeError("capture invalidated"))
    first, *later = (model.step([Chunk(model.new_state(1), [1])]) for _ in range(3))
    assert all(np.array_equal(first, logits) for logits in later)
    [line] = capsys.readouterr().err.splitlines()
    assert "capture invalidated" in line


def tally_of(model):
    return [(t.tokens, t.skipped, t.on_gpu, t.ruled_out) for t in model.tallies()]


@pytest.mark.parametrize("by_neuron", [True, False])
def test_tallies_match_the_cpus(by_neuron):
    config = config_of(*[dense_layer("relu" if by_neuron else "silu")] * 2)
    weights, hot = random_model(config, "f16", by_neuron), [SOME if by_neuron else NONE, ALL]
    cpu = Transformer(CpuBackend(1), config, *weights, ON)
    gpu = placed(CpuBackend(1), config, weights, hot, ON)
    for model in (cpu, gpu):
        cache = model.new_state(20)
        model.step([Chunk(cache, TOKENS[:9], 4, 0)])
        model.count_firings(True)
        for token in TOKENS[:3]:
            model.step([Chunk(cache, [token])])
    assert gpu.bytes_read == pytest.approx(cpu.bytes_read, rel=0.02)
    for ours, theirs, neurons in zip(gpu.tallies(), cpu.tallies(), hot, strict=True):
        assert (ours.tokens, ours.counted_tokens) == (12, 3)
        assert ours.skipped == pytest.approx(theirs.skipped, rel=0.02)
        assert ours.ruled_out == pytest.approx(theirs.ruled_out, rel=0.02)
        assert np.abs(ours.firings - theirs.firings).sum() < 0.1 * theirs.firings.sum()
        assert np.array_equal(np.flatnonzero(ours.hot), neurons)
        on_cpu = 12 * config.layer_specs[0].weights - ours.on_gpu - ours.skipped
        assert on_cpu == 0 if neurons is ALL else 0 < on_cpu < 12 * 3 * 64 * (160 - len(neurons))


def test_the_gpu_reads_the_16_bit_copies_of_its_neurons():
    config = config_of(dense_layer())
    outer, [layer] = random_model(config, "q4_0", True, copies=True)
    host, which = reference.ReferenceBackend(), layer.neurons.hot.neurons
    expected = Transformer(host, config, outer, [layer])
    expected = expected.step([Chunk(expected.new_state(2), [1, 2], outputs=2)])
    for part in (layer.neurons.gate, layer.neurons.up, layer.sites["down"]):
        part.rows.data[which] = 0
    model = placed(host, config, (outer, [layer]), [np.union1d(which, SOME)])
    assert error(model.step([Chunk(model.new_state(2), [1, 2], outputs=2)]), expected) < 0.03


def test_sequences_share_the_kv_cache_and_give_their_slots_back():
    model = one_layer(ALL, kv_tokens=64)
    first = model.new_state(64)
    # More tokens than the buffers hold, and more logits.
    expected = model.step([Chunk(first, TOKENS[:40], outputs=40)])
    second = first.fork(20)
    with pytest.raises(hotcold.Error, match="KV cache is full"):
        model.step([Chunk(first, [1]), Chunk(second, TOKENS[20:24])])
    again = model.step([Chunk(second, TOKENS[20:24], outputs=4)])
    assert error(again, expected[20:24]) < 0.003
    del first
    gc.collect()
    second.rewind(15)
    assert error(model.step([Chunk(second, TOKENS[15:64], outputs=49)])[:25], expected[15:]) < 0.003


def test_a_sequence_that_overflows_spoils_no_other():
    model = one_layer()
    expected = model.step([Chunk(model.new_state(1), [1])])
    model.outer.embedding.data[9] = 255
    with pytest.raises(hotcold.Error, match="non-finite"):
        model.step([Chunk(model.new_state(3), [9, 9, 9])])
    assert np.array_equal(model.step([Chunk(model.new_state(1), [1])]), expected)


@emulated
@pytest.mark.parametrize("by_neuron", [True, False])
@pytest.mark.parametrize("ungated", [True, False])
def test_the_largest_steps_at_a_full_context_stay_inside_the_count(ungated, by_neuron):
    sizes = {"width": 256, "neurons": 1024}
    plain = dense_layer(gated=False, normed_output=True, **sizes)
    config = config_of(plain, plain) if ungated else gemma(**sizes)
    weights = random_model(config, "q4_0", by_neuron)
    hot = [SOME if by_neuron else NONE, np.arange(1024)]
    model = placed(CpuBackend(1), config, weights, hot, ON, kv_tokens=1024)
    model.device._enqueue = lambda work: None  # only the allocations matter
    model.device.tiles = Tiles()  # a real card's
    model.count_firings(True)
    model._slots.table[-1] = -1
    caches = [model.new_state(200) for _ in range(32)]
    for batch in (32, 32, 8, 8):
        model.step([Chunk(cache, [1]) for cache in caches[:batch]])
    model.step([Chunk(caches[0], TOKENS[: model.chunk_tokens], 5, 64)])
    assert 0.5 * model.vram < model.device.peak_bytes() <= model.vram
    device = model.device
    del model, caches
    assert device.free_bytes() == device.total_bytes, "closing a model frees it at once"


@emulated
def test_the_directions_of_a_large_vocabulary_stay_inside_the_count():
    config = config_of(dense_layer(), vocab_size=20_001)
    weights = random_model(config, "f16", False, directions=True)
    model = placed(CpuBackend(1), config, weights, [ALL])
    model.device._enqueue, model.device.tiles = lambda work: None, Tiles()
    for batch in (32, 32, 16):  # the last runs eagerly, beside the graphs' values
        model.step([Chunk(model.new_state(1), [1]) for _ in range(batch)])
    assert 0.7 * model.vram < model.device.peak_bytes() <= model.vram


@emulated
def test_nothing_crosses_back_when_the_cpu_has_no_active_neuron():
    crossed = []
    for bias in (-100, 100):
        config = config_of(dense_layer())
        outer, [layer] = random_model(config, "f16", True)
        layer.neurons.predictor.second.bias[np.setdiff1d(ALL, SOME)] = bias
        model = placed(CpuBackend(1), config, (outer, [layer]), [SOME], ON)
        cpu = Transformer(CpuBackend(1), config, outer, [layer], ON)
        assert error(*(m.step([Chunk(m.new_state(1), [3])]) for m in (model, cpu))) < 0.003
        crossed.append(model.device.copied_in)
    assert crossed[1] - crossed[0] == 4 * config.width


@emulated
def test_the_emulated_device_refuses_what_a_real_one_would():
    device, host = new_device(), np.ones(4, np.float32)
    foreign = torch.from_numpy(host)
    with device.working():
        x = device.upload(host)
        host[:] = 2
        assert device.download(x + x).tolist() == [2] * 4, "it has its own copy"
        for misuse in (lambda: x + foreign, lambda: x * host, x.numpy, lambda: bool(x.any())):
            with pytest.raises(hotcold.Error, match="host"):
                misuse()
        with pytest.raises(hotcold.Error, match="waited for the GPU while a graph"):
            device.record(lambda: device.download(x))
        pinned, array = device.pinned([4], torch.float32)
        pinned.copy_(x, non_blocking=True)
        assert not array.any(), "a copy is not there until the host has waited"
        device.synchronise()
        assert array.all()
        device.start_counting(1000)
        for _ in range(3):
            device.empty([200])
        with pytest.raises(hotcold.Error, match="out of memory"):
            device.empty([300])


def test_a_weight_that_moves_in_decode_is_an_error():
    model = one_layer()
    ffn = model.gpu_layers[0].parts[1]
    with model.device.working():
        ffn.hot = [ffn._share(ffn.gpu.streaming(), SOME)]
    with pytest.raises(hotcold.Error, match="a weight crossed the bus in decode"):
        model.step([Chunk(model.new_state(1), [1])])


def test_a_part_that_takes_more_than_was_counted_is_an_error(monkeypatch):
    monkeypatch.setattr(memory, "resident_bytes", lambda config, spec, layer: 0)
    with pytest.raises(hotcold.Error, match="more than the .* bytes counted"):
        one_layer()
