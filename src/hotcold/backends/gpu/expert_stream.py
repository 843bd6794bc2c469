"""Cold experts cross to a GPU in groups, while it computes those that came before them.

Two lanes take turns. Each has a pinned buffer that the host fills, and one on the GPU that the
kernels read. A group's experts lie there as hot ones do, and then comes a list of their picks.
"""

from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotcold.backends.gpu import GROUP_EXPERTS, aligned, list_bytes, tiles_of
from hotcold.backends.gpu.device import Arena
from hotcold.backends.gpu.experts import ExpertBlock, ExpertShape
from hotcold.backends.gpu.kernels import vectors
from hotcold.backends.gpu.matrices import GATHERERS, write_vectors
from hotcold.backends.gpu.products import Products
from hotcold.parts.common.operators import Picks
from hotcold.parts.common.weights import Cutoff, Expert


@dataclass
class _Lane:
    on_gpu: Tensor
    pinned: Tensor
    host: np.ndarray  # the pinned bytes
    copied: Any = None  # a fence, after which the host may fill them again
    computed: Any = None  # a fence, after which a copy may overwrite `on_gpu`


@dataclass
class Streamed:
    """One layer's work in one step."""

    shape: ExpertShape
    x: Tensor
    picks: Picks  # on the host
    cutoffs: tuple[Cutoff, Cutoff]
    sparse: Tensor
    total: Tensor  # which the experts add to, and which is not x
    counters: Tensor
    group: list[int] = field(default_factory=list)  # the experts in the lane that is being filled


class ExpertStream:
    """All layers share it."""

    def __init__(self, products: Products, arena: Arena, size: int, most_picks: int) -> None:
        """Each buffer has `size` bytes. A step has at most so many picks in a layer."""
        self._products, self._device = products, products.device
        self._lanes = [
            _Lane(arena.empty([size], torch.uint8), *self._device.pinned([size], torch.uint8))
            for _ in range(2)
        ]
        self._room = size - list_bytes(most_picks)  # for a group's experts
        self._slots = arena.load(np.arange(GROUP_EXPERTS, dtype=np.int32))  # its lists name slots
        self._picks, self._host_picks = self._device.pinned([2 * most_picks], torch.int32)
        self._threads = ThreadPoolExecutor(GATHERERS, "gather")

    def send_picks(self, both: Tensor) -> tuple[Picks, Any]:
        """From (2, tokens, picks). The host may read them once the fence has passed."""
        self._picks[: both.numel()].view(both.shape).copy_(both, non_blocking=True)
        experts, weights = self._host_picks[: both.numel()].reshape(both.shape)
        return Picks(experts, weights.view(np.float32)), self._device.fence()

    def mix(self, work: Streamed, ready: Iterable[Mapping[int, Expert]], at_once: int) -> None:
        """Adds the experts that `ready` gives by number, each lot of which is valid until the next
        is asked for. The kernels take `at_once` picks at a time."""
        unit = work.shape.unit
        most = min(self._room // unit, GROUP_EXPERTS)
        copies: list[Future[None]] = []
        try:
            for experts in ready:
                for number, expert in experts.items():
                    lane, slot = self._lanes[0], len(work.group)
                    if not slot and lane.copied is not None:
                        self._device.wait_for(lane.copied)
                    planes = _stage(expert, work.shape, lane.host[slot * unit :])
                    copies.append(self._threads.submit(_copy, planes))
                    work.group.append(number)
                    if len(work.group) == most:
                        _finish(copies)
                        self._run_group(work, at_once)
                _finish(copies)
        finally:
            wait(copies)  # after an error, no thread may go on writing
        if work.group:
            self._run_group(work, at_once)

    def _run_group(self, work: Streamed, at_once: int) -> None:
        device, lane, start = self._device, self._lanes[0], len(work.group) * work.shape.unit
        count, stride = _list_picks(work, lane.host[start:].view(np.int32))
        end = start + 3 * 4 * stride
        lane.copied = device.copy_ahead(lane.on_gpu[:end], lane.pinned[:end], lane.computed)
        device.uploaded += start
        block = ExpertBlock(self._products, work.shape, lane.on_gpu[:start], self._slots)
        lists = lane.on_gpu[start:end].view(torch.int32).view(3, stride)
        width, tile = work.total.shape[1], device.tiles.vector
        for first in range(0, count, at_once):
            # Each pick runs as a token of its own, so that the work does not grow with the step.
            tokens, slots, weights = lists[:, first : min(first + at_once, count)].unbind()
            picks = Picks(slots[:, None], weights.view(torch.float32)[:, None])
            x, sparse = work.x.index_select(0, tokens), work.sparse.index_select(0, tokens)
            sums = block.mix(x, picks, work.cutoffs, sparse, None, work.counters)
            device.launch(
                vectors.add_to_tokens, (tiles_of(width, tile), len(tokens)),
                sums, tokens, work.total, len(tokens), width, BLOCK=tile,
            )  # fmt: skip
            del x, sums  # before the next ones take memory
        lane.computed = device.fence()
        self._lanes.reverse()
        work.group.clear()


def _stage(
    expert: Expert, shape: ExpertShape, room: np.ndarray
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Writes an expert's vectors. Returns the place of each of its planes, and that plane."""
    planes = []
    for site, layout, start in zip(expert, shape.layouts, shape.starts, strict=True):
        end = start + layout.offsets[1]
        write_vectors(room[start:end], layout, site.rows, slice(None), site)
        for plane in site.rows.tensors().values():
            if plane.dtype == np.uint8:  # the others are scales
                start, end = end, end + plane.size
                planes.append((room[start:end].reshape(plane.shape), plane))
    return planes


def _copy(planes: Iterable[tuple[np.ndarray, np.ndarray]]) -> None:
    for place, plane in planes:
        np.copyto(place, plane)


def _finish(copies: list[Future[None]]) -> None:
    while copies:
        copies[-1].result()
        copies.pop()


def _list_picks(work: Streamed, room: np.ndarray) -> tuple[int, int]:
    """Writes the token, the slot and the weight of each of the group's picks, in the tokens' order.
    Returns their number, and the distance between the three lists."""
    experts, weights = work.picks
    slot_of = np.full(work.shape.experts, -1, np.int32)
    slot_of[work.group] = range(len(work.group))
    slots = slot_of.take(experts.ravel())
    own = np.flatnonzero(slots >= 0)
    stride = aligned(4 * len(own)) // 4
    lists = room[: 3 * stride].reshape(3, stride)[:, : len(own)]
    lists[:] = own // experts.shape[1], slots[own], weights.ravel()[own].view(np.int32)
    return len(own), stride
