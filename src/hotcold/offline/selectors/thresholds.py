"""Input thresholds, after TEAL, with WINA's row norms and SCAP's centring."""

import numpy as np

from hotcold.config import SITES, ModelConfig
from hotcold.formats.weights import SETTINGS, Site
from hotcold.offline.profiling.profile import SiteProfile

# A site's odds of skipping a row, relative to the others'. The inputs of `out` and `down` are
# peaked at zero, and dropping their small values costs far less KL.
_ODDS = {"qkv": 1.0, "out": 2.5, "gate_up": 1.0, "down": 2.5}
# Without its low 4 bits a row is off by about an eighth, so an input this many times the threshold
# loses as much for the bytes saved as one at the threshold does by being skipped.
_FINE = 8


def site_shares(config: ModelConfig) -> dict[str, np.ndarray]:
    """The share of each site's rows to skip, for each share of the layer in SETTINGS, in a
    model that was not surveyed."""
    base = np.linspace(0, 1, 1001)
    shares = {site: odds * base / (1 - base + odds * base) for site, odds in _ODDS.items()}
    layer = sum(shares[site] * np.prod(config.site_shape(site)) for site in SITES)
    return {s: np.interp(SETTINGS, layer / config.layer_weights, shares[s]) for s in SITES}


def fit_thresholds(
    config: ModelConfig, site: str, profile: SiteProfile, shares: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """For each of SETTINGS, the site's threshold and the share of its rows that it skips."""
    shares, scores = site_shares(config)[site] if shares is None else shares, profile.scores
    thresholds = np.maximum(scores[(shares * len(scores)).astype(int)], np.finfo(np.float32).tiny)
    if site == "down" and config.rectified:  # its zeros go first, and all at once
        shares = np.where(shares > 0, np.maximum(shares, np.mean(scores == 0)), 0)
    return np.where(shares > 0, thresholds, 0).astype(np.float32), shares


def fit_fine(site: Site, x: np.ndarray) -> np.ndarray:
    """`Site.fine`, for a site with thresholds and 8-bit rows. x is a sample of its inputs."""
    wide = slice(site.rows.wide)
    scores = np.abs(x[:, site.order[wide]] - site.centre[wide]) * site.norms[wide]
    thresholds = _FINE * site.thresholds
    below = np.searchsorted(np.sort(scores, axis=None), thresholds) / scores.size
    return np.array([thresholds, 1 - below], np.float32)
