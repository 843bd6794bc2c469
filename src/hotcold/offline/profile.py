"""What the source model feeds each site on the calibration text."""

from dataclasses import dataclass

import numpy as np

from hotcold.backends.reference import ReferenceBackend
from hotcold.config import SITES, ModelConfig
from hotcold.formats.weights import Cutoff, LayerWeights, Site
from hotcold.model.transformer import Layer
from hotcold.offline.layerwise import States

_SCORED_TOKENS = 1024  # enough for a quantile over all channels


@dataclass(frozen=True)
class SiteProfile:
    centre: np.ndarray  # (inputs,): each channel's median
    norms: np.ndarray  # (inputs,): the length of each channel's row
    importance: np.ndarray  # (inputs,): mean((x - centre)^2) * norm^2
    scores: np.ndarray  # a sorted sample of abs(x - centre) * norm


class _Recorder(ReferenceBackend):
    def __init__(self) -> None:
        self.inputs: dict[Site, list[np.ndarray]] = {}

    def project(
        self,
        site: Site,
        x: np.ndarray,
        cutoff: Cutoff,
        sparse: np.ndarray,
        add_to: np.ndarray | None = None,
    ) -> np.ndarray:
        self.inputs.setdefault(site, []).append(x)
        return super().project(site, x, cutoff, sparse, add_to)


def profile_layer(
    config: ModelConfig, index: int, source: LayerWeights, states: States
) -> dict[str, SiteProfile]:
    """Advances `states` through the layer."""
    recorder = _Recorder()
    states.advance(Layer(recorder, config, index, source))
    # A sequence's first token has huge activations. Its rows need 8 bits, but it is never
    # generated, so it has no say in the thresholds.
    later = np.delete(np.arange(len(states.hidden)), states.offsets[:-1])
    sample = later[:: max(1, len(later) // _SCORED_TOKENS)]
    profiles = {}
    for name in SITES:
        site = source.sites[name]
        x, rows = np.concatenate(recorder.inputs.pop(site)), site.rows.decode()
        centre = _medians(x)
        x -= centre
        norms = np.sqrt(np.einsum("rc,rc->r", rows, rows))
        importance = np.einsum("tr,tr->r", x, x) / len(x) * norms**2
        scores = np.sort(np.abs(x[sample]) * norms, axis=None)
        profiles[name] = SiteProfile(centre, norms, importance, scores)
    return profiles


def _medians(x: np.ndarray, step: int = 64) -> np.ndarray:
    """Sorting narrow transposed strips is several times faster than np.median down columns."""
    strips = (x[:, first : first + step].T.copy() for first in range(0, x.shape[1], step))
    return np.concatenate([np.sort(strip)[:, len(x) // 2].copy() for strip in strips])
