"""Rounding whose errors cancel on inputs like the calibration text's."""

import numpy as np
import pytest
from tiny import save_llama

import hotcold
from hotcold.formats.packed import PackedFile
from hotcold.offline.quantizing import quantize
from hotcold.offline.quantizing.compensation import fit_feedback
from hotcold.offline.text import more_text
from hotcold.rows.encode import quantized_rows
from hotcold.rows.widths import Widths

COUNT = 200  # the last group is not whole


def error_ratio(shared, dead=0):
    """With compensation over without, on other inputs than it was fitted to."""
    random = np.random.default_rng(0)
    matrix, mix = random.standard_normal((COUNT, 100)), random.standard_normal((12, COUNT))
    x = random.standard_normal((6000, COUNT)) + shared * random.standard_normal((6000, 12)) @ mix
    x[:, :dead] = 0
    order, x, matrix = random.permutation(COUNT), x.astype("f4"), matrix.astype("f4")
    feedback = fit_feedback([x[:2500] + 3, x[2500:5000] + 3], np.full(COUNT, 3, "f4"), order, 64)
    widths = Widths(eight=32, four=COUNT - 32)
    ours, plain = (quantized_rows(matrix, widths, feedback=f).decode() for f in (feedback, None))
    return np.sum((x[5000:, order] @ (ours - matrix)) ** 2) / np.sum(
        (x[5000:, order] @ (plain - matrix)) ** 2
    )


@pytest.mark.parametrize("dead", [0, 50])
def test_errors_cancel_when_inputs_move_together(dead):
    assert error_ratio(1, dead) < 0.4


def test_inputs_that_are_mostly_zero_are_not_fitted_token_by_token():
    random = np.random.default_rng(0)
    x = (random.standard_normal((3300, COUNT)) ** 5).astype("f4")
    matrix, widths = random.standard_normal((COUNT, 256), "f4"), Widths(three=COUNT)
    feedback = fit_feedback([x[:300]], np.zeros(COUNT, "f4"), np.arange(COUNT), 64)
    ours, plain = (quantized_rows(matrix, widths, feedback=f).decode() for f in (feedback, None))
    assert np.sum((x[300:] @ (ours - matrix)) ** 2) < 1.02 * np.sum(
        (x[300:] @ (plain - matrix)) ** 2
    )


def test_it_does_no_harm_when_they_do_not():
    assert error_ratio(0) == pytest.approx(1, abs=0.04)


@pytest.mark.parametrize("x", [np.ones((3, 64)), np.zeros((99, 64)), np.full((99, 64), np.nan)])
def test_too_few_or_useless_inputs_give_none(x):
    assert fit_feedback([x.astype("f4")], np.zeros(64, "f4"), np.arange(64), 64) is None


def test_a_full_effort_compensates_with_text_that_the_model_writes(tmp_path, monkeypatch):
    folder, tokens = save_llama(tmp_path / "model"), []

    def counted(inputs, *rest):
        tokens.append(sum(map(len, inputs)))
        return fit_feedback(inputs, *rest)

    def prepared(name):
        return PackedFile(hotcold.prepare(folder, tmp_path / name, effort="full", quiet=True))

    monkeypatch.setattr(more_text, "windows_missing", lambda *_: 2)
    monkeypatch.setattr(quantize, "fit_feedback", counted)
    ours = prepared("ours.hotcold")
    assert tokens[-1] == ours.manifest.profiled_tokens + 2 * 128
    monkeypatch.setattr(quantize, "fit_feedback", lambda *_: None)
    assert ours.manifest.levels[0].kl < 0.9 * prepared("plain.hotcold").manifest.levels[0].kl
