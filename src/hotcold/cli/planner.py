"""Does for `hotcold plan` what a load would do on a machine, without reading a weight."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from hotcold import store
from hotcold.backends import gpu
from hotcold.backends.cpu import CpuBackend
from hotcold.errors import InputError, check_number
from hotcold.formats.packed import PackedFile
from hotcold.loading.context import fitting_context
from hotcold.loading.devices import cause, hardware_of, held_by_gpu, vram_room
from hotcold.loading.options import LoadOptions
from hotcold.loading.ram import Ram, default_budget, less_margin
from hotcold.loading.state_sizes import StateSizes
from hotcold.offline.forecast import BlankRam
from hotcold.placement import hardware
from hotcold.placement.blank_file import BlankFile
from hotcold.placement.costs import CostModel
from hotcold.placement.demand import Demand
from hotcold.placement.hardware import Hardware
from hotcold.placement.index import place_demand
from hotcold.placement.pinned import pinned_bytes
from hotcold.placement.report import Plan, make_plan, with_disk
from hotcold.progress import say
from hotcold.weights.budget import GIB
from hotcold.weights.contents import OnGpu
from hotcold.weights.disk import PIECE, Disk, rate_in

POSITION = 256  # tokens
_AMPLE_RAM = 1e6  # GiB


class Outcome(NamedTuple):
    report: Plan
    least: float  # GiB: the least RAM budget that works
    refusal: str | None  # why it would not run. The report is then for that least budget


class Budgeted(NamedTuple):
    """A file under the RAM budget, before the machine is asked anything."""

    ram: Ram
    context: int
    path: Path | None  # if it exists


class Planner:
    """For the `described` machine, or else for this one, which is measured when it is needed."""

    def __init__(self, described: Hardware | None, loading: LoadOptions, position: int | None):
        self._described, self._loading, self._position = described, loading, position
        self.ram_bytes = _ram_budget(loading.ram_budget, described)
        self._disk_bandwidth = 0.0

    @property
    def machine(self) -> Hardware:
        return self._machine_and_vram[0]

    def budgeted(self, file: PackedFile | BlankFile) -> Budgeted:
        """First, as in loading: a budget counts what the process holds at that point."""
        loading, cpu = self._loading, CpuBackend(1)
        if self._described:
            loading = replace(loading, ram_budget=_as_option(self.ram_bytes))
        if isinstance(file, PackedFile):
            ram, path = Ram(file, cpu, loading), file.path
        else:
            ram, path = BlankRam(file, cpu, loading), None
        context = loading.context or fitting_context(file.config, ram, loading)
        check_number("context", context, 2, file.config.context, whole=True)
        return Budgeted(ram, context, path)

    def outcome(self, budgeted: Budgeted, demand: Demand) -> Outcome:
        (ram, context, path), (machine, budget) = budgeted, self._machine_and_vram
        reset, ffn = self._loading.reset_gpu_index, not self._loading.disable_gpu_index
        placement = place_demand(demand, machine, budget, context, reset=reset, ffn=ffn)
        if placement.vram:
            ram.measure(pinned_bytes(demand.config, placement))
        held = held_by_gpu(demand.config, placement)[0] if placement.vram else OnGpu()
        tokens, tiers, least, refusal, _ = ram.decide(context, held)  # which may cut the context
        position = self._position or min(POSITION, tokens)
        check_number("--position", position, 1, tokens, whole=True)
        host_cache = StateSizes(demand.config, CpuBackend(1), held.first_layer).least(tokens)
        costs = CostModel(demand, machine, position)
        report = make_plan(costs, placement, budget=budget, context=context, host_cache=host_cache)
        report = replace(report, context=tokens)

        def rate(size: int) -> float:
            """One measurement serves all sizes of a model."""
            known = machine.disk_bandwidth or self._disk_bandwidth
            self._disk_bandwidth = known or _disk_rate(path, size)
            return self._disk_bandwidth

        if tiers and (tiers.on_disk or refusal):
            report = with_disk(report, demand, placement, tiers, runs=not refusal, rate=rate)
        return Outcome(report, least, refusal)

    @cached_property
    def _machine_and_vram(self) -> tuple[Hardware, int]:
        """The bytes of it that placement may fill."""
        described, gib = self._described, self._loading.vram_budget
        machine, room = (described, described.default_budget) if described else _here(self._loading)
        if gib and not machine.vram:
            raise InputError(
                f"{machine.name} has no VRAM to budget: name a machine with --hardware"
            )
        if gib is None or not described:
            return machine, room
        if gib > machine.vram:
            raise InputError(f"--vram-budget exceeds the {machine.vram:.4g} GiB of {machine.name}")
        return machine, int(gib * GIB)


def _as_option(budget: int | None) -> float:
    """A described machine's RAM budget in GiB. If it names no RAM, it has enough."""
    return _AMPLE_RAM if budget is None else min(budget / GIB, _AMPLE_RAM)


def _ram_budget(gib: float | None, described: Hardware | None) -> int | None:
    """In bytes, or None if a described machine names no RAM."""
    if gib is not None:
        return int(gib * GIB)
    if described:
        return max(0, less_margin(int(described.ram * GIB))) if described.ram else None
    return default_budget()


def _disk_rate(path: Path | None, size: int) -> float:
    """Measured on the model's own file, or else in the folder where it would be kept."""
    size = min(size, PIECE)
    return (Disk(path).rate(size) if path else rate_in(store.folder(), size)) / 1e9


def _here(loading: LoadOptions) -> tuple[Hardware, int]:
    cpu, reset = CpuBackend(loading.threads), loading.reset_gpu_index
    if gpu.has_driver():
        try:
            device = gpu.open_device("cuda")
            return hardware_of(cpu, device, reset), vram_room(device, loading.vram_budget)
        except Exception as error:  # drivers and compilers fail in many ways
            say(f"Warning: the GPU cannot be used, so the plan is for the CPU: {cause(error)}")
    return hardware.probe(cpu, reset=reset), 0
