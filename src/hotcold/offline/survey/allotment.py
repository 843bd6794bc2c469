"""Shares skipping and 8-bit rows among all sites, so that a byte costs the same KL at each."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hotcold.config import ModelConfig
from hotcold.formats.manifest import Recipe
from hotcold.offline.quantizing.widths import MIXED_EIGHT_BIT_SHARE
from hotcold.offline.selectors.thresholds import site_shares
from hotcold.offline.survey.sensitivity import QUANTILES, Survey
from hotcold.parts.common.weights import SETTINGS
from hotcold.rows.base import GROUP
from hotcold.rows.encode import Widths

LEADING_BITS = 4.25  # the rows that have 8 bits at this size are seldom read without the low 4
# The most odds of skipping a row, over the whole model's: a site may matter more to other text.
_MOST_NORMED_ODDS, _MOST_INNER_ODDS = 3, 8
# The most that a site skips after a norm, unless it would skip more without a survey. A token that
# keeps almost nothing there is taken for an attention sink, and runs dense.
_MOST_NORMED_SHARE = 0.8


class Allotment(NamedTuple):
    """One site's."""

    sizes: np.ndarray  # (outputs,): of each column's rounding error
    importance: np.ndarray  # (inputs,)
    widths: Widths
    leading: int  # the number of 8-bit rows at LEADING_BITS
    shares: np.ndarray  # of its rows, to skip at each of SETTINGS


def allot(config: ModelConfig, sites: Survey, recipe: Recipe) -> dict[tuple[int, str], Allotment]:
    if not sites:
        return {}
    lengths = [config.layer_specs[index].site(name).outputs for index, name in sites]
    rounding = [site.rounding for site in sites.values()]
    widths = share_widths(rounding, lengths, recipe)
    leading = share_eight_bits(rounding, lengths, LEADING_BITS)
    skipping = np.array([site.skipping for site in sites.values()])
    shares = share_skipping(config, list(sites), skipping)
    return {
        key: Allotment(site.sizes, site.rounding, widths[i], leading[i], shares[i])
        for i, (key, site) in enumerate(sites.items())
    }


def share_widths(
    costs: Sequence[np.ndarray], lengths: Sequence[int], recipe: Recipe
) -> list[Widths]:
    """Each site's, from what each of its rows costs with 4 bits."""
    if recipe.weights != "mixed":
        return [Widths(eight) for eight in share_eight_bits(costs, lengths, min(recipe.bits, 8))]
    # Asked for 4 + 4s bits, `share_eight_bits` picks the costliest share s of all weights.
    eights = share_eight_bits(costs, lengths, 4 + 4 * MIXED_EIGHT_BIT_SHARE)
    eight_share = np.dot(eights, lengths) / np.dot([len(rows) for rows in costs], lengths)
    over_five = share_eight_bits(
        costs, lengths, 4 + 4 * max(recipe.bits - 5 - 2 * eight_share, 0.01)
    )
    return [
        Widths(eight, max(0, finer - eight), len(rows) - max(finer, eight))
        for rows, eight, finer in zip(costs, eights, over_five, strict=True)
    ]


def share_eight_bits(costs: Sequence[np.ndarray], lengths: Sequence[int], bits: float) -> list[int]:
    """How many rows of each site get 8 bits, from what each row costs with 4.

    They come in whole groups, and above 4 bits every site has one.
    """
    if bits in (4, 8):
        return [len(rows) if bits == 8 else 0 for rows in costs]
    groups = []  # (gain for each weight, site, rows)
    for site, (rows, length) in enumerate(zip(costs, lengths, strict=True)):
        parts = np.split(np.sort(rows)[::-1], range(GROUP, len(rows), GROUP))
        gains = [np.inf, *(part.mean() / length for part in parts[1:])]
        groups += [(gain, site, len(part)) for gain, part in zip(gains, parts, strict=True)]
    eights, left = [0] * len(costs), (bits - 4) / 4 * np.dot([*map(len, costs)], lengths)
    for gain, site, count in sorted(groups, key=lambda group: -group[0]):
        if gain < np.inf and 2 * left < count * lengths[site]:
            break
        eights[site] += count
        left -= count * lengths[site]
    return eights


def share_skipping(
    config: ModelConfig, sites: Sequence[tuple[int, str]], costs: np.ndarray
) -> np.ndarray:
    """(sites, SETTINGS): shares that add up to each setting. `costs` is (sites, QUANTILES)."""
    specs = [config.layer_specs[index].site(name) for index, name in sites]
    counts, lengths = np.array([(spec.inputs, spec.outputs) for spec in specs]).T
    prices = costs[:, 1:] / lengths[:, None]
    # Steps in the order of their prices. Free ones, such as a ReLU's zeros, go side by side.
    ranks = np.argsort(prices.T, axis=None, kind="stable").argsort().reshape(prices.T.shape).T + 1
    steps = np.linspace(0, ranks.size, 1000)
    shares = np.array([np.interp(steps, [0, *row], QUANTILES) for row in ranks])
    weights = counts * lengths / (counts @ lengths)
    normed = np.array([[spec.normed] for spec in specs])
    odds = np.where(normed, _MOST_NORMED_ODDS, _MOST_INNER_ODDS)
    unsurveyed = [site_shares(config.layer_specs[index])[name] for index, name in sites]
    caps = np.minimum(
        odds * SETTINGS / (1 - SETTINGS + odds * SETTINGS),
        np.where(normed, np.maximum(_MOST_NORMED_SHARE, unsurveyed), 1),
    )
    result = np.zeros((len(sites), len(SETTINGS)))
    for index, setting in enumerate(SETTINGS):
        capped = np.minimum(shares, caps[:, index, None])
        totals = weights @ capped
        result[:, index] = [np.interp(setting, totals, row) for row in capped]
    return result
