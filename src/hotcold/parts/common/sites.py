"""A site on a backend, which skips the rows of small inputs."""

from collections.abc import Iterable
from typing import NamedTuple

from hotcold.parts.common.batch import Batch
from hotcold.parts.common.operators import Array, Backend, Handle
from hotcold.parts.common.specs import SiteSpec
from hotcold.parts.common.weights import Cutoff, LayerWeights, Norm


class LoadedSite(NamedTuple):
    backend: Backend
    handle: Handle
    cutoff: Cutoff

    def project(self, x: Array, batch: Batch, add_to: Array | None = None) -> Array:
        return self.backend.project(self.handle, x, self.cutoff, batch.sparse, add_to)

    def normed_input(self, x: Array, batch: Batch, norm: Norm, eps: float) -> Array:
        return self.backend.norm_for(self.handle, self.cutoff, batch.sparse, x, norm, eps)


def load_sites(
    backend: Backend, weights: LayerWeights, specs: Iterable[SiteSpec], setting: float
) -> list[LoadedSite]:
    return [
        LoadedSite(backend, backend.load_site(weights.sites[s.name]), weights.cutoff(s, setting))
        for s in specs
    ]
