"""Input thresholds on the attention of a model that came with predictors, fitted in a short pass.

They are what `prepare --calibrate` would add, without its float pass or its measured quality.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from hotcold.backends.cpu import CpuBackend, CpuSite
from hotcold.formats.packed import PackedFile
from hotcold.model.layer import Layer
from hotcold.offline.profiling.layerwise import States
from hotcold.offline.profiling.profile import profile_site, sorted_scores
from hotcold.offline.quantizing.quantize import centre_site
from hotcold.offline.text.corpus import Window
from hotcold.parts.common.weights import SETTINGS, Cutoff, LayerWeights, Site
from hotcold.rows.plain import Plain

ATTENTION = "qkv", "out"  # in the order of the part's sites


class WatchedBackend(CpuBackend):
    """Counts what sparse tokens skip in some layers' attention, or keeps its inputs."""

    def __init__(self, threads: int, keep_inputs: bool = False) -> None:
        super().__init__(threads)
        self._keep_inputs = keep_inputs
        self.watch([])

    def watch(self, layers: Sequence[Layer]) -> None:
        self._names = {
            id(site.handle): name
            for layer in layers
            for name, site in zip(ATTENTION, layer.parts[0].sites, strict=True)
        }
        self._skipped, self._weights = Counter(), Counter()
        self.inputs: dict[str, list[np.ndarray]] = defaultdict(list)

    def project(
        self,
        site: CpuSite,
        x: np.ndarray,
        cutoff: Cutoff,
        sparse: np.ndarray,
        add_to: np.ndarray | None = None,
    ) -> np.ndarray:
        before = self.weights_skipped
        out = super().project(site, x, cutoff, sparse, add_to)
        if name := self._names.get(id(site)):
            self._skipped[name] += self.weights_skipped - before
            self._weights[name] += np.count_nonzero(sparse) * x.shape[1] * out.shape[1]
            if self._keep_inputs:
                self.inputs[name].append(x.copy())
        return out

    def rows_skipped(self) -> dict[str, float]:
        return {name: self._skipped[name] / self._weights[name] for name in ATTENTION}


class Thresholded(PackedFile):
    """The file's own rows. Whenever its predictors are on, `share` of attention's are skipped."""

    def __init__(self, path: Path, windows: Sequence[Window], share: float, threads: int) -> None:
        super().__init__(path, check=False)
        backend, self._layers = WatchedBackend(threads, keep_inputs=True), []
        states = States(self.config, self.outer(), windows)
        for index, weights in enumerate(super().layers()):
            layer = Layer(backend, self.config, index, weights)
            backend.watch([layer])
            states.advance(layer)
            fitted = {
                name: _fit(weights.sites[name], np.concatenate(x), states.positions > 0, share)
                for name, x in backend.inputs.items()
            }
            self._layers.append(replace(weights, sites={**weights.sites, **fitted}))

    def layers(self) -> Iterator[LayerWeights]:
        return iter(self._layers)


def _fit(site: Site, x: np.ndarray, later: np.ndarray, share: float) -> Site:
    decoded = replace(site, rows=Plain(site.rows.decode()))
    profile = profile_site(decoded, x)
    scores = sorted_scores(profile, x, later)
    threshold = scores[int(share * len(scores))]
    thresholds = np.where(SETTINGS > 0, threshold, 0).astype(np.float32)
    return replace(centre_site(site, decoded, profile), thresholds=thresholds)
