"""`prepare` and the reports on models that bring predictors, and on models of unusual shapes."""

import numpy as np
import pytest
import torch
from commands import call
from families import FAMILIES, create
from gguf_files import open_gguf, write_powerinfer
from tiny import TRAINING_TEXT, save_llama
from tiny_transformers import save_model

import hotcold
from hotcold.formats.packed import PackedFile
from hotcold.offline.quality.levels import LevelMeter
from hotcold.sources.opening import open_model
from hotcold.sources.source import locate

TOKENS = np.random.default_rng(0).integers(3, 290, 18).tolist()


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "short.txt"
    path.write_text(" ".join(f"{n} {TRAINING_TEXT}" for n in range(12)))
    return path


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    """No size is a multiple of 32."""
    sizes = {"hidden_size": 72, "intermediate_size": 131, "max_position_embeddings": 37}
    heads = {"num_attention_heads": 3, "num_key_value_heads": 1}
    return save_llama(tmp_path_factory.mktemp("odd") / "model", vocab_size=301, **sizes | heads)


@pytest.fixture
def predictors(tmp_path):
    generator = torch.Generator().manual_seed(0)
    for layer, rank in enumerate((7, 33)):
        shapes = {"fc1.weight": (rank, 72), "fc2.weight": (131, rank)}
        matrices = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
        torch.save(matrices, tmp_path / f"model_{layer}.pt")
    return tmp_path


@pytest.fixture
def upstream(tmp_path):
    write_powerinfer(tmp_path / "m.gguf")
    return tmp_path / "m.gguf"


def prepare(source, **settings):
    return PackedFile(hotcold.prepare(source, threads=1, quiet=True, **settings))


def levels(capsys, model):
    return call(capsys, "eval", model, "--windows", 2, "-t", 1, "--json").json()["levels"]


def matrices(layer):
    neurons = layer.neurons
    sites = [*layer.sites.values(), neurons.predictor.first, neurons.predictor.second]
    return [neurons.gate.rows, neurons.up.rows, *(site.rows for site in sites)]


def test_calibrating_keeps_q4_0_bit_for_bit(upstream, text, capsys):
    packed, model = prepare(upstream, calibrate=True, text=text), open_gguf(upstream)
    pairs = [(packed.outer().head, model.stored_outer().head)]
    for index, layer in enumerate(packed.layers()):
        pairs += zip(matrices(layer), matrices(model.stored(index)), strict=True)
        assert layer.sites["qkv"].thresholds[30] > 0
    assert all(a.name == b.name and np.array_equal(a.data, b.data) for a, b in pairs)
    assert call(capsys, "list").out.splitlines()[1].split()[3] == "4.5"  # bits
    dense, *sparse = levels(capsys, packed.path)
    assert dense["kl"] < 0.002
    assert all(abs(level["skipped"] - level["sparsity"]) < 0.05 for level in sparse)


@pytest.mark.parametrize("kind", ["Q4_0", "F16"])
def test_reports_on_an_imported_file(tmp_path, kind, capsys):
    write_powerinfer(path := tmp_path / "m.gguf", kind=kind)
    dense, own = levels(capsys, path)
    assert dense["kl"] < 0.002 < own["kl"] and own["neurons_skipped"] > 0.3
    assert "Quality is unmeasured" in call(capsys, "inspect", path).out
    assert "its predictors'" in call(capsys, "list").out


@pytest.mark.parametrize("kind", ["Q4_0", "F16"])
def test_the_threshold_selector_warns_of_quantizing_twice(tmp_path, kind, text, capsys):
    write_powerinfer(path := tmp_path / "m.gguf", kind=kind)
    done = call(capsys, "prepare", path, "--selector", "threshold", "--text", text, "--json")
    assert {layer["selector"] for layer in done.json()["layers"]} == {"threshold"}
    assert ("already quantized" in done.err) == (kind == "Q4_0")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"calibrate": True, "hot_weights": "f16"}, "keeps its Q4_0 rows"),
        ({"calibrate": True, "weights": "q8"}, "keeps its Q4_0 rows"),
        ({"bits": 5}, "keeps its Q4_0 rows"),
        ({"effort": "full"}, "need --calibrate"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(upstream, settings, message):
    with pytest.raises(hotcold.Error, match=message):
        prepare(upstream, **settings)


@pytest.mark.parametrize(("kind", "cause"), [("Q4_0", "keeps its Q4_0"), ("F16", "--calibrate")])
def test_an_import_takes_no_bits(kind, cause, tmp_path, capsys):
    write_powerinfer(source := tmp_path / "m.gguf", kind=kind)
    imported = prepare(source)
    bits = imported.manifest.recipe.bits  # not even those of the default
    for command in (["run", "-p", "Hi"], ["plan"], ["prepare"]):
        assert cause in call(capsys, *command, source, "--bits", bits).error()
    with pytest.raises(hotcold.Error, match="imported as it is"):
        hotcold.load(imported.path, bits=bits)


def test_brought_predictors_give_one_model_calibrated_or_not(odd, predictors, text):
    settings = {"predictors": predictors, "activation": "relu", "weights": "f16", "text": text}
    plain, calibrated = (prepare(odd, calibrate=c, **settings) for c in (False, True))
    assert plain.auto_sparsity is None
    alone = calibrated.manifest.levels[1].sparsity
    ours, theirs, dense = (
        hotcold.load(packed.path, threads=1, sparsity=level).logits(TOKENS, 4)
        for packed, level in ((calibrated, alone), (plain, "auto"), (plain, 0))
    )
    assert np.median(abs(ours - theirs)) < 0.1 * np.median(abs(dense - theirs))
    with pytest.raises(hotcold.Error, match=f"alone give a sparsity of {alone:.3f}"):
        hotcold.load(calibrated.path, sparsity=alone - 0.1)


def test_predictors_that_rule_nothing_out(odd, predictors, text):
    (predictors / "config.json").write_text('{"sparse_threshold": -1e9}')
    packed = prepare(odd, predictors=predictors, selector="predictor", calibrate=True, text=text)
    assert packed.auto_sparsity == 0


def test_a_model_trained_with_its_mask_is_measured_with_it(tmp_path, capsys):
    truth = FAMILIES["turbosparse"](folder := tmp_path / "model")
    model = open_model(locate(folder), None)
    packed = prepare(folder, weights="f16")
    meter = LevelMeter(model, packed.outer(), [TOKENS], 1)
    for index, layer in enumerate(packed.layers()):
        meter.advance(index, model.weights(index), layer)
    assert np.median(abs(next(meter.truths()).logits - truth(TOKENS)[9:])) < 0.01
    unmasked, own = levels(capsys, packed.path)
    assert own["kl"] < 0.02 and unmasked["kl"] > 0.3


@pytest.mark.parametrize("activation", ["relu", "relu2", "drelu", "gelu"])
def test_odd_sizes_by_neuron_match_those_by_input(odd, activation, text):
    settings = {"activation": activation, "weights": "f16", "text": text}
    files = [prepare(odd, selector=name, **settings) for name in ("predictor", "threshold")]
    assert files[0].config == prepare(odd, text=text).config.with_activation(activation)
    ours, theirs = (hotcold.load(f.path, threads=1, sparsity=0).logits(TOKENS, 4) for f in files)
    assert np.abs(ours - theirs).max() < 0.05


def test_full_effort_within_a_short_table_of_positions(tmp_path, text):
    sizes = {"vocab_size": 300, "n_embd": 32, "n_head": 2, "n_layer": 1, "n_inner": 333}
    model = create("gpt2", sizes, n_positions=19, bos_token_id=1, eos_token_id=2)
    packed = prepare(save_model(model, tmp_path), selector="predictor", effort="full", text=text)
    (found,) = packed.manifest.predictions
    assert found.accuracy > 0.7


@pytest.mark.parametrize("effort", ["quick", "full"])
def test_a_context_too_short_to_score_is_refused(tmp_path, effort):
    short, least = (
        save_llama(tmp_path / str(n), num_hidden_layers=1, max_position_embeddings=n)
        for n in (2, 3)
    )
    with pytest.raises(hotcold.Error, match="context of 2 tokens"):
        hotcold.prepare(short, tmp_path / "short.hotcold", effort=effort, quiet=True)
    path = hotcold.prepare(least, tmp_path / "least.hotcold", effort=effort, quiet=True)
    assert PackedFile(path).auto_sparsity is not None
