"""`hotcold plan`."""

import os
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hotcold import store
from hotcold.api import find_packed, open_packed
from hotcold.backends import gpu
from hotcold.backends.cpu import CpuBackend
from hotcold.cli import options
from hotcold.cli.output import print_json
from hotcold.cli.plan_text import describe
from hotcold.errors import InputError, check_number
from hotcold.formats.packed import PackedFile
from hotcold.formats.profile import read_profile
from hotcold.loading.context import fitting_context, longest_context
from hotcold.loading.devices import cause, hardware_of, held_by_gpu, pinned_bytes, vram_room
from hotcold.loading.options import LoadOptions
from hotcold.loading.ram import Division, Ram, default_budget, less_margin, process_bytes
from hotcold.loading.state_sizes import StateSizes
from hotcold.offline.forecast import predicted_file
from hotcold.offline.recipe import make_recipe
from hotcold.placement import hardware
from hotcold.placement.blank import shape_demand
from hotcold.placement.costs import CostModel
from hotcold.placement.demand import Demand, packed_demand
from hotcold.placement.hardware import Hardware
from hotcold.placement.index import place_demand
from hotcold.placement.on_disk import shape_sizes
from hotcold.placement.placement import Placement
from hotcold.placement.report import Plan, make_plan, with_disk
from hotcold.progress import printable, say
from hotcold.sources import shapes
from hotcold.sources.source import locate
from hotcold.weights.budget import GIB, divide, gib_above
from hotcold.weights.contents import OnGpu
from hotcold.weights.disk import PIECE, Disk, rate_in

_MODEL = f"A model as for `run`, a shape's .json file, or one of: {', '.join(shapes.NAMED)}."
_HARDWARE = f"{', '.join(hardware.NAMED)} or a JSON file. By default, this machine."
_POSITION = 256  # tokens
_AMPLE_RAM = 1e6  # GiB


@options.with_load_flags(without=("sparse_prefill", "device", "kv_cache", "speculate"))
def plan(
    model: Annotated[str | None, Argument(metavar="MODEL", help=_MODEL)] = None,
    model_option: options.ModelOption = None,
    machine_name: Annotated[
        str | None, Option("--hardware", metavar="NAME|FILE", help=_HARDWARE)
    ] = None,
    position: Annotated[
        int | None, Option(min=1, help=f"Tokens before the one predicted; {_POSITION} by default.")
    ] = None,
    weights: Annotated[str | None, Option(help="For a shape: auto, q4, q8 or f16.")] = None,
    profile: Annotated[
        Path | None, Option(metavar="FILE", help="Place by these firing counts.")
    ] = None,
    as_json: options.Json = False,
    *,
    loading: LoadOptions,
) -> None:
    """Show what would lie on the GPU, in RAM and on disk, and predict tokens a second."""
    name = options.chosen_model(model, model_option)
    described = None if machine_name is None else hardware.named_or_read(machine_name)
    ram_bytes = _ram_budget(loading.ram_budget, described)
    shape = _shape(name, weights)
    packed, ram = None if shape else _packed(name, loading), None
    if packed is None:
        if profile:
            raise InputError("--profile needs the packed model that it was recorded with")
        demand = _shape_demand(shape, weights, loading) if shape else _source_demand(name, loading)
        context = loading.context or longest_context(demand.config)
    else:
        if described:
            loading = replace(loading, ram_budget=_as_option(ram_bytes))
        # First, as in loading: a budget counts what the process holds at that point.
        ram = Ram(packed, CpuBackend(1), loading)
        context = loading.context or fitting_context(packed.config, ram, loading)
        counts = None if profile is None else read_profile(profile, packed)
        demand = packed_demand(packed, loading.sparsity, counts)
    check_number("context", context, 2, demand.config.context, whole=True)

    machine, budget = _machine(described, loading)
    if ram and budget and not described:  # a GPU of this machine will be used
        ram.measure(pinned_bytes(demand.config))
    reset, ffn = loading.reset_gpu_index, not loading.disable_gpu_index
    placement = place_demand(demand, machine, budget, context, reset=reset, ffn=ffn)
    held = held_by_gpu(demand.config, placement)[0] if placement.vram else OnGpu()
    division = ram.decide(context, held) if ram else None
    tokens = division.tokens if division else context  # the default RAM budget may cut it
    position = position or min(_POSITION, tokens)
    check_number("--position", position, 1, tokens, whole=True)
    host_cache = StateSizes(demand.config, CpuBackend(1), held.first_layer).least(tokens)
    costs = CostModel(demand, machine, position)
    report = make_plan(costs, placement, budget=budget, context=context, host_cache=host_cache)
    report = replace(report, context=tokens)
    division = division or _shape_division(demand, placement, report, ram_bytes)
    tiers, refusal = division.tiers, division.refusal
    if tiers and (tiers.on_disk or refusal):
        rate = partial(_disk_rate, machine, packed.path if packed else None)
        report = with_disk(report, demand, placement, tiers, runs=not refusal, rate=rate)
    if as_json:
        facts = {key: value for key, value in vars(machine).items() if key != "timings"}
        if report.disk:
            facts["disk_bandwidth"] = report.disk.disk_bandwidth
        budgets = {"ram_budget_bytes": ram_bytes, "least_ram_budget": division.least}
        print_json({"model": name, "hardware": facts, **budgets, **asdict(report)})
    else:
        print(printable(describe(name, machine, report, ram_bytes, refusal)))


def _shape(name: str, weights: str | None) -> shapes.Shape | None:
    """None if the name is a model's."""
    shape = None if os.path.lexists(name) else shapes.NAMED.get(name.lower())
    if name.lower().endswith(".json"):
        shape = hardware.read_dataclass(Path(name), shapes.Shape)
    if not shape and weights is not None:
        raise InputError("--weights is for shapes: `prepare --weights` sets a packed model's")
    return shape


def _packed(name: str, loading: LoadOptions) -> PackedFile | None:
    """None for a size that has no file. Comparing sizes should not mean preparing each."""
    if loading.bits is None:
        return open_packed(name, loading.threads, check=False)
    return find_packed(name, loading.bits)


def _shape_demand(shape: shapes.Shape, weights: str | None, loading: LoadOptions) -> Demand:
    weights = "auto" if weights is None else weights
    return shape_demand(shape, weights, loading.sparsity, make_recipe(weights, loading.bits).bits)


def _source_demand(name: str, loading: LoadOptions) -> Demand:
    from hotcold.offline.prepare import Preparation  # slow to import

    recipe = make_recipe(bits=loading.bits)
    # It refuses whatever `prepare` would.
    job = Preparation(locate(name), recipe, None, None, threads=1, quiet=True, sized=True).job
    say(
        f"{name} is not prepared at {recipe.bits:g} bits, so its sizes are estimates, and what "
        "`auto` sparsity would skip is not counted."
    )
    return predicted_file(job).blank.demand(0 if loading.sparsity == "auto" else loading.sparsity)


def _shape_division(
    demand: Demand, placement: Placement, report: Plan, budget: int | None
) -> Division:
    """An estimate, since the sizes in a file include its padding."""
    sizes, process = shape_sizes(demand, placement, report.cpu_bytes), process_bytes(demand.config)
    least = gib_above(process + min(sizes.least, sizes.total))
    if budget is None or sizes.total <= budget - process:
        return Division(report.context, None, least)
    refusal = None
    if sizes.least > budget - process:
        refusal = f"the RAM budget is too small: this model needs at least {least:g} GiB (see -c)"
    return Division(report.context, divide(sizes, budget - process), least, refusal)


def _as_option(budget: int | None) -> float:
    """A described machine's RAM budget in GiB. If it names no RAM, it has enough."""
    return _AMPLE_RAM if budget is None else min(budget / GIB, _AMPLE_RAM)


def _ram_budget(gib: float | None, described: Hardware | None) -> int | None:
    """In bytes, or None if the machine's memory is unknown."""
    if gib is not None:
        return int(gib * GIB)
    if described:
        return max(0, less_margin(int(described.ram * GIB))) if described.ram else None
    return default_budget()


def _disk_rate(machine: Hardware, path: Path | None, size: int) -> float:
    """Measured on the model's own file, or for a shape in the folder where it would be kept."""
    if machine.disk_bandwidth:
        return machine.disk_bandwidth
    size = min(size, PIECE)
    return (Disk(path).rate(size) if path else rate_in(store.folder(), size)) / 1e9


def _machine(described: Hardware | None, loading: LoadOptions) -> tuple[Hardware, int]:
    """And the bytes of its VRAM that placement may fill."""
    machine, room = (described, described.default_budget) if described else _here(loading)
    gib = loading.vram_budget
    if gib and not machine.vram:
        raise InputError(f"{machine.name} has no VRAM to budget: name a machine with --hardware")
    if gib is None or not described:
        return machine, room
    if gib > machine.vram:
        raise InputError(f"--vram-budget exceeds the {machine.vram:.4g} GiB of {machine.name}")
    return machine, int(gib * GIB)


def _here(loading: LoadOptions) -> tuple[Hardware, int]:
    cpu, reset = CpuBackend(loading.threads), loading.reset_gpu_index
    if gpu.has_driver():
        try:
            device = gpu.open_device("cuda")
            return hardware_of(cpu, device, reset), vram_room(device, loading.vram_budget)
        except Exception as error:  # drivers and compilers fail in many ways
            say(f"Warning: the GPU cannot be used, so the plan is for the CPU: {cause(error)}")
    return hardware.probe(cpu, reset=reset), 0
