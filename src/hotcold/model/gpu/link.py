"""The bus: activations go to the CPU and sums come back, through pinned buffers."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from hotcold.backends.gpu.device import Arena
from hotcold.config import ModelConfig

# From x and its active neurons to their sum, or to None if there is nothing to add.
CpuWork = Callable[[np.ndarray, np.ndarray | None], np.ndarray | None]


class Link:
    """All layers share it. A buffer is free again once the next layer's x has arrived."""

    def __init__(self, arena: Arena, config: ModelConfig, tokens: int) -> None:
        self.device = device = arena.device
        self._x, self._host_x = device.pinned((tokens, config.width), torch.float32)
        self._active, self._host_active = device.pinned((tokens, config.ffn_width), torch.bool)
        self._sum, self._host_sum = device.pinned((tokens, config.width), torch.float32)
        self._received = arena.empty((tokens, config.width))

    def exchange(
        self, x: Tensor, active: Tensor | None, cpu: CpuWork, gpu: Callable[[], object] | None
    ) -> Tensor:
        """Runs both units at once. Returns the CPU's sum, on the GPU."""
        device, tokens = self.device, len(x)
        host_x, received = self._host_x[:tokens], self._received[:tokens]
        host_active = None if active is None else self._host_active[:tokens]
        self._x[:tokens].copy_(x, non_blocking=True)
        if active is not None:
            self._active[:tokens].copy_(active, non_blocking=True)
        if overlapped := gpu is not None:
            device.on_host(device.mark)  # the CPU waits for the copies, not for what follows
            gpu()

        def meet() -> None:
            device.wait() if overlapped else device.synchronise()
            if (result := cpu(host_x, host_active)) is None:
                received.zero_()  # selective synchronisation: nothing crosses back
            else:
                self._host_sum[:tokens] = result
                received.copy_(self._sum[:tokens], non_blocking=True)

        device.on_host(meet)
        return received
