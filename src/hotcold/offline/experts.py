"""Calibrates and quantizes a layer's experts, holding only those that threads are working on.

An expert is fitted to the tokens that picked it, each counted by the router's weight, and to a
few of the whole layer's. Those hardly matter to a hot expert. They are all that an expert has if
calibration never reached it, and they keep a rare one from fitting its few tokens alone.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hotcold.backends.source import SourceBackend, each_expert
from hotcold.formats.manifest import Recipe
from hotcold.offline.profiling.profile import ROUTED, Recording, SiteProfile, centres, profile_site
from hotcold.offline.quantizing.quantize import centre_site, quantize_site, row_widths
from hotcold.offline.selectors.thresholds import fine_of_scores, fit_thresholds, row_scores
from hotcold.offline.spill import Spill
from hotcold.parts.common.specs import ExpertsSpec
from hotcold.parts.common.weights import SETTINGS, Expert, Experts, Site
from hotcold.rows.widths import BITS, Widths

POOLED = 64  # of the layer's tokens, which every expert is also fitted to
MOST_OWN = {"quick": 448, "full": 8192}  # of an expert's own tokens, by effort
_SAMPLED = 4  # of a layer's experts, which with a few more set the widths of all
SCORED = 4096  # of a layer's picks, which are enough for its thresholds


class _Sample(NamedTuple):
    """What meets one expert."""

    x: np.ndarray  # (tokens, inputs)
    weights: np.ndarray  # (tokens, 1): the router's
    scored: np.ndarray  # the tokens that stand for this expert in its layer's thresholds


class _Routed:
    """A layer's calibration tokens, and the experts that they picked."""

    def __init__(self, recordings: Sequence[Recording], most_own: int) -> None:
        self._x, self._experts, self._weights = (
            np.concatenate([seen.inputs.pop(name) for seen in recordings]) for name in ROUTED
        )
        later = np.concatenate([seen.later for seen in recordings])
        self._most_own, random = most_own, np.random.default_rng(0)
        self._pooled = random.permutation(np.flatnonzero(later))[:POOLED]
        scored, picks = random.permutation(np.flatnonzero(later)), self._experts.shape[1]
        self._scored = np.isin(np.arange(len(later)), scored[: -(-SCORED // picks)])
        self._first = ~later

    def picked_first(self) -> np.ndarray:
        """The experts that the sequences' first tokens pick most often, as many as one picks."""
        picks = self._experts[self._first]
        return np.argsort(-np.bincount(picks.ravel()), kind="stable")[: picks.shape[1]]

    def sample(self, expert: int) -> _Sample:
        tokens, places = np.nonzero(self._experts == expert)
        # A sequence's first token has huge activations, whose rows need the most bits.
        needed = self._scored[tokens] | self._first[tokens]
        ranks = np.where(needed, 0, np.random.default_rng(expert).random(len(tokens)))
        kept = np.argsort(ranks)[: max(self._most_own, np.count_nonzero(needed))]
        tokens, places = tokens[kept], places[kept]
        # An expert that only just makes it into a token's picks is the last of them.
        weights = np.concatenate([self._weights[tokens, places], self._weights[self._pooled, -1]])
        x = self._x[np.concatenate([tokens, self._pooled])]
        return _Sample(x, weights[:, None], np.flatnonzero(self._scored[tokens]))


class _Fitted(NamedTuple):
    """One site of one expert, and what meets it."""

    source: Site
    profile: SiteProfile
    # The sample's inputs, moved towards the centre by their weights: a site without a router gives
    # those the scores that an expert gives to the real ones.
    weighted: np.ndarray
    scored: np.ndarray


def pack_experts(
    spec: ExpertsSpec,
    source: Experts,
    recordings: Sequence[Recording],
    recipe: Recipe,
    shares: Mapping[str, np.ndarray],
    spill: Spill,
) -> tuple[Experts, np.ndarray]:
    """And the number of weights that a token skips in them at each of SETTINGS.

    `shares` is the layer's `site_shares`, or empty for no thresholds.
    """
    routed = _Routed(recordings, MOST_OWN[recipe.effort])
    widths = () if source.stored else _shared_widths(spec, source, routed, recipe)

    def pack(number: int) -> tuple[Expert, list[np.ndarray]]:
        """And for each site, its scored tokens' `row_scores`."""
        stored, sites, scores = source.stored[number] if source.stored else None, [], []
        for index, fit in enumerate(_fit(spec, source.each[number], routed.sample(number))):
            if stored:
                site = centre_site(stored[index], fit.source, fit.profile)
            else:
                site = quantize_site(
                    fit.source,
                    fit.profile,
                    recipe,
                    thresholded=bool(shares),
                    widths=widths[index],
                    inputs=[fit.weighted],
                )
            sites.append(site)
            scores.append(row_scores(site, fit.weighted[fit.scored]))
        return Expert(*sites), scores

    by_expert = []
    for expert, scores in each_expert(spec.expert, pack, range(spec.routing.experts)):
        spill.add(expert)
        by_expert.append(scores)

    skipped, selectors = np.zeros(len(SETTINGS)), {}
    for index, (name, picked) in enumerate(zip(Expert._fields, spec.picked_sites, strict=True)):
        site = expert[index]  # any expert's will do
        if shares:
            pooled = np.concatenate([scores[index] for scores in by_expert])
            rectified = spec.expert.rectified and not picked.normed
            site, reached = _with_thresholds(site, pooled, shares[picked.name], rectified)
            skipped += reached * picked.weights
        selectors[name] = {"thresholds": site.thresholds, "fine": site.fine, "shares": site.shares}
    return Experts(spill.experts(selectors)), skipped


def _fit(spec: ExpertsSpec, expert: Expert, sample: _Sample) -> Iterator[_Fitted]:
    """Its gate_up, and then its down."""
    ops = SourceBackend()
    values = ops.activate_halves(ops.outputs(expert.gate_up, sample.x), spec.expert)
    for site, x, rectified in zip(
        expert, (sample.x, values), (False, spec.expert.rectified), strict=True
    ):
        centre = centres(x, rectified)
        weighted = centre + (x - centre) * sample.weights
        yield _Fitted(site, profile_site(site, weighted, centre=centre), weighted, sample.scored)


def _shared_widths(
    spec: ExpertsSpec, source: Experts, routed: _Routed, recipe: Recipe
) -> list[Widths]:
    """For gate_up and for down. A layer's experts have one layout, so a few stand for all: those
    that a sequence's first token picks, whose huge inputs need the most bits, and some others."""
    if recipe.bits >= BITS[0]:  # no width is left to choose
        return [Widths.alike(site.inputs, BITS[0]) for site in spec.expert.sites]
    count = spec.routing.experts
    numbers = np.union1d(routed.picked_first(), np.arange(0, count, -(-count // _SAMPLED)))

    def importances(number: int) -> list[np.ndarray]:
        fits = _fit(spec, source.each[number], routed.sample(number))
        return [np.sort(fit.profile.importance) * len(fit.weighted) for fit in fits]

    by_site = zip(*each_expert(spec.expert, importances, numbers.tolist()), strict=True)
    return [row_widths(np.sum(each, axis=0, dtype=float), recipe) for each in by_site]


def _with_thresholds(
    site: Site, scores: np.ndarray, shares: np.ndarray, rectified: bool
) -> tuple[Site, np.ndarray]:
    """One expert's site with the thresholds that all share, and the shares that these skip.

    `scores`, (picks, rows), are those of all experts.
    """
    thresholds, shares = fit_thresholds(np.sort(scores, axis=None), shares, rectified)
    refined, stated = site.rows.refined, shares.astype(np.float32) if rectified else None
    fine = fine_of_scores(thresholds, scores[:, :refined]) if refined else None
    return replace(site, thresholds=thresholds, fine=fine, shares=stated), shares
