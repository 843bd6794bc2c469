"""How bits are shared out: among a matrix's rows, and between a mixture's experts and the rest."""

from itertools import accumulate

import numpy as np
import pytest

from benchmarks.common.synthetic_mixtures import mixture_config, qwen3_30b
from hotcold.rows.base import GROUP
from hotcold.rows.rotated import between_groups
from hotcold.rows.widths import BITS, PUBLISHED_BITS, Widths

MEANS = 2, 2.3, 3.1, 4, 4.6, 5.5, 7, 8
DENSE = mixture_config(width=96, layers=2, experts=0, picks=0, neurons=72)
MIXTURES = qwen3_30b(2), mixture_config(width=96, layers=2, experts=4, picks=2, neurons=72)


def falling(count, power):
    return np.arange(1.0, count + 1) ** -power


def each_row(widths):
    return np.repeat(BITS, widths)


@pytest.mark.parametrize("count", [1, 5, 32, 33, 96, 576, 1000, 11008])
@pytest.mark.parametrize("power", [0, 0.5, 4])
def test_widths_have_the_mean_and_none_falls_as_it_rises(count, power):
    before = np.zeros(count)
    for bits in MEANS:
        widths = Widths.by_importance(falling(count, power), bits)
        assert min(widths) >= 0 and sum(widths) == count
        assert between_groups(list(accumulate(widths)), count)
        now = each_row(widths)
        # Half of the largest step, which gives a group two bits.
        assert now.mean() == pytest.approx(bits, abs=min(GROUP, count) / count + 1e-9)
        assert (now >= before).all()
        before = now
    assert Widths.by_importance(falling(count, power), 2) == Widths(two=count)
    assert widths == Widths(eight=count)


@pytest.mark.parametrize("importance", [0, 1e-300, 1, 1e300])
def test_rows_that_matter_alike_get_alike_widths(importance):
    alike = np.full(640, importance, float)
    assert [Widths.by_importance(alike, bits) for bits in BITS] == [
        Widths.alike(640, bits) for bits in BITS
    ]
    assert Widths.by_importance(alike, 3.5) == Widths(four=320, three=320)


def test_four_times_the_importance_earns_a_bit():
    importance = np.repeat([64.0, 16, 4, 1], 64)
    assert Widths.by_importance(importance, 3.5) == Widths(five=64, four=64, three=64, two=64)


def test_a_few_rows_that_matter_most_get_8_bits_however_low_the_mean():
    importance = np.repeat([1e6, 1], [32, 2016])
    assert Widths.by_importance(importance, 2.1) == Widths(eight=32, two=2016)


def test_typical_widths_are_alike_only_for_a_whole_width():
    assert Widths.typical(2048, 4) == Widths(four=2048)
    widths = Widths.typical(2048, 4.6)
    assert each_row(widths).mean() == pytest.approx(4.6, abs=0.02) and max(widths) < 2048


@pytest.mark.parametrize("config", MIXTURES, ids=["sparse", "half picked"])
@pytest.mark.parametrize("bits", MEANS)
def test_what_every_token_reads_gets_more_bits_than_experts_at_the_same_mean(config, bits):
    specs = [layer.experts for layer in config.layer_specs]
    routed = sum(spec.routing.experts * spec.expert.weights for spec in specs)
    rest = config.block_weights - sum(spec.routing.picks * spec.expert.weights for spec in specs)
    others, experts = config.split_bits(bits)
    assert np.average([others, experts], weights=[rest, routed]) == pytest.approx(bits)
    assert 2 - 1e-9 <= experts <= others + 1e-9 <= 8 + 1e-9
    if bits in (2, 8):
        assert (others, experts) == pytest.approx((bits, bits))
    elif bits < 5:
        assert others > experts + 0.5


def test_without_experts_or_quantizing_nothing_is_split():
    assert DENSE.split_bits(3.1) == DENSE.split_bits(3.1, published=True) == (3.1, 3.1)
    assert MIXTURES[0].split_bits(16) == (16, 16)


def test_published_experts_count_as_kept_from_their_own_bits_up():
    config, fewer = MIXTURES[0], PUBLISHED_BITS - 0.01
    assert config.split_bits(fewer, published=True) == config.split_bits(fewer)
    for bits in (PUBLISHED_BITS, 8):
        assert config.split_bits(bits, True) == (config.split_bits(bits)[0], PUBLISHED_BITS)
