"""What `hotcold plan` shows of a model that RAM cannot hold: the third tier, and its cost."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hotcold.placement.costs import Cost, at_once, in_turn
from hotcold.placement.demand import Demand
from hotcold.placement.placement import Placement
from hotcold.weights.budget import Tiers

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
    predicted_tokens_per_second: float


def on_disk(
    demand: Demand, placement: Placement, tiers: Tiers, *, runs: bool, rate: DiskRate, in_ram: Cost
) -> OnDisk:
    """A cache of experts is taken to hold the profile's commonest. In use it follows the text."""
    sizes = tiers.sizes
    if demand.config.routed:
        picked = _cold_picks(demand, placement)
        missed = float(picked[tiers.slots :].sum())
        part, piece, read = "experts", sizes.expert, missed * sizes.expert
        hit_rate = 1 - missed / float(picked.sum()) if missed else 1
    else:
        part, piece = "layers", max(sizes.layers.values(), default=1)
        read = sum(sizes.layers[index] for index in tiers.streamed)  # of a table, only a row
        hit_rate = 1 - len(tiers.streamed) / max(1, len(sizes.layers))
    bandwidth = rate(piece)
    reading = Cost(read / (1e9 * bandwidth))
    # Layers are read ahead of their use. An expert is known only when it is needed.
    token = in_turn([in_ram, reading]) if demand.config.routed else at_once(in_ram, reading)
    return OnDisk(
        part,
        stored_bytes=tiers.on_disk,
        runs=runs,
        disk_bandwidth=bandwidth,
        predicted_hit_rate=hit_rate,
        predicted_disk_bytes=read,
        predicted_tokens_per_second=1 / token.seconds,
    )


def prompt_reads(demand: Demand, placement: Placement, tiers: Tiers, tokens: int) -> float:
    """The bytes of experts that a step of so many tokens reads from disk."""
    absent = _cold_picks(demand, placement)[tiers.slots :]
    return float(np.sum(1 - (1 - absent) ** tokens)) * tiers.sizes.expert


def _cold_picks(demand: Demand, placement: Placement) -> np.ndarray:
    """How often a token picks each of the experts that the GPU lacks, falling."""
    pairs = zip(demand.layers, placement.layers, strict=True)
    cold = [np.delete(layer.fired, placed.hot) for layer, placed in pairs if layer.spec.experts]
    return np.sort(np.concatenate(cold))[::-1]
