"""Steps recorded as CUDA graphs, one recording for each shape of step."""

import os
from collections import Counter
from collections.abc import Hashable
from statistics import median_low

from hotcold.backends.gpu.device import Action, Device
from hotcold.progress import say

# A shape that finds no room runs eagerly this often, and then all recordings start anew.
RUNS_WITHOUT_ROOM = 256


class Graphs:
    """The driver holds memory for each recording. That is measured, and kept within the device's
    `graph_room`. No recording is dropped while another lives, since they share one pool of memory.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self.enabled = os.environ.get("HOTCOLD_GPU_GRAPHS") != "0"
        self._eager_runs: Counter[Hashable] = Counter()
        self._programs: dict[Hashable, list[Action]] = {}
        self._sizes: dict[Hashable, int] = {}  # bytes, also of recordings that were dropped
        self._unplayed: set[Hashable] = set()

    @property
    def nbytes(self) -> int:
        return sum(map(self._size, self._programs))

    def run(self, shape: Hashable, launch: Action) -> None:
        """Queues a step. Its shape is recorded when it comes a second time."""
        if self.enabled and shape in self._programs:
            self._replay(shape)
            return
        launch()
        self._eager_runs[shape] += 1
        if not self.enabled or self._eager_runs[shape] < 2:
            return
        if self.nbytes + self._size(shape) <= self.device.graph_room:
            self._record(shape, launch)
        elif self._eager_runs[shape] >= RUNS_WITHOUT_ROOM:
            self.drop()
            self._record(shape, launch)

    def drop(self) -> None:
        self.device.synchronise()
        self._programs.clear()
        self._eager_runs.clear()

    def give_way(self) -> bool:
        """Frees their memory for good. Returns whether there was any to free."""
        if not self._programs:
            return False
        self.drop()
        self._give_up("the GPU is short of memory")
        return True

    def _size(self, shape: Hashable) -> int:
        """The driver takes memory in blocks and reuses what was freed, so a recording can seem to
        take nothing. It then counts as a usual one, as does one that has yet to be made. Only
        shapes of its own type tell what is usual: a head's graph is far smaller than the layers'.
        """
        alike = [size for other, size in self._sizes.items() if type(other) is type(shape)]
        return self._sizes.get(shape) or median_low(alike or [0])

    def _record(self, shape: Hashable, launch: Action) -> None:
        self.device.synchronise()
        before = self.device.driver_bytes()
        try:
            self._programs[shape] = self.device.record(launch)
        except BaseException as error:
            self._programs.clear()  # since the abandoned graphs are freed
            if not isinstance(error, Exception):
                raise
            # The step itself has run, and recording ran nothing.
            self._give_up(" ".join(str(error).split())[:200])
            return
        self._unplayed.add(shape)
        self._count(shape, self.device.driver_bytes() - before)

    def _replay(self, shape: Hashable) -> None:
        """The driver may finish loading a graph only when it first runs."""
        before = self.device.driver_bytes() if shape in self._unplayed else None
        for action in self._programs[shape]:
            action()
        if before is not None:
            self._unplayed.remove(shape)
            if (more := self.device.driver_bytes() - before) > 0:
                self._count(shape, self._sizes.get(shape, 0) + more)

    def _count(self, shape: Hashable, size: int) -> None:
        if size > 0:
            self._sizes[shape] = size
        if self.nbytes > self.device.graph_room:
            self.drop()
        self.device.graph_peak = max(self.device.graph_peak, self.nbytes)

    def _give_up(self, reason: str) -> None:
        self.enabled = False
        self.device.free_graph_pool()
        say(f"Warning: the GPU decodes without CUDA graphs, which is slower: {reason}")
