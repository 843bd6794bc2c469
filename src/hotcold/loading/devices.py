"""From the user's choice of device to a transformer: place, check, load, or fall back."""

import gc
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np

from hotcold.backends import gpu
from hotcold.backends.cpu import CpuBackend
from hotcold.config import ModelConfig
from hotcold.errors import InputError, ModelError
from hotcold.formats.packed import PackedFile
from hotcold.formats.profile import read_profile
from hotcold.loading.options import LoadOptions
from hotcold.loading.ram import Ram
from hotcold.model.transformer import SparseTokens, Transformer
from hotcold.placement.demand import packed_demand
from hotcold.placement.hardware import VRAM_MARGIN, Hardware, probe
from hotcold.placement.index import place_demand
from hotcold.placement.pinned import pinned_bytes
from hotcold.placement.placement import Placement
from hotcold.progress import say
from hotcold.weights.budget import GIB
from hotcold.weights.contents import OnGpu

if TYPE_CHECKING:
    from hotcold.backends.gpu.device import Device
    from hotcold.model.gpu.placed import PlacedTransformer

_BUDGET_STEP = 64 << 20  # free memory wavers, and each new budget is solved anew
_ATTEMPTS, _SHRINK = 4, 0.75  # to load; each takes at most this share of the last one's VRAM
# An emulated GPU's own speeds mean nothing. With free waits, any share pays.
_EMULATED = Hardware(
    "", cpu_bandwidth=50, gpu_bandwidth=1000, link_bandwidth=25, sync_microseconds=0
)
_TOO_SMALL = "The VRAM budget is too small for one layer, so the model runs on the CPU."


def may_use_gpu(options: LoadOptions) -> bool:
    if options.device == "cpu" or options.vram_budget == 0:
        return False
    return options.device != "auto" or gpu.has_driver()


def build(
    packed: PackedFile,
    ram: Ram,
    cpu: CpuBackend,
    config: ModelConfig,
    context: int,
    sparsity: float | None,
    sparse_tokens: SparseTokens,
    options: LoadOptions,
) -> tuple[Transformer, str]:
    """The transformer, and its device: "cpu" if no layer is anywhere else."""
    setting, auto = packed.manifest.setting(sparsity), options.device == "auto"
    counts = None if options.profile is None else read_profile(Path(options.profile), packed)
    tokens = max(options.kv_tokens or 0, context)

    def on_cpu() -> tuple[Transformer, str]:
        weights = ram.open(tokens)
        model = Transformer(
            cpu,
            config,
            weights.outer(),
            weights.layers(),
            setting,
            sparse_tokens=sparse_tokens,
            stream=ram.stream,
        )
        ram.fill(counts)
        return model, "cpu"

    if not may_use_gpu(options):
        if auto and options.vram_budget:
            say("There is no GPU to use the VRAM budget, so the model runs on the CPU.")
        return on_cpu()
    if cpu.kv_cache != "f16":
        say(f"A GPU has no {cpu.kv_cache} KV cache, so the model runs on the CPU.")
        return on_cpu()

    def on_gpu(placement: Placement) -> "PlacedTransformer":
        from hotcold.model.gpu.check import check_kinds
        from hotcold.model.gpu.fallback import FallingBack
        from hotcold.model.gpu.placed import PlacedTransformer

        ram.measure(pinned_bytes(config, placement) if device.kind == "cuda" else 0)
        held, experts = held_by_gpu(config, placement)
        # The CPU can take over in mid-run only if RAM holds all the weights, and this context.
        alone = ram.decide(tokens, OnGpu())
        may_fall_back = auto and alone.tiers is None and alone.tokens == tokens
        weights = ram.open(tokens, held)
        if options.device != "emulated":  # which tests compare in full
            layers = list(packed.layers())
            placed, streaming = placement.layers, placement.streaming
            check_kinds(cpu, device, config, packed.outer(), layers, placed, streaming)
        kind: Callable[..., PlacedTransformer] = PlacedTransformer
        if may_fall_back:
            kind = partial(FallingBack, read_layers=packed.layers)
        model = kind(
            cpu,
            device,
            config,
            weights.outer(),
            weights.layers(),
            setting=setting,
            placement=placement,
            kv_tokens=tokens,
            sparse_tokens=sparse_tokens,
            stream=ram.stream,
        )
        ram.fill(counts, experts)
        return model

    try:
        device = gpu.open_device("cuda" if auto else options.device)
        reset, ffn = options.reset_gpu_index, not options.disable_gpu_index
        hardware = hardware_of(cpu, device, reset)
        demand = packed_demand(packed, sparsity, counts)

        def place_in(room: int) -> Placement:
            return place_demand(demand, hardware, room, tokens, reset=reset, ffn=ffn)

        placement = place_in(vram_room(device, options.vram_budget))
        if not placement.vram:
            say(placement.limit or _TOO_SMALL)
            ram.measure()  # the GPU's libraries stay loaded
            return on_cpu()
        if placement.limit:
            say(placement.limit)
        model = _load_shrinking(device, placement, place_in, on_gpu)
    except (InputError, ModelError):  # the file's or the budget's fault, on any device
        raise
    except Exception as error:  # drivers and compilers fail in many ways
        give_up_gpu(error, options)
    else:
        if not options.quiet or len(model.gpu_layers) < config.layers:
            say(_summary(model))
        return model, device.kind
    ram.measure()  # out here, where no traceback keeps the failed model's memory
    return on_cpu()


def give_up_gpu(error: Exception, options: LoadOptions) -> None:
    """Raises if the user asked for it by name."""
    if options.device != "auto":
        raise gpu.DeviceError(f"the GPU cannot be used: {cause(error)}") from error
    say(f"Warning: the GPU cannot be used, so the model runs on the CPU: {cause(error)}")


def _load_shrinking(
    device: "Device",
    placement: Placement,
    place_in: Callable[[int], Placement],
    load: Callable[[Placement], "PlacedTransformer"],
) -> "PlacedTransformer":
    """Places less and tries again if VRAM runs out, as when another program has just taken some."""
    for attempt in range(_ATTEMPTS):
        try:
            model = load(placement)
        except gpu.OutOfMemory as error:
            message = str(error)
        else:
            if attempt:
                say("Warning: the GPU ran out of memory, so less of the model was placed on it.")
            return model
        gc.collect()  # the failed model's VRAM
        placement = place_in(min(int(_SHRINK * placement.vram), vram_room(device, None)))
        if not placement.vram:
            break
    raise gpu.OutOfMemory(message)


def _summary(model: "PlacedTransformer") -> str:
    config, device, placement = model.config, model.device, model.placement
    pairs = zip(placement.layers, config.layer_specs, strict=True)
    share = fmean([len(placed.hot) / spec.units for placed, spec in pairs if spec.units] or [1])
    line = (
        f"{device.name}: {len(model.gpu_layers)} of {config.layers} layers and {share:.0%} of the "
        f"{'experts' if config.routed else 'neurons'}, "
        f"in {(model.vram + device.overhead) / GIB:.2f} GiB of VRAM"
    )
    if movable := len(placement.movable_ffns):
        line += f", with {movable} more of the FFNs until the KV cache needs their room"
    if len(model.gpu_layers) < config.layers:
        line += "; the other layers run on the CPU"
    return line


def held_by_gpu(config: ModelConfig, placement: Placement) -> tuple[OnGpu, np.ndarray]:
    """What RAM need not hold, and flags for the experts among it, (layers, experts)."""
    experts, whole = np.zeros((config.layers, config.ffn_units), bool), []
    for index, (spec, placed) in enumerate(zip(config.layer_specs, placement.layers, strict=True)):
        if spec.experts:
            experts[index, placed.hot] = True
        # A layer's own embedding stays on the host, and so do the thresholds of cold experts.
        if placed.on_gpu and len(placed.hot) == spec.units and not (spec.experts or spec.tables):
            whole.append(index)
    first = [placed.on_gpu for placed in placement.layers].index(True)
    return OnGpu(first, tuple(whole), int(experts.sum())), experts


def cause(error: Exception) -> str:
    """One line of it."""
    if isinstance(error, gpu.DeviceError):
        return str(error)
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def hardware_of(cpu: CpuBackend, device: "Device", reset: bool = False) -> Hardware:
    """This machine with this GPU, measured once and then cached."""
    if device.kind == "emulated":
        return replace(_EMULATED, name=device.name, vram=device.total_bytes / GIB)
    return probe(cpu, device, reset)


def vram_room(device: "Device", gib: float | None) -> int:
    """The bytes of a budget that placement may fill."""
    free = device.free_bytes()
    budget = (free - VRAM_MARGIN) // _BUDGET_STEP * _BUDGET_STEP
    if gib is not None and gib * GIB <= free:
        budget = int(gib * GIB)
    elif gib is not None:
        say(f"Only {free / GIB:.2f} GiB of VRAM are free, so the budget is lowered to fit.")
    return max(0, budget - device.overhead)
