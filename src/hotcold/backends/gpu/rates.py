"""The speeds of a GPU and its bus, for placement."""

import time
from collections.abc import Callable

import torch

from hotcold.backends.gpu.device import Device

_BLOCK = 256 << 20  # bytes: more than any card's L2 cache
_VECTOR = 16 << 10  # bytes: a 7B model's hidden state


def measure(device: Device) -> tuple[float, float, float]:
    """GB/s within the GPU and from the host, and microseconds for a vector's way there and back."""

    def seconds(work: Callable[[], object], repeats: int) -> float:
        times = []
        for _ in range(4):  # the first also wakes the card
            device.synchronise()
            start = time.perf_counter()
            for _ in range(repeats):
                work()
            device.synchronise()
            times.append((time.perf_counter() - start) / repeats)
        return min(times)

    with device.working():
        size = max(_VECTOR, min(_BLOCK, device.free_bytes() // 4) // _VECTOR * _VECTOR)
        first, second = device.empty((2, size), torch.uint8).unbind()
        host = device.pinned([min(size, _BLOCK // 8)], torch.uint8)[0]
        sent, small, near = first[: len(host)], first[:_VECTOR], host[:_VECTOR]

        def round_trip() -> None:
            near.copy_(small, non_blocking=True)
            device.synchronise()
            small.copy_(near, non_blocking=True)

        return (
            2 * size / seconds(lambda: second.copy_(first), 4) / 1e9,  # a copy reads and writes
            len(host) / seconds(lambda: sent.copy_(host, non_blocking=True), 4) / 1e9,
            seconds(round_trip, 50) * 1e6,
        )
