"""A layer's experts on a GPU. Each lies in a slot of one block, and a table says which."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hotcold.backends.gpu.device import Arena
from hotcold.backends.gpu.layout import Layout
from hotcold.backends.gpu.matrices import Matrix
from hotcold.backends.gpu.products import Products, Routed
from hotcold.backends.gpu.subsets import Chosen
from hotcold.parts.common.operators import Picks
from hotcold.parts.common.specs import NeuronSpec
from hotcold.parts.common.weights import Cutoff, Expert


class ExpertShape(NamedTuple):
    """How each of a layer's experts lies in a slot."""

    spec: NeuronSpec
    experts: int  # that the layer has
    layouts: tuple[Layout, Layout]  # of gate_up and of down
    starts: tuple[int, int]  # in bytes
    unit: int  # bytes from one slot to the next

    @classmethod
    def of(cls, spec: NeuronSpec, like: Expert, experts: int) -> "ExpertShape":
        gate_up, down = (Layout.of(site.rows, site=True) for site in like)
        starts = 0, gate_up.nbytes
        return cls(spec, experts, (gate_up, down), starts, gate_up.nbytes + down.nbytes)


class ExpertBlock:
    def __init__(
        self, products: Products, shape: ExpertShape, block: Tensor, table: Tensor
    ) -> None:
        """`table` has the slot for each number that a pick can be, or -1."""
        self._products, self._shape, self._block, self._table = products, shape, block, table
        self._sites = [
            Matrix.within(block[start:], layout)
            for start, layout in zip(shape.starts, shape.layouts, strict=True)
        ]

    def mix(
        self,
        x: Tensor,
        picks: Picks,
        cutoffs: tuple[Cutoff, Cutoff],
        sparse: Tensor,
        add_to: Tensor | None,
        counters: Tensor,
    ) -> Tensor:
        """Experts that are not here add nothing."""
        spec, unit = self._shape.spec, self._shape.unit
        routed = Routed(*picks, self._table, len(self._block) // unit, unit)
        project, (gate_up, down) = self._products.project, self._sites
        x = project(gate_up, x, cutoffs[0], sparse, None, counters, None, routed)
        return project(down, x, cutoffs[1], sparse, add_to, counters, spec, routed)


class ExpertSlots(ExpertBlock):
    """Kernels find an expert through the table, so one can replace another under a graph."""

    def __init__(self, products: Products, arena: Arena, shape: ExpertShape, slots: int) -> None:
        self.slot_of = np.full(shape.experts, -1, np.int32)
        block = arena.empty([slots * shape.unit], torch.uint8)
        super().__init__(products, shape, block, arena.load(self.slot_of))

    def put(self, number: int, expert: Expert, slot: int) -> None:
        """In place of the one that has this slot. `publish` must follow, before any step."""
        self.slot_of[self.slot_of == slot] = -1
        unit = self._shape.unit
        for site, start in zip(expert, self._shape.starts, strict=True):
            block = self._block[slot * unit + start : (slot + 1) * unit]
            self._products.streamer.load(block, Chosen.of(site.rows), site)
        self.slot_of[number] = slot

    def publish(self) -> None:
        self._products.device.upload(self.slot_of, self._table)
