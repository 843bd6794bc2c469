"""Steps recorded as CUDA graphs, one recording for each shape of step."""

import os
from collections.abc import Hashable

from hotcold.backends.gpu.device import Action, Device
from hotcold.progress import say

MOST_SHAPES = 48  # the driver holds memory for each; further shapes run eagerly


class Graphs:
    """No recording is dropped while another lives, since they share one pool of memory."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.enabled = os.environ.get("HOTCOLD_GPU_GRAPHS") != "0"
        self._seen: set[Hashable] = set()
        self._programs: dict[Hashable, list[Action]] = {}

    def run(self, shape: Hashable, launch: Action) -> None:
        """Queues a step. Its shape is recorded when it comes a second time."""
        if self.enabled and shape in self._programs:
            for action in self._programs[shape]:
                action()
            return
        launch()
        if self.enabled and len(self._programs) < MOST_SHAPES:
            if shape in self._seen:
                self._record(shape, launch)
            self._seen.add(shape)

    def _record(self, shape: Hashable, launch: Action) -> None:
        self.device.synchronise()
        try:
            self._programs[shape] = self.device.record(launch)
        except BaseException as error:
            self._programs.clear()  # since the abandoned graphs are freed
            if not isinstance(error, Exception):
                raise
            self.enabled = False  # the step itself has run, and recording ran nothing
            reason = " ".join(str(error).split())[:200]
            say(f"Warning: CUDA graphs cannot be recorded, so the GPU decodes slower: {reason}")
