"""A layer's quantized experts, which wait in a file until the layer is written and measured."""

import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hotcold.backends.cpu import CpuBackend
from hotcold.backends.cpu_experts import CpuExpert
from hotcold.formats.container import storing
from hotcold.formats.expert_units import UnitLayout, pack_unit, read_unit, unit_layout
from hotcold.formats.tensor_writer import PAGE
from hotcold.offline.resume import Resume
from hotcold.parts.common.weights import DiskExperts, Expert

GROUP_BYTES = 1 << 26  # of the experts that are in memory together, unless one is larger


class Spill:
    """The file has no name, so it goes with the last reference to it, or with the process."""

    def __init__(self, resume: Resume) -> None:
        self._target, folder = resume.target, resume.path("experts").parent
        with storing(self._target):
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._layout: UnitLayout = {}
        self._count = self._unit_bytes = 0

    def add(self, expert: Expert) -> None:
        self._layout = self._layout or unit_layout(expert)
        left = pack_unit(expert, self._layout)
        self._count, self._unit_bytes = self._count + 1, len(left)
        with storing(self._target):
            while len(left):
                left = left[self._file.write(left.data) :]

    def experts(self, selectors: Mapping[str, Mapping[str, Any]]) -> DiskExperts:
        """By site, `selectors` has the fields of `Site` that the experts share."""

        def read(number: int, unit: np.ndarray) -> Expert:
            self._file.seek(number * self._unit_bytes)
            left = unit
            while len(left) and (got := self._file.readinto(left.data)):
                left = left[got:]
            return read_unit(unit, self._layout, selectors)

        def fetch(picked: np.ndarray) -> Iterator[dict[int, CpuExpert]]:
            numbers, cpu = np.unique(picked).tolist(), CpuBackend(1)
            units = self._room(min(len(numbers), max(1, GROUP_BYTES // self._unit_bytes)))
            for first in range(0, len(numbers), len(units)):
                group = zip(numbers[first:], units, strict=False)
                yield {number: cpu.load_expert(read(number, unit)) for number, unit in group}

        return DiskExperts(self._count, lambda number: read(number, self._room(1)[0]), fetch)

    def _room(self, units: int) -> np.ndarray:
        """Aligned as they are in a packed file."""
        memory = np.empty(units * self._unit_bytes + PAGE, np.uint8)
        first = -memory.ctypes.data % PAGE
        return memory[first : first + units * self._unit_bytes].reshape(units, -1)


def in_groups(mapped: Sequence[Expert], let_go: Callable[[], None]) -> DiskExperts:
    """Those of a packed file, run as a `Spill`'s are. `let_go` drops the file's pages."""
    size = max(1, GROUP_BYTES // sum(site.rows.nbytes for site in mapped[0]))

    def fetch(picked: np.ndarray) -> Iterator[dict[int, CpuExpert]]:
        numbers, cpu = np.unique(picked).tolist(), CpuBackend(1)
        for first in range(0, len(numbers), size):
            yield {n: cpu.load_expert(mapped[n]) for n in numbers[first : first + size]}
            let_go()

    return DiskExperts(len(mapped), mapped.__getitem__, fetch)
