"""The profiler: what the source model feeds each site, and how often each neuron fires."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from hotcold.backends.reference import ReferenceBackend
from hotcold.checkpoint.protocol import SourceModel
from hotcold.formats.weights import SETTINGS, Cutoff, LayerWeights, Predictor, Site
from hotcold.model.batch import Batch
from hotcold.model.ffns import Ffn
from hotcold.model.ffns.neuron import LoadedPredictor
from hotcold.model.layer import Layer
from hotcold.offline.profiling.layerwise import States

RESIDUAL = "residual"  # before the FFN's norm: recorded like a site's input
_SCORED_TOKENS = 1024  # enough for a quantile over all channels


@dataclass(frozen=True)
class Recording:
    """One layer's pass over some windows."""

    inputs: dict[str, np.ndarray]  # (tokens, channels), by site
    counts: np.ndarray  # (neurons,): the tokens for which each one fired
    windows: np.ndarray  # (tokens,): the window that each is in
    # (tokens,) bool: all but a sequence's first token, which has huge activations. Its rows need
    # 8 bits, but it is never generated, so it has no say in the selectors.
    later: np.ndarray


@dataclass(frozen=True)
class SiteProfile:
    centre: np.ndarray  # (inputs,): each channel's median
    norms: np.ndarray  # (inputs,): the length of each channel's row
    importance: np.ndarray  # (inputs,): mean((x - centre)^2) * norm^2
    scores: np.ndarray  # a sorted sample of abs(x - centre) * norm


class _Recorder(ReferenceBackend):
    """A backend, and a wrapper of the FFN, that keep copies of their inputs."""

    ffn: Ffn

    def __init__(
        self, source: LayerWeights, wanted: Collection[str], tokens: int, mask: Predictor | None
    ) -> None:
        super().__init__()
        self._mask = mask and LoadedPredictor(ReferenceBackend(), mask, float(SETTINGS[1]))
        self._ruled_out: np.ndarray | None = None
        self._names = {site: name for name, site in source.sites.items()}
        self._filled, self._tokens = dict.fromkeys(wanted, 0), tokens
        self.inputs: dict[str, np.ndarray] = {}

    def project(
        self,
        site: Site,
        x: np.ndarray,
        cutoff: Cutoff,
        sparse: np.ndarray,
        add_to: np.ndarray | None = None,
    ) -> np.ndarray:
        if self._ruled_out is not None and self._names[site] == "down":
            x = x * ~self._ruled_out
        self._keep(self._names[site], x)
        return super().project(site, x, cutoff, sparse, add_to)

    def run(
        self, x: np.ndarray, residual: np.ndarray, batch: Batch, add_to: np.ndarray | None
    ) -> np.ndarray:
        self._keep(RESIDUAL, residual)
        if self._mask:
            self._ruled_out = self._mask.rules_out(x, residual, batch.sparse)
        return np.asarray(self.ffn.run(x, residual, batch, add_to))

    def _keep(self, name: str, x: np.ndarray) -> None:
        if (first := self._filled.get(name)) is None:
            return
        if not first:
            self.inputs[name] = np.empty((self._tokens, x.shape[1]), np.float32)
        self.inputs[name][first : first + len(x)] = x
        self._filled[name] += len(x)


def record(
    model: SourceModel, index: int, source: LayerWeights, states: States, wanted: Collection[str]
) -> Recording:
    """Advances `states` through the layer, keeping the inputs that are `wanted`."""
    config = model.config
    mask = model.predictor(index) if config.masked else None  # part of the model as trained
    recorder = _Recorder(source, wanted, len(states.hidden), mask)
    layer = Layer(recorder, config, index, source)
    recorder.ffn, layer.ffn = layer.ffn, recorder
    layer.tally.counting, layer.tally.firings = True, np.zeros(config.ffn_width, np.int64)
    states.advance(layer)
    del recorder.ffn  # a cycle, which would keep the layer's weights alive
    windows = np.repeat(np.arange(len(states.windows)), np.diff(states.offsets))
    counts = layer.tally.firings.astype(np.float32)
    return Recording(recorder.inputs, counts, windows, states.positions > 0)


def profile_site(
    site: Site, x: np.ndarray, later: np.ndarray | None = None, centre: np.ndarray | None = None
) -> SiteProfile:
    rows, centre = site.rows.decode(), medians(x) if centre is None else centre
    norms = np.sqrt(np.einsum("rc,rc->r", rows, rows))
    parts = (x[first : first + 256] - centre for first in range(0, len(x), 256))
    squares = sum(np.einsum("tr,tr->r", part, part) for part in parts)
    tokens = np.arange(len(x)) if later is None else np.flatnonzero(later)
    sample = x[tokens[:: max(1, len(tokens) // _SCORED_TOKENS)]]
    scores = np.sort(np.abs(sample - centre) * norms, axis=None)
    return SiteProfile(centre, norms, squares / len(x) * norms**2, scores)


def medians(x: np.ndarray, step: int = 64) -> np.ndarray:
    """Sorting narrow transposed strips is several times faster than np.median down columns."""
    strips = (x[:, first : first + step].T.copy() for first in range(0, x.shape[1], step))
    return np.concatenate([np.sort(strip)[:, len(x) // 2].copy() for strip in strips])
