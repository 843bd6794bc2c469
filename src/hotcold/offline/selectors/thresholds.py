"""Input thresholds, after TEAL, with WINA's row norms and SCAP's centring."""

import numpy as np

from hotcold.parts.common.layer import LayerSpec
from hotcold.parts.common.weights import SETTINGS, Site

# The odds of skipping a row at a site that does not follow a norm, relative to the others'. Its
# inputs are peaked at zero, and dropping their small values costs far less KL.
_INNER_ODDS = 2.5
# Those of an expert's sites, over those of like sites in its layer. Each is one of several that
# add up, and the lightest lose the most rows.
_EXPERT_ODDS = 1.5
# With only its high 4 bits a row is off by about an eighth. So an input this many times the
# threshold loses about as much for the bytes saved as one at the threshold does by being skipped.
_FINE = 8


def site_shares(layer: LayerSpec) -> dict[str, np.ndarray]:
    """The share of each site's rows to skip, for each share of the layer in SETTINGS.

    Routed experts' sites are named as in `picked_sites`.
    """
    base = np.linspace(0, 1, 1001)
    picked = layer.experts.picked_sites if layer.experts else ()
    shares, whole = {}, np.zeros(len(base))
    for site in (*layer.sites, *picked):
        odds = (1 if site.normed else _INNER_ODDS) * (_EXPERT_ODDS if site in picked else 1)
        shares[site.name] = odds * base / (1 - base + odds * base)
        whole += shares[site.name] * site.weights / layer.weights
    return {name: np.interp(SETTINGS, whole, share) for name, share in shares.items()}


def fit_thresholds(
    scores: np.ndarray, shares: np.ndarray, rectified: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """For each of `shares`, the site's threshold and the share of its rows that it does skip.

    `scores` is a sorted sample. `rectified` says that the inputs come from a ReLU, whose zeros go
    at every setting, 0 included.
    """
    quantiles = np.where(shares > 0, scores[(shares * len(scores)).astype(int)], 0)
    thresholds = np.maximum(quantiles, np.finfo(np.float32).tiny)
    if rectified:
        shares = np.maximum(shares, np.mean(scores == 0))
    return np.where(shares > 0, thresholds, 0).astype(np.float32), shares


def row_scores(site: Site, x: np.ndarray) -> np.ndarray:
    """(tokens, rows): what the site's thresholds apply to."""
    return np.asarray(np.abs(x[:, site.order] - site.centre) * site.norms)


def fit_fine(site: Site, x: np.ndarray) -> np.ndarray:
    """`Site.fine`, from some inputs of a site with thresholds and rows that have low bits."""
    return fine_of_scores(site.thresholds, row_scores(site, x)[:, : site.rows.refined])


def fine_of_scores(thresholds: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """The same from a site's thresholds, and a sample of the scores of those rows."""
    fine = _FINE * thresholds
    below = np.searchsorted(np.sort(scores, axis=None), fine) / scores.size
    return np.array([fine, 1 - below], np.float32)
