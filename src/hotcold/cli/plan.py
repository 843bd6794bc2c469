"""`hotcold plan`."""

import os
from dataclasses import asdict, astuple
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hotcold import store
from hotcold.api import open_packed
from hotcold.backends import gpu
from hotcold.backends.cpu import CpuBackend
from hotcold.cli import options
from hotcold.cli.output import print_json, table
from hotcold.engine.devices import cause, hardware_of
from hotcold.engine.loaded import default_context, fitting_context
from hotcold.engine.options import LoadOptions
from hotcold.engine.ram import Ram, default_budget, less_margin, process_bytes
from hotcold.engine.sampler import check_number
from hotcold.errors import InputError
from hotcold.formats.packed import PackedFile
from hotcold.formats.profile import read_profile
from hotcold.placement import hardware, shapes
from hotcold.placement.demand import Demand, demand_of
from hotcold.placement.hardware import GIB, VRAM_MARGIN, Hardware
from hotcold.placement.index import place_demand
from hotcold.placement.report import Plan, make_plan, with_disk
from hotcold.progress import printable, say
from hotcold.weights.disk import PIECE, Disk, rate_in

_MODEL = f"A model as for `run`, a shape's .json file, or one of: {', '.join(shapes.NAMED)}."
_HARDWARE = f"{', '.join(hardware.NAMED)} or a JSON file. By default, this machine."
_POSITION = 256  # tokens


def plan(
    model: Annotated[str | None, Argument(metavar="MODEL", help=_MODEL)] = None,
    model_option: options.ModelOption = None,
    machine_name: Annotated[
        str | None, Option("--hardware", metavar="NAME|FILE", help=_HARDWARE)
    ] = None,
    vram_budget: options.VramBudget = None,
    ram_budget: options.RamBudget = None,
    context: Annotated[
        int, Option("-c", "--ctx-size", min=0, help="Tokens of KV cache; 0: as `run` takes.")
    ] = 0,
    position: Annotated[
        int | None, Option(min=1, help=f"Tokens before the one predicted; {_POSITION} by default.")
    ] = None,
    sparsity: options.Sparsity = "auto",
    weights: Annotated[str | None, Option(help="For a shape: auto, q4, q8 or f16.")] = None,
    profile: Annotated[
        Path | None, Option(metavar="FILE", help="Place by these firing counts.")
    ] = None,
    reset: options.ResetGpuIndex = False,
    no_ffn: options.DisableGpuIndex = False,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Show what would lie on the GPU, in RAM and on disk, and predict tokens a second."""
    name, level = options.chosen_model(model, model_option), options.parsed_sparsity(sparsity)
    if vram_budget is not None:
        check_number("--vram-budget", vram_budget, 0, 1e6)
    if ram_budget is not None:
        check_number("--ram-budget", ram_budget, 0, 1e6)
    described = None if machine_name is None else hardware.named_or_read(machine_name)
    demand, path = _demand(name, weights, level, profile, threads)
    config = demand.config
    if not context and path and not described:
        packed, loading = PackedFile(path, check=False), LoadOptions(ram_budget=ram_budget)
        context = fitting_context(config, Ram(packed, CpuBackend(1), loading), loading)
    context = context or default_context(config)
    check_number("context", context, 2, config.context, whole=True)
    position = position or min(_POSITION, context)
    check_number("--position", position, 1, context, whole=True)

    if described:
        machine, free, overhead = described, int(described.vram * GIB), 0
    else:
        machine, free, overhead = _here(threads, reset)
    if vram_budget and not machine.vram:
        raise InputError(f"{machine.name} has no VRAM to budget: name a machine with --hardware")
    if vram_budget and vram_budget > machine.vram:
        raise InputError(f"--vram-budget exceeds the {machine.vram:.4g} GiB of {machine.name}")
    budget = free - VRAM_MARGIN if vram_budget is None else int(vram_budget * GIB)
    budget = max(0, budget - overhead)
    placement = place_demand(demand, machine, budget, context, reset, ffn=not no_ffn)
    report = make_plan(demand, machine, placement, budget, context, position)
    if (ram := _ram_budget(ram_budget, described)) is not None:
        rate = partial(_disk_rate, machine, path)
        report = with_disk(report, demand, placement, ram - process_bytes(config), rate)
    if as_json:
        facts = {key: value for key, value in vars(machine).items() if key != "timings"}
        if report.disk:
            facts["disk_bandwidth"] = report.disk.disk_bandwidth
        print_json({"model": name, "hardware": facts, "ram_budget_bytes": ram, **asdict(report)})
    else:
        print(printable(_describe(name, machine, report, ram)))


def _demand(
    name: str, weights: str | None, level: float | str, profile: Path | None, threads: int | None
) -> tuple[Demand, Path | None]:
    """And the packed file, unless it is a shape."""
    shape = None if os.path.lexists(name) else shapes.NAMED.get(name.lower())
    if name.lower().endswith(".json"):
        shape = shapes.read_shape(Path(name))
    if shape:
        if profile:
            raise InputError("--profile needs the packed model that it was recorded with")
        return shape.demand("auto" if weights is None else weights, level), None
    if weights is not None:
        raise InputError("--weights is for shapes: `prepare --weights` sets a packed model's")
    packed = open_packed(name, threads, quiet=False, check=False)
    counts = None if profile is None else read_profile(profile, packed)
    layers = list(packed.layers())
    return demand_of(packed.manifest, packed.outer(), layers, level, counts), packed.path


def _ram_budget(gib: float | None, described: Hardware | None) -> int | None:
    """In bytes, or None if the machine's memory is unknown."""
    if gib is not None:
        return int(gib * GIB)
    if described:
        return less_margin(int(described.ram * GIB)) if described.ram else None
    return default_budget()


def _disk_rate(machine: Hardware, path: Path | None, size: int) -> float:
    """Measured on the model's own file, or for a shape in the folder where it would be kept."""
    if machine.disk_bandwidth:
        return machine.disk_bandwidth
    size = min(size, PIECE)
    return (Disk(path).rate(size) if path else rate_in(store.folder(), size)) / 1e9


def _here(threads: int | None, reset: bool) -> tuple[Hardware, int, int]:
    """This machine, its free VRAM, and the bytes of a budget that the GPU's libraries take."""
    cpu = CpuBackend(threads)
    if gpu.has_driver():
        try:
            device = gpu.open_device("cuda")
            return hardware_of(cpu, device, reset), device.free_bytes(), device.overhead
        except Exception as error:  # drivers and compilers fail in many ways
            say(f"Warning: the GPU cannot be used, so the plan is for the CPU: {cause(error)}")
    return hardware.probe(cpu, reset=reset), 0, 0


def _describe(name: str, machine: Hardware, report: Plan, ram: int | None) -> str:
    speeds = f"Host memory reads at {machine.cpu_bandwidth:.1f} GB/s"
    if machine.vram:
        speeds += f", the GPU's at {machine.gpu_bandwidth:.0f} and the link at "
        speeds += f"{machine.link_bandwidth:.1f}; a round trip takes "
        speeds += f"{machine.sync_microseconds:.0f} microseconds and a launch "
        speeds += f"{machine.launch_microseconds:.1f}"
    rates = (
        [way, f"{rate:.2f}", *(_amount(size / 1e6) for size in sizes), _whole(launches)]
        for way, rate, *sizes, launches in map(astuple, report.strategies)
    )
    count, resident = len(report.layers), sum(layer.attention_on_gpu for layer in report.layers)
    units, work, share = "neurons", "activations", report.gpu_neurons
    if report.gpu_experts is not None:
        units, work, share = "experts", "picks", report.gpu_experts
    lines = [
        f"{name} on {machine.name}",
        speeds,
        f"VRAM budget {report.budget_bytes / GIB:.2f} GiB, context {report.context}"
        + ("" if ram is None else f", RAM budget {ram / GIB:.2f} GiB"),
        "",
        _tiers(report),
        "",
        f"On the GPU: the attention of {resident} of {count} layers, and {share:.1%} of {units}",
        f"Predicted: {report.predicted_gpu_activations:.1%} of {work} on the GPU, and "
        f"{report.predicted_skipped:.1%} of block weights skipped",
        "",
        f"Predictions, not measurements, for one token after {report.position}:",
        table(["", "tokens/s", "MB read by CPU", "by GPU", "over the link", "launches"], rates),
    ]
    if report.limit and report.budget_bytes:
        lines.append(report.limit)
    if not machine.timings:
        lines.append("These take every read to run at the full bandwidth, so expect less.")
    if report.gpu_bytes and report.profiled_layers < count:
        missing = count - report.profiled_layers
        lines.append(f"{missing} layers have no firing counts, so their {units} count as equal.")
    if disk := report.disk:
        source = "the disk" if machine.disk_bandwidth else "this machine's disk"
        lines += [
            "",
            "The CPU's part exceeds the RAM budget, which the rates above leave out. A token finds "
            f"{disk.predicted_hit_rate:.0%} of its {disk.part} in RAM,",
            f"and reads {disk.predicted_disk_bytes / 1e6:,.0f} MB from {source} at "
            f"{disk.disk_bandwidth:.2f} GB/s. Predicted with that: "
            f"{disk.predicted_tokens_per_second:.2f} tokens/s.",
        ]
        if not disk.runs:
            lines.append("The RAM budget is too small even for what must stay in RAM.")
    return "\n".join(lines)


def _tiers(report: Plan) -> str:
    rows = [(part.name, part.gpu_bytes, part.cpu_bytes, 0) for part in report.parts]
    on_disk = report.disk.stored_bytes if report.disk else 0
    if report.disk:  # a dense model's layers go there whole, with some of each part
        rows.append((f"{report.disk.part} moved to disk", 0, -on_disk, on_disk))
    rows.append(("total", report.gpu_bytes, report.cpu_bytes - on_disk, on_disk))
    cells = ([name, *(_amount(size / 2**20) for size in sizes)] for name, *sizes in rows)
    return table(["MiB", "GPU", "RAM", "disk"], cells)


def _amount(size: float) -> str:
    return f"{size:,.1f}" if size else "-"


def _whole(count: float) -> str:
    return f"{count:,.0f}" if count else "-"
