"""Calibrates and quantizes a layer's experts, holding one source expert at a time.

An expert is fitted to the tokens that picked it, each counted by the router's weight, and to a
few of the whole layer's. Those hardly matter to a hot expert. They are all that an expert has if
calibration never reached it, and they keep a rare one from fitting its few tokens alone.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hotcold.backends.reference import ReferenceBackend
from hotcold.formats.manifest import Recipe
from hotcold.offline.profiling.profile import ROUTED, Recording, centres, profile_site
from hotcold.offline.quantizing.quantize import centre_site, quantize_site
from hotcold.offline.selectors.thresholds import fit_fine, fit_thresholds, row_scores
from hotcold.parts.common.specs import ExpertsSpec
from hotcold.parts.common.weights import SETTINGS, Expert, Experts, Site

_POOLED = 64  # of the layer's tokens, which every expert is also fitted to
_MOST_OWN = {"quick": 448, "full": 8192}  # of an expert's own tokens, by effort
_SCORED = 4096  # of a layer's picks, which are enough for its thresholds


class _Sample(NamedTuple):
    """What meets one site of one expert."""

    x: np.ndarray  # (tokens, inputs)
    weights: np.ndarray  # (tokens, 1): the router's
    scored: np.ndarray  # the tokens that stand for this expert in its layer's thresholds
    rectified: bool = False  # whether x comes from a ReLU


class _Routed:
    """A layer's calibration tokens, and the experts that they picked."""

    def __init__(self, recordings: Sequence[Recording], most_own: int) -> None:
        self._x, self._experts, self._weights = (
            np.concatenate([seen.inputs.pop(name) for seen in recordings]) for name in ROUTED
        )
        later = np.concatenate([seen.later for seen in recordings])
        self._most_own, self._random = most_own, np.random.default_rng(0)
        self._pooled = self._random.permutation(np.flatnonzero(later))[:_POOLED]
        scored, picks = self._random.permutation(np.flatnonzero(later)), self._experts.shape[1]
        self._scored = np.isin(np.arange(len(later)), scored[: -(-_SCORED // picks)])
        self._first = ~later

    def sample(self, expert: int) -> _Sample:
        tokens, places = np.nonzero(self._experts == expert)
        # A sequence's first token has huge activations, whose rows need the most bits.
        needed = self._scored[tokens] | self._first[tokens]
        ranks = np.where(needed, 0, self._random.random(len(tokens)))
        kept = np.argsort(ranks)[: max(self._most_own, np.count_nonzero(needed))]
        tokens, places = tokens[kept], places[kept]
        # An expert that only just makes it into a token's picks is the last of them.
        weights = np.concatenate([self._weights[tokens, places], self._weights[self._pooled, -1]])
        x = self._x[np.concatenate([tokens, self._pooled])]
        return _Sample(x, weights[:, None], np.flatnonzero(self._scored[tokens]))


def pack_experts(
    spec: ExpertsSpec,
    source: Experts,
    recordings: Sequence[Recording],
    recipe: Recipe,
    shares: Mapping[str, np.ndarray],
) -> tuple[Experts, np.ndarray]:
    """And the number of weights that a token skips in them at each of SETTINGS.

    `shares` is the layer's `site_shares`, or empty for no thresholds.
    """
    routed, thresholded = _Routed(recordings, _MOST_OWN[recipe.effort]), bool(shares)
    firsts: list[tuple[Site, np.ndarray]] = []
    seconds: list[tuple[Site, np.ndarray]] = []
    for number in range(spec.routing.experts):
        (gate_up, down), sample = source.each[number], routed.sample(number)
        kept = source.stored[number] if source.stored and recipe.weights != "f16" else (None, None)
        firsts.append(_quantize(gate_up, kept[0], sample, recipe, thresholded))
        halves = sample.x @ gate_up.rows.decode() + gate_up.bias
        values = ReferenceBackend().activate_halves(halves, spec.expert)
        sample = sample._replace(x=values, rectified=spec.expert.rectified)
        seconds.append(_quantize(down, kept[1], sample, recipe, thresholded))

    skipped, by_site = np.zeros(len(SETTINGS)), []
    for site_spec, fitted in zip(spec.picked_sites, (firsts, seconds), strict=True):
        sites = [site for site, _ in fitted]
        if shares:
            rectified = spec.expert.rectified and not site_spec.normed
            sites, reached = _with_thresholds(fitted, shares[site_spec.name], rectified)
            skipped += reached * site_spec.weights
        by_site.append(sites)
    each = [Expert(gate_up, down) for gate_up, down in zip(*by_site, strict=True)]
    return Experts(each), skipped


def _quantize(
    source: Site, stored: Site | None, sample: _Sample, recipe: Recipe, thresholded: bool
) -> tuple[Site, np.ndarray]:
    """And the sample's scored inputs, moved towards the centre by their weights: a site without a
    router gives those the scores that an expert gives to the real ones."""
    centre = centres(sample.x, sample.rectified)
    weighted = centre + (sample.x - centre) * sample.weights
    profile = profile_site(source, weighted, centre=centre)
    if stored:
        site = centre_site(stored, source, profile)
    else:
        site = quantize_site(source, profile, recipe, thresholded, inputs=[weighted])
    return site, weighted[sample.scored]


def _with_thresholds(
    fitted: Sequence[tuple[Site, np.ndarray]], shares: np.ndarray, rectified: bool
) -> tuple[list[Site], np.ndarray]:
    """One site of every expert, with thresholds that they share, and the shares that they skip."""
    reached = [(site, x) for site, x in fitted if len(x)]
    scores = np.sort(np.concatenate([row_scores(site, x) for site, x in reached]), axis=None)
    thresholds, shares = fit_thresholds(scores, shares, rectified)
    fine, stated = None, shares.astype(np.float32) if rectified else None
    if fitted[0][0].rows.refined:
        each = [fit_fine(replace(site, thresholds=thresholds), x) for site, x in reached]
        fine = np.average(each, axis=0, weights=[len(x) for _, x in reached]).astype(np.float32)
    sites = [replace(site, thresholds=thresholds, fine=fine, shares=stated) for site, _ in fitted]
    return sites, shares
