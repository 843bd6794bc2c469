"""How `prepare` divides its work has no bearing on the file."""

import numpy as np
import pytest
from mixture_families import create_mixture
from tiny_transformers import save_model

import hotcold
from hotcold.backends import source
from hotcold.offline import spill
from hotcold.offline.quantizing.compensation import fit_feedback
from hotcold.rows import plain, rotating
from hotcold.rows.encode import exact_rows, quantized_rows
from hotcold.rows.widths import Widths
from hotcold.system.workers import working_on


@pytest.mark.parametrize("bits", [3, 4.6])
def test_the_file_is_the_same_for_any_threads_and_groups_of_experts(tmp_path, monkeypatch, bits):
    """The model has a dense layer and a routed one."""
    folder, text = save_model(create_mixture("glm4_moe"), tmp_path / "glm"), tmp_path / "text.txt"
    text.write_text("".join(map(chr, np.random.default_rng(0).integers(33, 127, 600))))
    monkeypatch.setattr(plain, "_BLOCK", 1 << 10)

    def packed(threads):
        options = {"bits": bits, "text": text, "activation": "silu", "quiet": True}
        path = hotcold.prepare(folder, tmp_path / f"{threads}.hotcold", threads=threads, **options)
        return path.read_bytes()

    expected = packed(1)
    assert packed(3) == expected
    monkeypatch.setattr(spill, "GROUP_BYTES", 1)
    monkeypatch.setattr(source, "SMALL_EXPERT", 0)
    assert packed(2) == expected


@pytest.mark.parametrize("compensated", [False, True])
def test_rows_in_an_order_are_those_of_the_reordered_matrix(monkeypatch, compensated):
    random = np.random.default_rng(0)
    matrix, order = random.standard_normal((300, 200), "f4").T, random.permutation(200)
    x = random.standard_normal((400, 8), "f4") @ random.standard_normal((8, 200), "f4")
    feedback = fit_feedback([x], np.zeros(200, "f4"), order, 8) if compensated else None
    options = {"feedback": feedback, "clipped_from": 32, "sample": matrix[:50]}
    widths = Widths(64, 32, 32, 32, 32, 8)
    expected = quantized_rows(matrix[order], widths, **options)

    monkeypatch.setattr(plain, "_BLOCK", 1 << 14)
    monkeypatch.setattr(rotating, "SLAB", 1)
    with working_on(3):
        rows, exact = (
            quantized_rows(matrix, widths, order=order, **options),
            exact_rows(matrix, order),
        )
    np.testing.assert_array_equal(rows.decode(), expected.decode())
    np.testing.assert_array_equal(exact.decode(), matrix[order].astype("f2"))
