"""A layer's experts on a GPU. Each lies in a slot of one block, and a table says which."""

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


class ExpertSlots:
    """Kernels find an expert through the table, so one can replace another under a graph."""

    def __init__(
        self,
        products: Products,
        arena: Arena,
        spec: NeuronSpec,
        like: Expert,
        experts: int,
        slots: int,
    ) -> None:
        """All of a layer's `experts` have the shape of `like`."""
        self._products, self._spec = products, spec
        layouts = [Layout.of(site.rows, site=True) for site in like]
        self._starts = 0, layouts[0].nbytes
        self.unit = sum(layout.nbytes for layout in layouts)
        self._block = arena.empty([slots * self.unit], torch.uint8)
        self._sites = [
            Matrix.within(self._block[start:], layout)
            for start, layout in zip(self._starts, layouts, strict=True)
        ]
        self.slot_of = np.full(experts, -1, np.int32)
        self._table = arena.load(self.slot_of)

    def put(self, number: int, expert: Expert, slot: int) -> None:
        """In place of the one that has this slot. `publish` must follow, before any step."""
        self.slot_of[self.slot_of == slot] = -1
        for site, start in zip(expert, self._starts, strict=True):
            block = self._block[slot * self.unit + start : (slot + 1) * self.unit]
            self._products.streamer.load(block, Chosen.of(site.rows), site)
        self.slot_of[number] = slot

    def publish(self) -> None:
        self._products.device.upload(self.slot_of, self._table)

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
        routed = Routed(*picks, self._table, len(self._block) // self.unit, self.unit)
        project, (gate_up, down) = self._products.project, self._sites
        x = project(gate_up, x, cutoffs[0], sparse, None, counters, None, routed)
        return project(down, x, cutoffs[1], sparse, add_to, counters, self._spec, routed)
