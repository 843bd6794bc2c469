"""From the user's choice of device to a transformer: place, check, load, or fall back."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hotcold.backends import gpu
from hotcold.backends.cpu import CpuBackend
from hotcold.config import ModelConfig
from hotcold.engine.options import LoadOptions
from hotcold.engine.ram import Ram
from hotcold.errors import InputError, ModelError
from hotcold.formats.packed import PackedFile
from hotcold.formats.profile import Profile, read_profile
from hotcold.formats.weights import LayerWeights
from hotcold.layer_spec import ExpertsSpec
from hotcold.model.transformer import Transformer
from hotcold.progress import say
from hotcold.weights.contents import OnGpu

if TYPE_CHECKING:
    from hotcold.backends.gpu.device import Device
    from hotcold.placement.hardware import GpuRates, Hardware
    from hotcold.placement.placement import Placement

_GIB = 1 << 30
_BUDGET_STEP = 64 << 20  # free memory wavers, and each new budget is solved anew


def may_use_gpu(wish: LoadOptions) -> bool:
    if wish.device == "cpu" or wish.vram_budget == 0:
        return False
    return wish.device != "auto" or gpu.has_driver()


def build(
    packed: PackedFile,
    ram: Ram,
    cpu: CpuBackend,
    config: ModelConfig,
    context: int,
    sparsity: float | None,
    wish: LoadOptions,
) -> tuple[Transformer, str]:
    """The transformer, and its device: "cpu" if no layer is anywhere else."""
    setting, auto = packed.manifest.setting(sparsity), wish.device == "auto"
    counts = None if wish.profile is None else read_profile(Path(wish.profile), packed)
    tokens = wish.kv_tokens or context

    def on_cpu() -> tuple[Transformer, str]:
        weights = ram.open(tokens)
        model = Transformer(cpu, config, weights.outer(), weights.layers(), setting)
        ram.finish(model, counts)
        return model, "cpu"

    if not may_use_gpu(wish):
        if auto and wish.vram_budget:
            say("There is no GPU to use the VRAM budget, so the model runs on the CPU.")
        return on_cpu()
    if cpu.kv_cache != "f16":
        say(f"A GPU has no {cpu.kv_cache} KV cache, so the model runs on the CPU.")
        return on_cpu()
    try:
        device = gpu.open_device("cuda" if auto else wish.device)
        placement = _place(packed, cpu, device, tokens, sparsity, counts, wish)
        if placement.limit:
            say(placement.limit)
        if not placement.layers[-1].attention:
            if not placement.limit:
                say("The VRAM budget is too small for one layer, so the model runs on the CPU.")
            return on_cpu()
        from hotcold.model.gpu.check import check_kinds
        from hotcold.model.gpu.fallback import FallingBack
        from hotcold.model.gpu.placed import PlacedTransformer
        from hotcold.placement.memory import units

        held, experts = _held_by_gpu(config, placement)
        weights = ram.open(tokens, held)
        if wish.device != "emulated":  # which tests compare in full
            check_kinds(
                cpu, device, config, packed.outer(), list(packed.layers()), placement.layers
            )
        parts = config, weights.outer(), weights.layers(), setting, placement, tokens
        model = (FallingBack if auto else PlacedTransformer)(cpu, device, *parts)
        if isinstance(model, FallingBack):
            model.read_layers = partial(_checked_layers, packed)
        ram.finish(model, counts, experts)
    except (InputError, ModelError):  # the file's or the budget's fault, on any device
        raise
    except Exception as error:  # drivers and compilers fail in many ways
        if not auto:
            raise gpu.DeviceError(f"the GPU cannot be used: {cause(error)}") from error
        say(f"Warning: the GPU cannot be used, so the model runs on the CPU: {cause(error)}")
        return on_cpu()
    on_gpu = len(model.gpu_layers)
    if not wish.quiet or on_gpu < config.layers:
        hot = [
            len(p.hot) / units(s) for p, s in zip(placement.layers, config.layer_specs, strict=True)
        ]
        say(
            f"{device.name}: {on_gpu} of {config.layers} layers and {sum(hot) / len(hot):.0%} of "
            f"the {'experts' if config.mixture else 'neurons'}, "
            f"in {(model.vram + device.overhead) / _GIB:.2f} GiB of VRAM"
            + ("; the other layers run on the CPU" if on_gpu < config.layers else "")
        )
    return model, device.kind


def _held_by_gpu(config: ModelConfig, placement: "Placement") -> tuple[OnGpu, np.ndarray]:
    """And flags for the experts there, (layers, experts)."""
    from hotcold.placement.memory import units

    experts, whole = np.zeros((config.layers, config.ffn_units), bool), []
    for index, (spec, placed) in enumerate(zip(config.layer_specs, placement.layers, strict=True)):
        if routed := isinstance(spec.ffn, ExpertsSpec):
            experts[index, placed.hot] = True
        # A layer's own embedding stays on the host, and so do the thresholds of cold experts.
        if len(placed.hot) == units(spec) and not (routed or config.layer_input_size):
            whole.append(index)
    first = [placed.attention for placed in placement.layers].index(True)
    return OnGpu(first, tuple(whole), int(experts.sum())), experts


def _checked_layers(packed: PackedFile) -> Iterator[LayerWeights]:
    packed.verify()
    return packed.layers()


def cause(error: Exception) -> str:
    """One line of it."""
    if isinstance(error, gpu.DeviceError):
        return str(error)
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def hardware_of(cpu: CpuBackend, device: "Device", reset: bool = False) -> "Hardware":
    """This machine with this GPU, measured once and then cached."""
    from hotcold.placement.hardware import Hardware, probe

    if device.kind == "emulated":  # its own speeds mean nothing; with free waits, any share pays
        return Hardware(device.name, 50, 0, device.total_bytes / _GIB, 1000, 25, 0)
    return probe(cpu, _Probed(device.name, device.total_bytes, device), reset)


class _Probed(NamedTuple):
    name: str
    total_bytes: int
    device: "Device"

    def measure(self) -> "GpuRates":
        from hotcold.backends.gpu.rates import measure
        from hotcold.placement.hardware import GpuRates

        return GpuRates(*measure(self.device))


def _place(
    packed: PackedFile,
    cpu: CpuBackend,
    device: "Device",
    tokens: int,
    sparsity: float | None,
    counts: Profile | None,
    wish: LoadOptions,
) -> "Placement":
    from hotcold.placement.index import place

    hardware, ffn = hardware_of(cpu, device, wish.reset_gpu_index), not wish.disable_gpu_index
    room = _room(device, wish.vram_budget)
    return place(packed, hardware, room, tokens, sparsity, counts, wish.reset_gpu_index, ffn)


def _room(device: "Device", gib: float | None) -> int:
    """The bytes of a budget that placement may fill."""
    from hotcold.placement.hardware import VRAM_MARGIN

    free = device.free_bytes()
    budget = (free - VRAM_MARGIN) // _BUDGET_STEP * _BUDGET_STEP
    if gib is not None and gib * _GIB <= free:
        budget = int(gib * _GIB)
    elif gib is not None:
        say(f"Only {free / _GIB:.2f} GiB of VRAM are free, so the budget is lowered to fit.")
    return max(0, budget - device.overhead)
