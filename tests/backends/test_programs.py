"""A step as one list of native operators, against the same operators called one by one."""

import gc
import signal
import weakref
from unittest.mock import Mock

import numpy as np
import pytest
from platforms import posix_only
from random_weights import config_of, dense_layer, random_model, random_rows
from synthetic_layers import KINDS, synthetic

from hotcold.backends import _native
from hotcold.backends.cpu import CpuBackend
from hotcold.errors import ModelError
from hotcold.model.native import CANDIDATES
from hotcold.model.transformer import Chunk, Transformer

TOKENS = np.random.default_rng(0).integers(0, 100, 80).tolist()
CLASSIC = {  # a layer, and the options of its weights
    "thresholds": (dense_layer("silu"), {"by_neuron": False, "directions": True}),
    "predictors": (dense_layer(), {"by_neuron": True}),
    "smooth predictors": (dense_layer("silu"), {"by_neuron": True}),
    "drelu": (dense_layer("drelu"), {"by_neuron": True}),
    "parallel": (dense_layer(block="parallel"), {"by_neuron": True, "layer_norm": True}),
    "post norm": (
        dense_layer(gated=False, block="post_norm"),
        {"by_neuron": False, "learned": True},
    ),
}


class OneByOne(CpuBackend):
    """A transformer records no subclass."""


def weights_of(kind):
    if kind not in CLASSIC:
        return synthetic(kind)
    config = config_of(*[CLASSIC[kind][0]] * 2)
    return config, *random_model(config, "rotated", **CLASSIC[kind][1])


def session(model):
    """Prompts across a checkpoint, a batch, a draft that is taken back, and single tokens."""
    a, b = model.new_state(80), model.new_state(80)
    a.mark(11), a.mark(30)
    found = [model.step([Chunk(a, TOKENS[:40], 42, 0)])]
    model.count_firings(True)
    found.append(model.step([Chunk(a, TOKENS[40:45], 42, 4), Chunk(b, TOKENS[:7], 7)]))
    assert a.rewind(43) == 43
    found.append(model.step([Chunk(b, [3], 7), Chunk(a, [4], 42)]))
    model.count_firings(False)
    found += [model.step([Chunk(state, [5], 7)]) for state in (a.fork(30), b)]
    counts = [(t.tokens, t.skipped, t.ruled_out, t.firings.tolist()) for t in model.tallies()]
    return np.concatenate(found), counts, model.bytes_read


@pytest.mark.parametrize("kind", [*KINDS, *CLASSIC])
def test_every_kind_of_part_gives_the_bits_and_counts_of_its_operators(kind):
    weights = weights_of(kind)
    logits, counts, read = session(Transformer(OneByOne(1), *weights, 0.3))
    assert sum(skipped for _, skipped, _, _ in counts) > 0
    assert any(sum(firings) for *_, firings in counts)
    for threads in (1, 3):
        found = session(Transformer(CpuBackend(threads), *weights, 0.3))
        assert np.array_equal(found[0], logits) and found[1:] == (counts, read)


@pytest.mark.parametrize("kind", [*KINDS, *CLASSIC])
def test_a_step_of_several_sequences_is_one_native_call(kind):
    cpu = CpuBackend(1)
    model = Transformer(cpu, *weights_of(kind), 0.3)
    cpu.native = Mock(wraps=cpu.native)
    model.step([Chunk(model.new_state(9), TOKENS[:size], 2) for size in (1, 5)])
    assert [name for name, *_ in cpu.native.method_calls if name != "look_up"] == ["run"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_frees_its_weights_without_the_garbage_collector(kind):
    gc.disable()
    try:
        config, outer, layers = synthetic(kind)
        held = [weakref.ref(site.centre) for layer in layers for site in layer.sites.values()]
        session(Transformer(CpuBackend(1), config, outer, layers))
        del layers
        assert held and all(array() is None for array in held)
    finally:
        gc.enable()


@posix_only
def test_a_signal_is_handled_between_the_layers_of_a_long_step():
    config = config_of(*[dense_layer(neurons=2048)] * 40)
    outer, (layer,) = random_model(config_of(config.layer_specs[0]), "f16", by_neuron=False)
    model = Transformer(CpuBackend(1), config, outer, [layer] * 40)
    state = model.new_state(264)

    def interrupt(*_):
        if state.layers[0].any():
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            raise InterruptedError

    before = signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, 1e-3, 1e-3)  # of this process's own CPU time
    try:
        with pytest.raises(InterruptedError):
            model.step([Chunk(state, [1] * 264, 264)])
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert state.tokens == [] and not state.layers[-1].any()


def test_a_step_that_fails_leaves_a_recurrent_state_as_it_was():
    cpu = CpuBackend(1)
    model = Transformer(cpu, *synthetic("recurrent"))
    state, native = model.new_state(20), cpu.native
    state.mark(7)
    model.step([Chunk(state, TOKENS[:5], 20)])
    cpu.native = Mock(wraps=native, run=Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError):
        model.step([Chunk(state, [1, 2, 3, 4], 20)])
    cpu.native = native
    expected = model.step([Chunk(model.new_state(20), TOKENS[:9], 20)])
    assert np.array_equal(model.step([Chunk(state, TOKENS[5:9], 20)]), expected)
    assert np.array_equal(model.step([Chunk(state.fork(7), TOKENS[7:9], 20)]), expected)


@pytest.mark.parametrize("kernels", _native.instruction_sets())
@pytest.mark.parametrize("kind", ["every width", "even"])
@pytest.mark.parametrize("length", [1, 64, 130, 448, 704])
def test_rows_are_looked_up_with_the_bits_of_their_specification(kernels, kind, length):
    rows = random_rows(np.random.default_rng(0), kind, 200, length, 1)
    which = np.arange(200)[::-1]
    assert np.array_equal(CpuBackend(2, kernels).load_table(rows)(which), rows.decode(which))


def finish(logits, count, cap=0.0, threads=2):
    (tokens, size), program = logits.shape, _native.Program()
    program.finish((0, size, 0, size), cap, (1, count, 0, count))
    best = np.empty(tokens * count, np.float32)
    arrays, sparse = [logits.ravel(), best], np.zeros(tokens, bool)
    CpuBackend(threads).native.run(program, arrays, sparse, [(tokens, 0)], [], [], [])
    return best.view(np.int32).reshape(tokens, count)


@pytest.mark.parametrize("size", [1, 15, 96, 1024, 1030, 7000, 50_001])
@pytest.mark.parametrize("levels", [1, 3, 10**6])
def test_the_candidates_are_the_likeliest_tokens_and_the_first_of_equals(size, levels):
    logits = np.random.default_rng(size).integers(-levels, 0, (3, size)).astype(np.float32)
    count = min(CANDIDATES, size)
    expected = np.sort(np.argsort(-logits, kind="stable")[:, :count])
    assert np.array_equal(finish(logits, count), expected)
    assert np.array_equal(finish(logits[:1], count, threads=5), expected[:1])


@pytest.mark.parametrize("fault", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("place", [0, 1500, 2099])
def test_a_cap_hides_no_logit_that_is_not_finite(fault, place):
    logits = np.random.default_rng(0).normal(0, 40, (2, 2100)).astype(np.float32)
    logits[1, place] = fault
    expected = 30 * np.tanh(logits[0] / 30)
    best = finish(logits, 5, cap=30)
    np.testing.assert_allclose(logits[0], expected, atol=2e-5)
    assert best[0].min() >= 0 and best[1].tolist() == [-1] * 5


def test_a_step_leaves_each_chunk_its_candidates_or_refuses_its_logits():
    config, outer, layers = synthetic("experts")
    model = Transformer(CpuBackend(2), config, outer, layers)
    chunks = [Chunk(model.new_state(9), TOKENS[:4], 4, outputs) for outputs in (2, 0, 1)]
    expected = np.sort(np.argsort(-model.step(chunks))[:, :CANDIDATES])
    assert [len(chunk.candidates) for chunk in chunks] == [2, 0, 1]
    assert np.array_equal([*chunks[0].candidates, *chunks[2].candidates], expected)
    outer.final_norm.weight[3] = np.inf
    with pytest.raises(ModelError, match="non-finite"):
        model.step([Chunk(state := model.new_state(9), [1])])
    assert state.tokens == []
