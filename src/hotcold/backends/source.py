"""Runs a source's own float matrices, with the native kernels for all that lies between them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from hotcold.backends.cpu import CpuBackend
from hotcold.backends.reference import ReferenceBackend
from hotcold.parts.common.operators import Handle, Picks
from hotcold.parts.common.specs import NeuronSpec, Routing
from hotcold.parts.common.weights import Cutoff, Expert, Router, Site
from hotcold.parts.latent_attention import LatentAttentionSpec
from hotcold.rows.base import Rows
from hotcold.rows.encode import exact_rows
from hotcold.system.workers import in_threads, thread_share

R = TypeVar("R")
# Weights. A thread holds a smaller expert by itself, and all threads share a larger one.
SMALL_EXPERT = 1 << 23
_LEAST_INPUTS = 512  # with fewer, rounding to integers has too little time to save for its error


def each_expert(spec: NeuronSpec, work: Callable[[int], R], numbers: Iterable[int]) -> Iterator[R]:
    """Like `map`, for work that reads an expert of the source."""
    return in_threads(work, numbers) if spec.weights <= SMALL_EXPERT else map(work, numbers)


class SourceBackend(CpuBackend):
    """For sites in `Plain` rows, in the inputs' order and with no centre. It skips nothing.

    It has the threads that `in_threads` has, and its results do not depend on their number.
    """

    def __init__(self) -> None:
        super().__init__(thread_share())

    def load_rows(self, rows: Rows) -> Handle:
        return rows

    def load_site(self, site: Site) -> Handle:
        return site

    def load_router(self, router: Router, routing: Routing) -> Handle:
        return router, routing

    def load_experts(self, experts: Sequence[Expert], spec: NeuronSpec) -> Handle:
        return experts, spec

    def load_latent(self, spec: LatentAttentionSpec, keys: Rows, values: Rows) -> Handle:
        return super().load_latent(spec, exact_rows(keys.decode()), exact_rows(values.decode()))

    def outputs(self, site: Site, x: np.ndarray) -> np.ndarray:
        if site.rows.count < _LEAST_INPUTS or not self.native.multiplies_sources:
            out = site.rows.axpy(x)
            return np.asarray(np.add(out, site.bias, out=out))
        out = np.empty((len(x), site.rows.length), np.float32)
        matrix, x = np.ascontiguousarray(site.rows.decode().T), np.ascontiguousarray(x)
        self.native.multiply_source(matrix, site.bias, x, out)
        return out

    def project(
        self,
        site: Handle,
        x: np.ndarray,
        cutoff: Cutoff,
        sparse: np.ndarray,
        add_to: np.ndarray | None = None,
    ) -> np.ndarray:
        out = self.outputs(site, x)
        return out if add_to is None else np.add(add_to, out, out=add_to)

    def dot(self, rows: Handle, x: np.ndarray, *args: Any, **kwargs: Any) -> np.ndarray:
        return ReferenceBackend().dot(rows, x, *args, **kwargs)

    def route(self, router: Handle, x: np.ndarray) -> Picks:
        return ReferenceBackend().route(router, x)

    def mix(
        self,
        experts: Handle,
        x: np.ndarray,
        picks: Picks,
        cutoffs: tuple[Cutoff, Cutoff],
        sparse: np.ndarray,
        add_to: np.ndarray | None = None,
    ) -> np.ndarray:
        each, spec = experts

        def run(number: int) -> tuple[np.ndarray, np.ndarray]:
            tokens, places = np.nonzero(picks.experts == number)
            ops, (gate_up, down) = SourceBackend(), each[number]
            values = ops.outputs(down, ops.activate_halves(ops.outputs(gate_up, x[tokens]), spec))
            return tokens, np.multiply(values, picks.weights[tokens, places, None], out=values)

        out = np.zeros_like(x)
        for tokens, values in each_expert(spec, run, np.unique(picks.experts).tolist()):
            out[tokens] += values
        return out if add_to is None else np.add(add_to, out, out=add_to)
