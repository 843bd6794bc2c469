"""The bus: activations go to the CPU and sums come back, through pinned buffers."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hotcold.backends.gpu.backend import GpuBackend
from hotcold.backends.gpu.device import Arena
from hotcold.backends.gpu.expert_stream import ExpertStream
from hotcold.config import ModelConfig
from hotcold.model.gpu.batch import GpuBatch
from hotcold.model.gpu.tally import GpuTally
from hotcold.parts.common.operators import Backend
from hotcold.parts.common.weights import LayerWeights

# From x, and the bytes that choose its neurons or experts, to their sum, or to None if there is
# nothing to add. x has only the real tokens.
CpuWork = Callable[[np.ndarray, np.ndarray | None], np.ndarray | None]


class Link:
    """All layers share it. A buffer is free again once the next layer's x has arrived."""

    def __init__(self, arena: Arena, config: ModelConfig, tokens: int) -> None:
        self.device = device = arena.device
        # In bytes: a flag for each neuron, or the picks and their weights.
        choice = max(8 * spec.units if spec.experts else spec.units for spec in config.layer_specs)
        # Flat, since experts may be narrower than the model.
        self._x, self._host_x = device.pinned([tokens * config.width], torch.float32)
        self._choice, self._host_choice = device.pinned([tokens * choice], torch.uint8)
        self._sum, self._host_sum = device.pinned([tokens * config.width], torch.float32)
        self._received = arena.empty([tokens * config.width])
        self._sent: object = None  # a fence after the latest copies to the CPU

    def exchange(
        self,
        x: Tensor,
        choice: Tensor | None,
        batch: GpuBatch,
        cpu: CpuWork,
        gpu: Callable[[], object] | None,
    ) -> Tensor:
        """Runs both devices at once. Returns the CPU's sum, on the GPU."""
        device, size, shape, host_choice = self.device, x.numel(), tuple(x.shape), None
        received, live = self._received[:size].view(shape), batch.live
        host_x, host_sum = self._host_x[:size].reshape(shape), self._host_sum[:size].reshape(shape)
        self._x[:size].view(shape).copy_(x, non_blocking=True)
        if choice is not None:
            choice = choice.view(torch.uint8)
            self._choice[: choice.numel()].view(choice.shape).copy_(choice, non_blocking=True)
            host_choice = self._host_choice[: choice.numel()].reshape(choice.shape)
        if overlapped := gpu is not None:
            device.on_host(self._note_sent)  # the CPU waits for the copies, not for what follows
            gpu()

        def meet() -> None:
            device.wait_for(self._sent if overlapped else device.fence())
            if (result := cpu(host_x[: live()], host_choice)) is None:
                received.zero_()  # selective synchronisation: nothing crosses back
            else:
                host_sum[: len(result)], host_sum[len(result) :] = result, 0
                received.copy_(self._sum[:size].view(shape), non_blocking=True)

        device.on_host(meet)
        return received

    def _note_sent(self) -> None:
        self._sent = self.device.fence()


class Sharing(NamedTuple):
    """What it takes to divide one layer's neurons or experts between the two devices."""

    gpu: GpuBackend
    cpu: Backend
    link: Link
    weights: LayerWeights
    setting: float
    tally: GpuTally
    stream: ExpertStream | None  # if cold experts come to the GPU for a long prompt
