"""Chooses the sparsity level of `auto`, from each level's KL and the time that it should save."""

import math
from collections.abc import Sequence

import numpy as np

from hotcold.formats.manifest import AUTO_KL, Manifest, Quality
from hotcold.offline.selectors.thresholds import site_shares
from hotcold.parts.common.layer import LayerSpec
from hotcold.parts.common.weights import SETTINGS, LayerWeights, OuterWeights, Site
from hotcold.placement.demand import Read, head_reads, site_read
from hotcold.placement.steps import FIXED, Matrices

LEAST_SAVING = 0.05  # of a token's time: for less, skipping is not worth any KL
# What `auto` may add to the KL of a file of trellis rows, in units of its dense KL. Both follow how
# sensitive the model is, as the KL of any other quantization does.
ALLOWANCE = 0.3
MOST_ALLOWANCE = 0.012  # nats: a file of few bits has little quality to spare


class TokenTime:
    """A generated token's time at each of SETTINGS, added up as the layers are packed."""

    def __init__(self) -> None:
        self.seconds = np.zeros(len(SETTINGS))

    def add_layer(self, spec: LayerSpec, layer: LayerWeights) -> None:
        usual = site_shares(spec)
        self.seconds += _seconds([Read("dot", rows) for rows in layer.matrices.values()])
        for name, site in layer.sites.items():
            self.add_site(site, usual[name] if site.shares is None else site.shares)
        if spec.experts and layer.experts:
            for picked, site in zip(spec.experts.picked_sites, layer.experts.each[0], strict=True):
                self.add_site(site, usual[picked.name], spec.experts.routing.picks)

    def add_site(self, site: Site, skipped: np.ndarray, picks: int = 1) -> None:
        """`skipped` is the share of its rows at each setting."""
        for index, setting in enumerate(SETTINGS):
            read = site_read(site, setting, chance=1 - skipped[index])
            self.seconds[index] += _seconds([read._replace(times=picks, copies=picks)])

    def add_head(self, outer: OuterWeights) -> None:
        self.seconds += _seconds(head_reads(outer))

    def saving(self, setting: float) -> float:
        """As a share of a dense token's time."""
        return float(1 - np.interp(setting, SETTINGS, self.seconds) / self.seconds[0])


def _seconds(reads: Sequence[Read]) -> float:
    return Matrices(reads, FIXED).seconds(sparse=1)


def interpolates(manifest: Manifest) -> bool:
    """Whether `auto` may lie between the measured levels, which can then be few."""
    return manifest.recipe.weights == "trellis" and not manifest.config.routed


def choose_level(manifest: Manifest, time: TokenTime) -> float:
    """For a model that skips by input thresholds alone."""
    dense, allowance = manifest.levels[0].kl, AUTO_KL
    if manifest.recipe.weights == "trellis":
        allowance = min(MOST_ALLOWANCE, ALLOWANCE * max(dense, 0))  # rounding can leave it below
    levels, most = manifest.levels, dense + allowance
    last = max(index for index, level in enumerate(levels) if level.kl <= most)
    sparsity, setting = levels[last].sparsity, levels[last].setting
    if interpolates(manifest) and levels[last + 1 :]:
        sparsity, setting = _between(levels[last], levels[last + 1], most)
    return sparsity if time.saving(setting) >= LEAST_SAVING else 0.0


def _between(low: Quality, high: Quality, kl: float) -> tuple[float, float]:
    """The sparsity, in whole hundredths, and the setting at which a straight line reaches `kl`.

    KL curves upwards with the level, so the true one there is lower.
    """
    reached = np.interp(kl, (low.kl, high.kl), (low.sparsity, high.sparsity))
    sparsity = max(low.sparsity, math.floor(100 * reached) / 100)
    setting = np.interp(sparsity, (low.sparsity, high.sparsity), (low.setting, high.setting))
    return sparsity, float(setting)
