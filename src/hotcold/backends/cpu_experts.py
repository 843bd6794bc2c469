"""A layer's experts for the native `mix`: all at once, or in the groups that come from disk."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from hotcold.backends import _native
from hotcold.parts.common.operators import Picks
from hotcold.parts.common.specs import NeuronSpec
from hotcold.parts.common.weights import Cutoff, DiskExperts, Expert


class CpuExpert(NamedTuple):
    native: tuple[_native.Site, _native.Site]
    stored: Expert  # the same arrays, which a GPU copies when the expert streams there


def place_experts(
    cpu: _native.Cpu, experts: Iterable[tuple[int, CpuExpert]], count: int, spec: NeuronSpec
) -> _native.Experts:
    """A layer of `count` experts, of which only these, with their numbers, may be picked."""
    layer = _native.Experts(
        count, spec.width, spec.count, spec.gated, spec.activation, spec.relu_threshold
    )
    for number, expert in experts:
        cpu.place(layer, number, expert.native)
    return layer


class OnDisk(NamedTuple):
    experts: DiskExperts
    spec: NeuronSpec

    def mix(
        self,
        cpu: _native.Cpu,
        x: np.ndarray,
        picks: Picks,
        cutoffs: tuple[Cutoff, Cutoff],
        sparse: np.ndarray,
        out: np.ndarray,
        add: bool,
    ) -> None:
        """The bits of the native `mix`, whichever experts are in RAM and in whatever order the
        others come.

        If they come in several groups, each pick runs as a token of its own, and a token's parts
        are added in the picks' order.
        """
        numbers, count = picks.experts.ravel().tolist(), picks.experts.shape[1]
        distinct, parts = len(set(numbers) - {-1}), None
        for ready in self.experts.fetch(picks.experts):
            layer = place_experts(cpu, ready.items(), len(self.experts), self.spec)
            if len(ready) == distinct:  # as in most layers of a decoded token
                cpu.mix(layer, x, picks.experts, picks.weights, cutoffs, sparse, out, add)
                continue  # and `fetch` comes to its end
            if parts is None:
                parts = np.zeros((len(numbers), self.spec.width), np.float32)
            rows = np.array([row for row, number in enumerate(numbers) if number in ready])
            owners = rows // count
            own, weights = (each.reshape(-1, 1)[rows] for each in picks)
            mixed = x[owners]
            cpu.mix(layer, mixed, own, weights, cutoffs, sparse[owners], mixed, False)
            parts[rows] = mixed
        if parts is not None:
            total = parts[::count]
            for place in range(1, count):
                total += parts[place::count]
            out[:] = out + total if add else total
        elif not (distinct or add):  # a GPU has all that were picked
            out[:] = 0
