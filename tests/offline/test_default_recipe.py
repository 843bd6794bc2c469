"""The default's rows, and its `auto` level."""

from dataclasses import replace

import numpy as np
import pytest
from commands import save_small

import hotcold
from hotcold.formats.manifest import Quality
from hotcold.formats.packed import PackedFile
from hotcold.offline.quality import auto
from hotcold.offline.quantizing.quantize import row_widths
from hotcold.offline.recipe import DEFAULT_BITS, make_recipe
from hotcold.offline.text.corpus import without_long_preamble
from hotcold.parts.common.weights import SETTINGS, Site
from hotcold.rows.encode import blank_quantized
from hotcold.rows.widths import BITS, Widths, table_bits


@pytest.fixture(scope="module")
def packed(tiny_packed):
    return PackedFile(tiny_packed)


@pytest.mark.parametrize("count", [512, 576, 960, 2048, 11008, 1000])
def test_rows_have_the_recipes_bits_whatever_the_order_of_their_importance(count):
    importance = np.random.default_rng(0).lognormal(0, 2, count).astype(np.float32)
    widths = row_widths(importance, make_recipe())
    assert widths == row_widths(np.sort(importance), make_recipe()) and sum(widths) == count
    assert np.dot(widths, BITS) / count == pytest.approx(DEFAULT_BITS, abs=32 / count + 1e-9)
    assert np.count_nonzero(widths) > 2


def test_a_file_has_the_bits_asked_for_and_less_kl_with_more(tmp_path):
    """Rows of whole blocks have no padding, so their bytes are their bits."""
    folder, kls = save_small(tmp_path / "model", hidden_size=256, intermediate_size=512), []
    for bits in (2, 3.1, 8):
        file = PackedFile(hotcold.prepare(folder, bits=bits, threads=1, quiet=True))
        matrices, outer = [site.rows for site in next(file.layers()).sites.values()], file.outer()
        stored = 8 * sum(rows.nbytes for rows in matrices) / file.config.block_weights
        assert stored == pytest.approx(bits, abs=0.06 if bits % 1 else 0)
        assert set(outer.head.bits()) == {table_bits(bits)}
        assert (outer.directions is None) == (bits == 8)
        kls.append(file.manifest.levels[0].kl)
    assert kls[0] > 2 * kls[1] > 50 * kls[2]


def test_a_chat_templates_long_preamble_leaves_room_for_the_chat():
    preamble, prose = list(range(1000, 1250)), list(range(200))
    first, kept, second = without_long_preamble([[*preamble, 1, 2], prose, [*preamble, 3]])
    ends = preamble[:12] + preamble[-12:]
    assert (first, kept, second) == ([*ends, 1, 2], prose, [*ends, 3])
    brief = [[*preamble[:24], 1], [*preamble[:24], 2]]
    assert without_long_preamble(brief) == brief


def time_of(length):
    """Of a model that is one matrix with rows of this length, and that skips each setting."""
    time = auto.TokenTime()
    time.add_site(Site.of(blank_quantized(length, Widths(four=256))), SETTINGS)
    return time


def test_skipping_saves_less_time_the_shorter_the_rows():
    savings = [time_of(length).saving(0.3) for length in (512, 4096, 32768)]
    assert savings[0] < 0 < savings[1] < savings[2] < 0.3


@pytest.mark.parametrize(
    ("weights", "kls", "length", "chosen"),
    [
        ("auto", (0.01, 0.014, 0.017, 0.02), 32768, 0.21),  # a sixth of the way to 0.3
        ("auto", (0.1, 0.12, 0.15, 0.2), 32768, 0.06),  # MOST_ALLOWANCE limits it
        ("auto", (-2e-9, 0.1, 0.2, 0.3), 32768, 0),  # nothing was lost, but for rounding
        ("q8", (0.01, 0.015, 0.021, 0.03), 32768, 0.3),
        ("q8", (0.01, 0.015, 0.021, 0.03), 512, 0),
        ("auto", (0.01, 0.015, 0.021, 0.03), 512, 0),
    ],
)
def test_auto_weighs_kl_and_time(packed, weights, kls, length, chosen, monkeypatch):
    monkeypatch.setattr(auto, "LEAST_SAVING", 0.05)
    monkeypatch.setattr(auto, "ALLOWANCE", 0.75)
    levels = [Quality(s, s, kl, 1, 1, s) for s, kl in zip((0, 0.1, 0.2, 0.3), kls, strict=True)]
    manifest = replace(packed.manifest, recipe=make_recipe(weights), levels=tuple(levels))
    assert auto.choose_level(manifest, time_of(length)) == chosen


def test_a_model_too_small_to_gain_does_not_skip(packed, tiny_folder, monkeypatch):
    monkeypatch.setattr(auto, "LEAST_SAVING", 0.05)
    assert hotcold.load(tiny_folder, quiet=True).sparsity == 0 < packed.auto_sparsity
