"""What `hotcold plan` shows of a model that RAM cannot hold: the third tier, and its cost."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hotcold.placement.demand import Demand
from hotcold.placement.placement import Placement
from hotcold.weights.budget import Sizes, divide, slot_bytes

# Takes the size of a read, and gives the GB/s of such reads.
DiskRate = Callable[[int], float]


@dataclass(frozen=True)
class OnDisk:
    part: str  # "experts" or "layers"
    stored_bytes: int  # those that RAM does not hold
    runs: bool  # whether the budget holds what must stay in RAM
    disk_bandwidth: float  # GB/s
    predicted_hit_rate: float
    predicted_disk_bytes: float  # for a token
    predicted_tokens_per_second: float = 0

    def token_seconds(self, resident: float) -> float:
        """Layers are read ahead of their use. An expert is known only when it is needed."""
        reading = self.predicted_disk_bytes / (1e9 * self.disk_bandwidth)
        return resident + reading if self.part == "experts" else max(resident, reading)


def on_disk(
    demand: Demand, placement: Placement, cpu_bytes: int, room: int, rate: DiskRate
) -> OnDisk | None:
    """None if `room` holds the `cpu_bytes` of weights and KV cache that the GPU leaves."""
    if cpu_bytes <= room:
        return None
    divided = _of_experts if demand.config.mixture else _of_layers
    return divided(demand, placement, cpu_bytes, room, rate)


def _of_experts(
    demand: Demand, placement: Placement, cpu_bytes: int, room: int, rate: DiskRate
) -> OnDisk:
    """The cache is taken to hold the profile's commonest. In use it follows the text."""
    pairs = [pair for pair in zip(demand.layers, placement.layers, strict=True) if pair[0].routed]
    picked = np.sort(np.concatenate([np.delete(d.fired, placed.hot) for d, placed in pairs]))[::-1]
    size = sum(read.rows.nbytes for read in pairs[0][0].ffn)
    sizes = Sizes(
        resident=cpu_bytes - len(picked) * size,
        experts=len(picked),
        expert=size,
        slot=slot_bytes(demand.config, size),
    )
    tiers = divide(sizes, room)
    missed = float(picked[tiers.slots :].sum())
    return OnDisk(
        "experts",
        tiers.on_disk,
        runs=sizes.least <= room,
        disk_bandwidth=rate(size),
        predicted_hit_rate=1 - missed / float(picked.sum()) if missed else 1,
        predicted_disk_bytes=missed * size,
    )


def _of_layers(
    demand: Demand, placement: Placement, cpu_bytes: int, room: int, rate: DiskRate
) -> OnDisk:
    layers = {
        index: sum(read.rows.nbytes for read in demand.layers[index].reads)
        for index, placed in enumerate(placement.layers)
        if not placed.attention
    }
    sizes = Sizes(cpu_bytes - sum(layers.values()), layers)
    tiers = divide(sizes, room)
    return OnDisk(
        "layers",
        tiers.on_disk,
        runs=sizes.least <= room,
        disk_bandwidth=rate(max(layers.values(), default=1)),
        predicted_hit_rate=1 - len(tiers.streamed) / max(1, len(layers)),
        predicted_disk_bytes=tiers.on_disk,
    )
