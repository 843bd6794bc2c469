"""The operations on a GPU. Multipliers stay floats here, where the CPU rounds them to int8."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hotcold.backends.gpu import padded_size, tiles_of
from hotcold.backends.gpu.attention import LayerCache, attend
from hotcold.backends.gpu.delta import GpuDelta
from hotcold.backends.gpu.device import Arena
from hotcold.backends.gpu.indexed import GpuIndexed
from hotcold.backends.gpu.kernels import vectors
from hotcold.backends.gpu.latent import GpuLatent
from hotcold.backends.gpu.mamba import GpuMamba
from hotcold.backends.gpu.matrices import Matrix
from hotcold.backends.gpu.products import Products
from hotcold.backends.gpu.recurrence import GpuRecurrence
from hotcold.backends.gpu.subsets import Chosen
from hotcold.parts.attention import AttentionSpec
from hotcold.parts.common.batch import Batch
from hotcold.parts.common.operators import Picks
from hotcold.parts.common.specs import NeuronSpec, Routing
from hotcold.parts.common.weights import Cutoff, Norm, Router, Site
from hotcold.parts.latent_attention import LatentAttentionSpec
from hotcold.parts.recurrent import RecurrentSpec
from hotcold.rows.base import Rows

_COPIED = 32  # slots at a time, to stay inside the scratch
_RECURRENCES: dict[str, type[GpuRecurrence[Any]]] = {"delta": GpuDelta, "mamba": GpuMamba}


class GpuRouter(NamedTuple):
    rows: Matrix
    preference: Tensor | None
    bias: Tensor | None
    routing: Routing


class _Verdict(NamedTuple):
    """Whether a token may skip rows of a site, as the norm that made its input found."""

    site: Matrix
    x: Tensor
    allowed: Tensor


class GpuBackend:
    """One for each layer, which counts its work in `counters`, on the device.

    Without an arena it keeps no rows: each product streams them through a bounded buffer.
    """

    weights_skipped = bytes_read = 0  # reading `counters` would make the host wait

    def __init__(
        self, products: Products, arena: Arena | None, counters: Tensor, snapshots: int = 0
    ) -> None:
        """A recurrent part gets room for so many `snapshots`."""
        self.products, self.device = products, products.device
        self.arena, self.counters = arena, counters
        self._snapshots = snapshots
        self.recurrences: list[GpuRecurrence[Any]] = []  # the stage looks after their snapshots
        self._verdict: _Verdict | None = None

    def streaming(self) -> "GpuBackend":
        return GpuBackend(self.products, None, self.counters)

    def load(self, array: np.ndarray) -> Tensor:
        return self.arena.load(array) if self.arena else self.device.upload(array)

    def empty(self, shape: Sequence[int]) -> Tensor:
        return self.device.empty(shape)

    def flags(self, count: int, value: bool) -> Tensor:
        return self.products.flags[value][:count]

    def where(self, condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
        return torch.where(condition, chosen, other)

    def load_rows(self, rows: Rows | Chosen) -> Matrix:
        return self._load(Chosen.of(rows), None)

    def load_site(self, site: Site) -> Matrix:
        return self._load(Chosen.of(site.rows), site)

    def _load(self, rows: Chosen, site: Site | None) -> Matrix:
        layout = rows.layout(site is not None)
        if self.arena:
            block = self.arena.empty([layout.nbytes], torch.uint8)
        else:  # the vectors, and a stub for `data`
            block = self.device.empty([layout.offsets[1] + 4], torch.uint8)
        self.products.streamer.load(block, rows, site, planes=self.arena is not None)
        return Matrix.within(block, layout)._replace(on_host=None if self.arena else rows)

    def copy_slots(self, pool: Tensor, source: Tensor, target: Tensor) -> None:
        for first in range(0, len(source), _COPIED):
            part = slice(first, first + _COPIED)
            pool.index_copy_(1, target[part], pool.index_select(1, source[part]))

    def norm(self, x: Tensor, norm: Norm, eps: float) -> Tensor:
        return self._norm(x, norm, eps, self.empty(x.shape))

    def norm_in_place(self, x: Tensor, norm: Norm, eps: float) -> None:
        self._norm(x, norm, eps, x)

    def norm_streams(self, x: Tensor, norm: Norm, streams: int, eps: float) -> Tensor:
        return self._norm(x, norm, eps, self.empty(x.shape), streams=streams)

    def mean_of_streams(self, x: Tensor, streams: int) -> Tensor:
        return x.view(len(x), streams, -1).mean(1)

    def add_to_streams(self, x: Tensor, strengths: Tensor, add_to: Tensor) -> None:
        add_to.view(*strengths.shape, -1).addcmul_(x[:, None], strengths[:, :, None])

    def norm_for(
        self, site: Matrix, cutoff: Cutoff, sparse: Tensor, x: Tensor, norm: Norm, eps: float
    ) -> Tensor:
        """`norm`, which also settles the cutoff's limit, so that `project` can take its sparse
        kernel. Only a lone token needs that."""
        if len(x) > 1 or cutoff.limit >= 1:
            return self.norm(x, norm, eps)
        self._verdict = _Verdict(site, self.empty(x.shape), self.device.empty([1], torch.uint8))
        judging = (
            site.by_row, sparse.view(torch.uint8), self._verdict.allowed, float(cutoff.threshold),
            int(cutoff.limit * site.layout.count),
        )  # fmt: skip
        return self._norm(x, norm, eps, self._verdict.x, judging)

    def _norm(
        self,
        x: Tensor,
        norm: Norm,
        eps: float,
        out: Tensor,
        judging: tuple[object, ...] = (),
        streams: int = 1,
    ) -> Tensor:
        size, biased = len(norm.weight) // streams, norm.bias is not None
        block = padded_size(size)
        self.device.launch(
            vectors.norm, (len(x), x.shape[1] // size),
            x, norm.weight, norm.bias if biased else x, size if streams > 1 else 0, out,
            x.stride(0), out.stride(0), size, eps, *judging or (x, x, x, 0.0, 0), BIASED=biased,
            JUDGES=bool(judging), BLOCK=block, num_warps=min(max(block // 256, 1), 16),
        )  # fmt: skip
        return out

    def project(
        self, site: Matrix, x: Tensor, cutoff: Cutoff, sparse: Tensor, add_to: Tensor | None = None
    ) -> Tensor:
        verdict, self._verdict = self._verdict, None
        if verdict and verdict.site is site and verdict.x is x:
            cutoff, sparse = cutoff._replace(limit=1), verdict.allowed
        return self.products.project(site, x, cutoff, sparse, add_to, self.counters)

    def project_activated(
        self,
        site: Matrix,
        gate_up: Tensor,
        spec: NeuronSpec,
        cutoff: Cutoff,
        sparse: Tensor,
        add_to: Tensor | None,
    ) -> Tensor:
        """`activate` and `project`, in the launches of the second."""
        return self.products.project(site, gate_up, cutoff, sparse, add_to, self.counters, spec)

    def dot(
        self, rows: Matrix, x: Tensor, selected: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        return self.products.dot(rows, x, selected, bias, self.counters)

    def exact_dot(self, rows: Matrix, x: Tensor) -> Tensor:
        return self.products.dot(rows, x, None, None, self.counters, exact=True)

    def attend(
        self,
        spec: AttentionSpec,
        qkv: Tensor,
        cache: LayerCache,
        start: int,
        out: Tensor,
        sinks: Tensor | None = None,
    ) -> None:
        """For all the sequences of a step at once. Their positions are in the cache's table."""
        attend(self.device, spec, qkv, cache, sinks, out)

    def load_indexed(self, spec: AttentionSpec, key_norm: np.ndarray, eps: float) -> GpuIndexed:
        assert self.arena
        return GpuIndexed(self.arena, spec, key_norm, eps)

    def attend_indexed(
        self,
        kernel: GpuIndexed,
        qkv: Tensor,
        index: Tensor,
        cache: LayerCache,
        start: int,
        out: Tensor,
    ) -> None:
        kernel.attend(qkv, index, cache, out)

    def load_latent(self, spec: LatentAttentionSpec, keys: Rows, values: Rows) -> GpuLatent:
        return GpuLatent(self.products, self.counters, spec, *map(self.load_rows, (keys, values)))

    def attend_latent(
        self,
        kernel: GpuLatent,
        queries: Tensor,
        latents: Tensor,
        cache: LayerCache,
        start: int,
        out: Tensor,
    ) -> None:
        kernel.attend(queries, latents, cache, out)

    def load_recurrence(
        self, spec: RecurrentSpec, vectors: Mapping[str, np.ndarray]
    ) -> GpuRecurrence[Any]:
        assert self.arena
        kernel = _RECURRENCES[spec.kind](self.arena, spec, vectors, self._snapshots)
        self.recurrences.append(kernel)
        return kernel

    def recur(
        self,
        kernel: GpuRecurrence[Any],
        x: Tensor,
        rates: Tensor,
        batch: Batch,
        states: Iterable[Tensor],
    ) -> Tensor:
        """For all the sequences of a step at once. The one state is the step's table."""
        (table,), mixed = states, self.empty((len(x), kernel.spec.values))
        kernel.run(x, rates, table, mixed)
        return mixed

    def activate(
        self, gate: Tensor, up: Tensor | None, activation: str, threshold: float = 0
    ) -> Tensor:
        out, block = self.empty(gate.shape), self.device.tiles.vector
        other = gate if up is None else up  # the kernel needs some pointer
        self.device.launch(
            vectors.activate, (tiles_of(gate.shape[1], block), len(gate)),
            gate, other, out, gate.stride(0), other.stride(0), gate.shape[1], int(up is not None),
            float(threshold), ACTIVATION=vectors.ACTIVATIONS.index(activation), BLOCK=block,
        )  # fmt: skip
        return out

    def load_router(self, router: Router, routing: Routing) -> GpuRouter:
        preference, bias = (None if v is None else self.load(v) for v in router[1:])
        return GpuRouter(self.load_rows(router.rows), preference, bias, routing)

    def route(self, router: GpuRouter, x: Tensor) -> Picks:
        """The picks and their weights are the two halves of one array, for one copy to the host."""
        routing, empty = router.routing, partial(self.device.empty, dtype=torch.int32)
        logits = self.products.dot(router.rows, x, None, router.bias, self.counters, exact=True)
        both = empty((2, len(x), routing.picks))
        picks, prefers = Picks(both[0], both[1].view(torch.float32)), router.preference is not None
        self.device.launch(
            vectors.route, (len(x),),
            logits, router.preference if prefers else logits, *picks, routing.experts,
            float(routing.scale), PICKS=routing.picks, SOFTMAX=routing.scoring == "softmax",
            RENORMALIZE=routing.renormalize, PREFERS=prefers, GROUPS=routing.groups,
            KEPT=routing.kept_groups, BLOCK=padded_size(routing.experts),
        )  # fmt: skip
        return picks
