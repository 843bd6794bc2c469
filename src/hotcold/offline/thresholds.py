"""Input thresholds, after TEAL, with WINA's row norms and SCAP's centring."""

from collections.abc import Mapping

import numpy as np

from hotcold.config import SITES, ModelConfig
from hotcold.formats.weights import SETTINGS
from hotcold.offline.profile import SiteProfile

# A site's odds of skipping a row, relative to the others'. The inputs of `out` and `down` are
# peaked at zero, and dropping their small values costs far less KL.
_ODDS = {"qkv": 1.0, "out": 2.5, "gate_up": 1.0, "down": 2.5}


def site_shares(config: ModelConfig) -> dict[str, np.ndarray]:
    """The share of each site's rows to skip, for each share of the layer in SETTINGS."""
    base = np.linspace(0, 1, 1001)
    shares = {site: odds * base / (1 - base + odds * base) for site, odds in _ODDS.items()}
    layer = sum(shares[site] * np.prod(config.site_shape(site)) for site in SITES)
    return {s: np.interp(SETTINGS, layer / config.layer_weights, shares[s]) for s in SITES}


def fit_thresholds(
    config: ModelConfig, profiles: Mapping[str, SiteProfile]
) -> dict[str, np.ndarray]:
    thresholds = {}
    for site, shares in site_shares(config).items():
        scores = profiles[site].scores
        thresholds[site] = np.where(shares > 0, scores[(shares * len(scores)).astype(int)], 0)
    return thresholds
