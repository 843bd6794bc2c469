"""The default's rows, and its `auto` level."""

from dataclasses import replace

import numpy as np
import pytest

import hotcold
from hotcold.formats.manifest import Quality
from hotcold.formats.packed import PackedFile
from hotcold.offline.quality import auto
from hotcold.offline.quantizing.widths import row_widths
from hotcold.offline.recipe import make_recipe
from hotcold.offline.survey.allotment import share_widths
from hotcold.offline.text.corpus import without_long_preamble
from hotcold.parts.common.weights import SETTINGS, Site
from hotcold.rows.rotated import Rotated


@pytest.fixture(scope="module")
def packed(tiny_packed):
    return PackedFile(tiny_packed)


@pytest.mark.parametrize("count", [512, 576, 960, 2048, 11008, 1000])
def test_mixed_rows_have_the_recipes_bits(count):
    wide, six, five = row_widths(count, make_recipe())
    assert wide + six + five == count and wide % 32 == six % 32 == 0 and wide >= 32
    assert (8 * wide + 6 * six + 5 * five) / count == pytest.approx(5.6, abs=16 / count)


def test_a_survey_moves_mixed_rows_to_the_sites_that_gain():
    falling = 1 / np.arange(1, 2049)
    widths = share_widths([falling, 3 * falling], [64, 64], make_recipe())
    assert widths[0].six < widths[1].six and widths[0].eight < widths[1].eight
    assert np.sum(np.dot(widths, [8, 6, 5])) / 4096 == pytest.approx(5.6, abs=0.02)


def test_the_default_has_under_half_the_kl_of_q4_at_the_same_prefill_cost(packed, tiny_folder):
    q4 = PackedFile(hotcold.prepare(tiny_folder, weights="q4", quiet=True))
    ours, theirs = (next(file.layers()).sites["down"].rows for file in (packed, q4))
    assert ours.wide == theirs.wide and ours.refined == ours.count and theirs.refined == theirs.wide
    assert packed.manifest.levels[0].kl < 0.5 * q4.manifest.levels[0].kl


def test_a_chat_templates_long_preamble_leaves_room_for_the_chat():
    preamble, prose = list(range(1000, 1250)), list(range(200))
    first, kept, second = without_long_preamble([[*preamble, 1, 2], prose, [*preamble, 3]])
    ends = preamble[:12] + preamble[-12:]
    assert (first, kept, second) == ([*ends, 1, 2], prose, [*ends, 3])
    brief = [[*preamble[:24], 1], [*preamble[:24], 2]]
    assert without_long_preamble(brief) == brief


def test_bits_and_q4_mean_rows_of_4_and_8_bits():
    assert row_widths(2048, make_recipe("q4")) == (128, 0, 0)
    assert row_widths(2048, make_recipe(bits=5)) == (512, 0, 0)


def time_of(length):
    """Of a model that is one matrix with rows of this length, and that skips each setting."""
    time = auto.TokenTime()
    time.add_site(Site.of(Rotated.encode(np.ones((256, length), np.float32), 0)), SETTINGS)
    return time


def test_skipping_saves_less_time_the_shorter_the_rows():
    savings = [time_of(length).saving(0.3) for length in (512, 4096, 32768)]
    assert savings[0] < 0 < savings[1] < savings[2] < 0.3


@pytest.mark.parametrize(
    ("weights", "kls", "length", "chosen"),
    [
        ("auto", (0.01, 0.014, 0.017, 0.02), 32768, 0.21),  # a sixth of the way to 0.3
        ("auto", (0.1, 0.12, 0.15, 0.2), 32768, 0.16),
        ("q4", (0.01, 0.015, 0.021, 0.03), 32768, 0.3),
        ("q4", (0.01, 0.015, 0.021, 0.03), 512, 0),
        ("auto", (0.01, 0.015, 0.021, 0.03), 512, 0),
    ],
)
def test_auto_weighs_kl_and_time(packed, weights, kls, length, chosen, monkeypatch):
    monkeypatch.setattr(auto, "LEAST_SAVING", 0.05)
    monkeypatch.setattr(auto, "MIXED_ALLOWANCE", 0.75)
    levels = [Quality(s, s, kl, 1, 1, s) for s, kl in zip((0, 0.1, 0.2, 0.3), kls, strict=True)]
    manifest = replace(packed.manifest, recipe=make_recipe(weights), levels=tuple(levels))
    assert auto.choose_level(manifest, time_of(length)) == chosen


def test_a_model_too_small_to_gain_does_not_skip(packed, tiny_folder, monkeypatch):
    monkeypatch.setattr(auto, "LEAST_SAVING", 0.05)
    assert hotcold.load(tiny_folder, quiet=True).sparsity == 0 < packed.auto_sparsity
