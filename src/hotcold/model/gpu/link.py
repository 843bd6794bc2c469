"""The bus: activations go to the CPU and sums come back, through pinned buffers."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from hotcold.backends.gpu.device import Arena
from hotcold.config import ModelConfig
from hotcold.model.gpu.batch import GpuBatch

# From x, and the bytes that choose its neurons or experts, to their sum, or to None if there is
# nothing to add. x has only the real tokens.
CpuWork = Callable[[np.ndarray, np.ndarray | None], np.ndarray | None]


class Link:
    """All layers share it. A buffer is free again once the next layer's x has arrived."""

    def __init__(self, arena: Arena, config: ModelConfig, tokens: int) -> None:
        self.device = device = arena.device
        choice = max(config.ffn_width, 8 * config.ffn_units)  # bytes: flags, or picks and weights
        self._x, self._host_x = device.pinned((tokens, config.width), torch.float32)
        self._choice, self._host_choice = device.pinned([tokens * choice], torch.uint8)
        self._sum, self._host_sum = device.pinned((tokens, config.width), torch.float32)
        self._received = arena.empty((tokens, config.width))

    def exchange(
        self,
        x: Tensor,
        choice: Tensor | None,
        batch: GpuBatch,
        cpu: CpuWork,
        gpu: Callable[[], object] | None,
    ) -> Tensor:
        """Runs both units at once. Returns the CPU's sum, on the GPU."""
        device, tokens, host_choice = self.device, len(x), None
        received, live = self._received[:tokens], batch.live
        self._x[:tokens].copy_(x, non_blocking=True)
        if choice is not None:
            choice = choice.view(torch.uint8)
            self._choice[: choice.numel()].view(choice.shape).copy_(choice, non_blocking=True)
            host_choice = self._host_choice[: choice.numel()].reshape(choice.shape)
        if overlapped := gpu is not None:
            device.on_host(device.mark)  # the CPU waits for the copies, not for what follows
            gpu()

        def meet() -> None:
            device.wait() if overlapped else device.synchronise()
            if (result := cpu(self._host_x[: live()], host_choice)) is None:
                received.zero_()  # selective synchronisation: nothing crosses back
            else:
                self._host_sum[: len(result)], self._host_sum[len(result) : tokens] = result, 0
                received.copy_(self._sum[:tokens], non_blocking=True)

        device.on_host(meet)
        return received
