"""Chooses the sparsity level of `auto`, from each level's KL and the time that it should save."""

import math

import numpy as np

from hotcold.formats.manifest import AUTO_KL, Manifest, Quality
from hotcold.offline.selectors.thresholds import site_shares
from hotcold.parts.common.layer import LayerSpec
from hotcold.parts.common.specs import ExpertsSpec
from hotcold.parts.common.weights import SETTINGS, LayerWeights, OuterWeights, Site

LEAST_SAVING = 0.05  # of a token's time: for less, skipping is not worth any KL
# What `auto` may add to the KL of a file of mixed rows, in units of its dense KL. Both follow how
# sensitive the model is, as the KL of any other quantization does.
MIXED_ALLOWANCE = 0.75
# Times, as the bytes that could be read in them. They are constants, and not timings, so that a
# model gets the same level on every machine.
_GAP = 1500  # to start reading again after a skipped row, which the prefetcher did not foresee
_SITE = 300_000  # what a site costs whatever it reads


class TokenTime:
    """Predicts a generated token's time on a CPU at each of SETTINGS, from the rows' lengths."""

    def __init__(self) -> None:
        self._bytes = np.zeros(len(SETTINGS))

    def add_layer(self, spec: LayerSpec, layer: LayerWeights) -> None:
        unsurveyed = site_shares(spec)
        for name, site in layer.sites.items():
            self.add_site(site, unsurveyed[name] if site.shares is None else site.shares)
        if isinstance(spec.ffn, ExpertsSpec) and layer.experts:
            for picked, site in zip(spec.ffn.picked_sites, layer.experts.each[0], strict=True):
                self.add_site(site, unsurveyed[picked.name], spec.ffn.routing.picks)

    def add_site(self, site: Site, skipped: np.ndarray, copies: int = 1) -> None:
        """`skipped` is the share of its rows at each setting. Picked experts are `copies` of a
        site, which run together."""
        rows, read = site.rows, 1 - skipped
        low = rows.low_bytes().sum()
        reaching = read if site.fine is None else np.minimum(site.fine[1], read)
        gaps = rows.count * read * skipped
        self._bytes += copies * ((rows.nbytes - low) * read + low * reaching + _GAP * gaps) + _SITE

    def add_head(self, outer: OuterWeights) -> None:
        whole = sparse = outer.head.nbytes
        if outer.sketch:  # the high 4 bits, and some rows whole
            sparse = whole // 2 + outer.sketch.rescored * (outer.head.length + _GAP)
        self._bytes += np.where(SETTINGS > 0, sparse, whole)

    def saving(self, setting: float) -> float:
        """As a share of a dense token's time."""
        return float(1 - np.interp(setting, SETTINGS, self._bytes) / self._bytes[0])


def choose_level(manifest: Manifest, time: TokenTime) -> float:
    """For a model that skips by input thresholds alone."""
    dense, allowance = manifest.levels[0].kl, AUTO_KL
    if manifest.recipe.weights == "mixed":
        allowance = min(allowance, MIXED_ALLOWANCE * dense)
    levels, most = manifest.levels, dense + allowance
    last = max(index for index, level in enumerate(levels) if level.kl <= most)
    sparsity, setting = levels[last].sparsity, levels[last].setting
    if manifest.recipe.weights == "mixed" and not manifest.config.mixture and levels[last + 1 :]:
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
