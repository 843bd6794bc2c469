"""`prepare` and `inspect` for the paper's method: the profile, predictors and hot weights."""

import json
import sys

import numpy as np
import pytest
import torch
from comparisons import kl, transformers_logits
from planted import NEURONS, save_planted
from tiny import TRAINING_TEXT, save_llama
from transformers import AutoModelForCausalLM

import hotcold
from hotcold.backends.cpu import CpuBackend
from hotcold.cli.main import main
from hotcold.formats.packed import PackedFile
from hotcold.measure.layers import layer_reports
from hotcold.offline import calibrate
from hotcold.offline.text import corpus, more_text
from hotcold.parts.common.neurons import LoadedPredictor
from hotcold.text.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_planted(tmp_path_factory.mktemp("planted") / "model")


@pytest.fixture(scope="module")
def packed(folder):
    path = folder.parent / "model.hotcold"
    return PackedFile(hotcold.prepare(folder, path, hot_weights="f16", quiet=True))


@pytest.fixture(scope="module")
def windows(packed):
    return corpus.calibration(None, Tokenizer(packed.tokenizer_files()), 2048, "quick", True)


@pytest.fixture
def short_text(tmp_path):
    (tmp_path / "short.txt").write_text(" ".join(f"{n} {TRAINING_TEXT}" for n in range(12)))
    return tmp_path / "short.txt"


def gates(folder, windows, layer):
    """What enters and leaves one layer's gate in transformers, (tokens, size) each."""
    model, seen = AutoModelForCausalLM.from_pretrained(folder), []
    gate = model.model.layers[layer].mlp.gate_proj
    gate.register_forward_hook(lambda _, x, out: seen.append((x[0][0], out[0])))
    with torch.no_grad():
        for window in windows:
            model(torch.tensor([window]))
    return [torch.cat(parts).numpy() for parts in zip(*seen, strict=True)]


def source_neurons(folder, packed, layer):
    """The checkpoint's number for each stored neuron, told by its bias."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    biases = model.model.layers[layer].mlp.gate_proj.bias.tolist()
    return [biases.index(bias) for bias in list(packed.layers())[layer].neurons.gate.bias.tolist()]


def test_the_profile_counts_each_neurons_firings(folder, packed, windows):
    _, gate = gates(folder, windows[0], 1)
    counts = list(packed.layers())[1].counts
    assert packed.manifest.profiled_tokens == len(gate)
    expected = (gate > 0).sum(axis=0)[source_neurons(folder, packed, 1)]
    assert np.abs(counts - expected).max() <= 0.003 * len(gate)  # the KV cache is float16


def test_the_report_is_what_the_stored_predictor_does_on_unseen_text(folder, packed, windows):
    x, gate = gates(folder, windows[1], 1)
    fired = gate[:, source_neurons(folder, packed, 1)] > 0
    predictor = LoadedPredictor(CpuBackend(1), list(packed.layers())[1].neurons.predictor, 0.3)
    predicted, report = predictor.scores(x) >= predictor.threshold, layer_reports(packed)[1]
    assert report.recall == pytest.approx(predicted[fired].mean(), abs=0.005)
    assert report.precision == pytest.approx(fired[predicted].mean(), abs=0.005)
    assert report.accuracy == pytest.approx((fired == predicted).mean(), abs=0.002)
    assert report.accuracy_never_firing == pytest.approx(1 - fired.mean(), abs=0.002)
    assert report.recall > 0.94 and report.accuracy > max(0.93, report.accuracy_never_firing)


def test_predictors_stay_within_a_tenth_of_the_parameters(packed):
    widths = [layer.neurons.predictor.width for layer in packed.layers()]
    assert 0 < sum(widths) * (96 + NEURONS) <= 0.1 * packed.config.parameters


def test_each_level_skips_its_share_and_has_the_quality_stored(folder, packed, windows):
    levels, check = packed.manifest.levels, windows[1]
    assert [q.skipped for q in levels[1:]] == pytest.approx(
        [q.sparsity for q in levels[1:]], abs=0.02
    )
    assert levels[0].neurons_skipped == 0 and levels[0].skipped > 0.4  # shut gates cost nothing
    assert levels[3].neurons_skipped > 0.8
    truth = np.concatenate([transformers_logits(folder, window)[128:-1] for window in check])
    llm = hotcold.load(packed.path, sparsity=levels[3].sparsity)
    ours = np.concatenate([llm.logits(window, 128)[128:-1] for window in check])
    assert levels[3].kl == pytest.approx(kl(truth, ours).mean(), rel=2e-3)


def test_a_layer_where_no_predictor_pays_computes_its_gate_and_skips_the_rest(tmp_path):
    folder = save_llama(tmp_path / "model", hidden_act="relu")  # half fire, and at full rank
    settings = {"weights": "f16", "selector": "predictor", "quiet": True}
    packed = PackedFile(hotcold.prepare(folder, **settings))
    assert {layer.selector for layer in layer_reports(packed)} == {"exact gate"}
    (level,) = [q for q in packed.manifest.levels if q.sparsity == packed.auto_sparsity]
    assert level.kl < 1e-4
    assert level.skipped == pytest.approx(200 * 96 / packed.config.layer_specs[0].weights, rel=0.1)


def test_selectors_can_be_swapped(folder, tiny_folder, short_text):
    settings = {"text": short_text, "quiet": True}
    relu = PackedFile(hotcold.prepare(folder, selector="threshold", **settings))
    assert {layer.selector for layer in layer_reports(relu)} == {"threshold"}
    levels = relu.manifest.levels[1:]
    assert [q.skipped for q in levels] == pytest.approx([q.sparsity for q in levels], abs=0.04)

    silu = PackedFile(hotcold.prepare(tiny_folder, selector="predictor", **settings))
    assert not any(
        site.thresholds.any() for layer in silu.layers() for site in layer.sites.values()
    )
    half = silu.manifest.levels[-1]
    assert half.neurons_skipped == pytest.approx(0.5, abs=0.05)
    assert half.skipped == pytest.approx(
        half.neurons_skipped * 600 * 96 / silu.config.layer_specs[0].weights
    )
    with pytest.raises(hotcold.Error, match=r"reach a sparsity of 0\.\d+, not 0.8"):
        hotcold.load(silu.path, sparsity=0.8)


def test_hot_weights_copy_the_hottest_neurons_and_lower_the_kl(folder, packed):
    layer = list(packed.layers())[1]
    hot, cold = layer.neurons.hot.neurons, np.delete(layer.counts, layer.neurons.hot.neurons)
    assert layer.counts[hot].min() >= cold.max()
    assert layer.counts[hot].sum() / layer.counts.sum() == pytest.approx(0.8, abs=0.01)
    mlp = AutoModelForCausalLM.from_pretrained(folder).model.layers[1].mlp
    rows = mlp.down_proj.weight.T[np.array(source_neurons(folder, packed, 1))[hot]]
    assert np.array_equal(layer.neurons.hot.down.decode(), rows.half().float().detach().numpy())
    assert 0 < packed.manifest.hot_kl < packed.manifest.levels[0].kl


def test_full_effort_generates_text_and_resumes(folder, short_text, tmp_path, monkeypatch):
    fit, generate, fitted, generated = calibrate.fit_predictor, more_text.generate, [], []

    def fit_or_stop(problem, effort, *arguments):
        assert effort == "full"
        fitted.append(len(problem.train))
        if len(fitted) == 2:
            raise KeyboardInterrupt
        return fit(problem, effort, *arguments)

    monkeypatch.setattr(calibrate, "fit_predictor", fit_or_stop)
    monkeypatch.setattr(more_text, "generate", lambda *a: generated.append(1) or generate(*a))
    path, settings = tmp_path / "out" / "m.hotcold", {"text": short_text, "quiet": True}
    with pytest.raises(KeyboardInterrupt):
        hotcold.prepare(folder, path, effort="full", **settings)
    assert not path.exists()
    packed = PackedFile(hotcold.prepare(folder, path, effort="full", **settings))
    assert len(fitted) == 3 and len(generated) == 1  # only the second layer was trained again
    assert packed.manifest.profiled_tokens < 2000 < 6000 < fitted[0]
    assert all(layer.recall > 0.9 for layer in layer_reports(packed))
    assert not [child for child in path.parent.iterdir() if child.is_dir()]


def test_inspect_prints_the_table_and_draws_the_picture(packed, tmp_path, capsys):
    assert main(["inspect", str(packed.path), "--plot", str(tmp_path / "skew.png")]) == 0
    out = capsys.readouterr().out
    assert f"{layer_reports(packed)[1].recall:.1%}" in out.splitlines()[3]
    assert "never firing" in out and "neurons ruled out" in out and "MB more VRAM" in out
    assert "do not fire on average" in out and "skipping them loses nothing" in out
    assert (tmp_path / "skew.png").read_bytes().startswith(b"\x89PNG")
    assert main(["inspect", str(packed.path), "--json"]) == 0
    layer = json.loads(capsys.readouterr().out)["layers"][0]
    counts = next(packed.layers()).counts
    assert layer["sparsity"] == pytest.approx(1 - counts.mean() / packed.manifest.profiled_tokens)
    assert np.sort(counts)[-round(layer["skew"] * NEURONS) :].sum() / counts.sum() == pytest.approx(
        0.8, abs=0.01
    )


def test_a_plot_needs_matplotlib_and_a_pictures_name(packed, tmp_path, capsys, monkeypatch):
    assert main(["inspect", str(packed.path), "--plot", str(packed.path)]) == 1
    assert "must end in" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["inspect", str(packed.path), "--plot", str(tmp_path / "skew.png")]) == 1
    assert "hotcold[plot]" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--selector", "both"], "selector must be"),
        (["--activation", "tanh"], "activation must be"),
        (["--hot-weights", "q8"], "only be f16"),
        (["--hot-weights", "f16"], "--selector predictor"),
        (["--text", "few.txt"], "(few.txt) has 3 tokens; it needs at least 512"),
    ],
)
def test_bad_settings_get_one_line(tiny_folder, arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "few.txt").write_text("123")
    assert main(["prepare", str(tiny_folder), *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_too_little_disk_or_memory_is_said_before_the_work(tiny_folder, monkeypatch):
    from hotcold.offline import resources

    monkeypatch.setattr(resources, "memory_bytes", lambda: 1000)
    with pytest.raises(hotcold.Error, match="MB of memory"):
        hotcold.prepare(tiny_folder)
    usage = resources.shutil.disk_usage(tiny_folder)._replace(free=1000)
    monkeypatch.setattr(resources.shutil, "disk_usage", lambda _: usage)
    with pytest.raises(hotcold.Error, match="MB free"):
        hotcold.prepare(tiny_folder)
