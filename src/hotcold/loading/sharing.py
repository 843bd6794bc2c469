"""One RAM budget and one VRAM budget for several models, of which only some may fit at once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from hotcold.backends import gpu
from hotcold.backends.cpu import CpuBackend
from hotcold.errors import InputError
from hotcold.formats.packed import PackedFile
from hotcold.loading.context import fitting_context
from hotcold.loading.devices import (
    give_up_gpu,
    hardware_of,
    held_by_gpu,
    may_use_gpu,
    vram_room,
)
from hotcold.loading.options import LoadOptions, check_pool
from hotcold.loading.ram import Ram, budget_bytes
from hotcold.placement.demand import packed_demand
from hotcold.placement.hardware import Hardware
from hotcold.placement.index import place_demand
from hotcold.placement.pinned import pinned_bytes
from hotcold.system.memory import own_memory_bytes
from hotcold.weights.budget import GIB, MIB, REQUEST_BYTES, Tiers, gib_above, working_bytes
from hotcold.weights.contents import OnGpu


@dataclass(frozen=True)
class Footprint:
    """In bytes."""

    ram: int = 0
    vram: int = 0

    def holds(self, others: Iterable["Footprint"]) -> bool:
        ram = vram = 0
        for other in others:
            ram, vram = ram + other.ram, vram + other.vram
        return ram <= self.ram and vram <= self.vram


class Plan(NamedTuple):
    need: Footprint  # with one whole context
    options: LoadOptions  # that keep this context and placement within a smaller allotment
    tiers: Tiers | None  # if weights stay on disk


def allot(room: Footprint, need: Footprint, others: Sequence[Footprint]) -> Footprint:
    """A model's need, and an equal part of the RAM that would be left beside the largest `others`
    that fit with it. So any two models whose needs fit together still do, and so do all of them."""
    group = [need]
    for other in sorted(others, key=lambda other: -other.ram):
        if room.holds([*group, other]):
            group.append(other)
    left = room.ram - sum(member.ram for member in group)
    return replace(need, ram=need.ram + left // len(group))


def _for_waiting(ram: int) -> int:
    """Of the budget's bytes, those for requests that have yet to reach their model."""
    return min(max(ram // 32, REQUEST_BYTES), 512 * MIB)


class SharedBudget:
    """Measured once, before any model is loaded. `room` is what the models have together."""

    def __init__(self, options: LoadOptions) -> None:
        self._cpu = CpuBackend(options.threads, kv_cache=options.kv_cache)  # runs no model
        self._hardware: Hardware | None = None
        self._overhead = 0  # bytes of VRAM that each model takes beside its placement
        vram = self._open_gpu(options)  # first, since its libraries take hundreds of MiB of RAM
        ram = max(budget_bytes(options) - own_memory_bytes(), 0)
        self.for_waiting = _for_waiting(ram)
        self.room = Footprint(max(ram - self.for_waiting, 0), vram)

    def plan(self, packed: PackedFile, options: LoadOptions) -> Plan:
        """For a model that runs as it would with all the room. Only the file's header is read."""
        config = packed.config
        named = options.context and min(options.context, config.context)
        options = replace(options, context=named, allotment=self.room.ram, reset_gpu_index=False)
        ram = Ram(packed, self._cpu, options)
        context = named or fitting_context(config, ram, options)
        tokens = options.kv_tokens or context
        check_pool(tokens, context)
        vram, pinned, held = self._place(packed, options, tokens)
        ram.measure(pinned)
        division = ram.decide(tokens, held)
        if division.refusal:
            least = int(division.least * GIB)
            raise InputError(
                f"the RAM budget is too small: with a context of {division.tokens} tokens (see -c) "
                f"this model needs at least {gib_above(least + _for_waiting(least * 9 // 8)):g} GiB"
            )
        need = self.room.ram  # with weights on disk, it has a use for all of it
        if not division.tiers:
            states = ram.state_bytes(division.tokens, held.first_layer)
            need = working_bytes(config) + pinned + packed.mapped_size + states
        options = replace(
            options,
            context=min(context, division.tokens),
            device=options.device if vram else "cpu",
            vram_budget=vram / GIB,
        )
        return Plan(Footprint(need, vram), options, division.tiers)

    def _open_gpu(self, options: LoadOptions) -> int:
        """Returns the VRAM budget in bytes."""
        if not may_use_gpu(options) or options.kv_cache != "f16":
            return 0
        try:
            device = gpu.open_device("cuda" if options.device == "auto" else options.device)
            self._hardware = hardware_of(self._cpu, device, options.reset_gpu_index)
        except Exception as error:  # drivers and compilers fail in many ways
            give_up_gpu(error, options)
            return 0
        self._overhead = device.overhead
        return vram_room(device, options.vram_budget) + device.overhead

    def _place(
        self, packed: PackedFile, options: LoadOptions, tokens: int
    ) -> tuple[int, int, OnGpu]:
        """The VRAM that a model would take if it had all, the RAM that it would pin, and what it
        would put on the GPU."""
        if self._hardware:
            demand = packed_demand(packed, options.sparsity, None)
            room, ffn = self.room.vram - self._overhead, not options.disable_gpu_index
            placement = place_demand(demand, self._hardware, room, tokens, ffn=ffn)
            if placement.vram:
                held, _ = held_by_gpu(packed.config, placement)
                return placement.vram + self._overhead, pinned_bytes(packed.config, placement), held
        return 0, 0, OnGpu()
