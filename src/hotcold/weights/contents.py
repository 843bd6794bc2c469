"""Sorts a packed file's tensors by the tier that may hold them. Only the header is read."""

import re
from collections import defaultdict
from typing import NamedTuple

from hotcold.formats.checksums import LAST, TABLE
from hotcold.formats.expert_units import StoredExperts
from hotcold.formats.packed import PackedFile
from hotcold.weights.blocks import Block
from hotcold.weights.budget import Sizes, slot_bytes

# Padding, version 2's sketch of the head, and the copies of hot neurons, which only a GPU reads.
_UNUSED = re.compile(r"pad\.|sketch\.|layers\.\d+\.hot\b")
_LAYER = re.compile(r"layers\.(\d+)\.")


class OnGpu(NamedTuple):
    """What a GPU holds, and RAM therefore need not."""

    first_layer: int | None = None  # it runs the layers from this one on
    whole_layers: tuple[int, ...] = ()  # those of them that leave the CPU nothing to compute
    experts: int = 0


class Contents:
    def __init__(self, packed: PackedFile) -> None:
        self.config, file = packed.config, packed.file
        self.experts: dict[int, StoredExperts] = packed.stored_experts()
        left_out = {LAST, TABLE, *packed.ngram_tensors, *(s.name for s in self.experts.values())}
        names: dict[int | None, list[str]] = defaultdict(list)
        planes: dict[int, list[str]] = defaultdict(list)
        specs = enumerate(self.config.layer_specs)
        tables = {f"layers.{index}.{name}" for index, spec in specs for name in spec.tables}
        for name in file.names:
            if name in left_out or _UNUSED.match(name):
                continue
            layer = _LAYER.match(name)
            index = int(layer[1]) if layer else None
            if index is not None and name.rpartition(".")[0] in tables:
                # Its scales stay in RAM, and are not streamed with the layer.
                is_bits = file.array(name).dtype == "uint8"
                (planes[index] if is_bits else names[None]).append(name)
            else:
                names[index].append(name)
        self.outer = Block(file, names[None])
        self.tables = {index: Block(file, planes[index]) for index in sorted(planes)}
        # Without their routed experts and their tables.
        self.layers = {index: Block(file, names[index]) for index in range(self.config.layers)}

    def sizes(self, gpu: OnGpu | None = None) -> Sizes:
        """A mixture's layers all stay in RAM, and so do those that the CPU shares with a GPU."""
        first, whole, gpu_experts = gpu or OnGpu()
        layers = {index: block.size for index, block in self.layers.items()}
        passing = max((layers.pop(index) for index in whole), default=0)  # one buffer serves all
        streamable = {} if self.experts else {i: layers.pop(i) for i in list(layers)[:first]}
        resident = self.outer.size + passing + sum(layers.values())
        tables = {index: block.size for index, block in self.tables.items()}
        if not self.experts:
            return Sizes(resident, streamable, tables=tables)
        unit = max(stored.unit_bytes for stored in self.experts.values())
        return Sizes(
            resident,
            experts=sum(map(len, self.experts.values())) - gpu_experts,
            expert=unit,
            slot=slot_bytes(self.config, unit),
            tables=tables,
        )
