"""From the user's choice of device to a transformer: place, check, load, or fall back."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from hotcold.backends import gpu
from hotcold.backends.cpu import CpuBackend
from hotcold.config import ModelConfig
from hotcold.engine.options import LoadOptions
from hotcold.engine.ram import Ram
from hotcold.formats.packed import PackedFile
from hotcold.formats.profile import Profile, read_profile
from hotcold.model.transformer import Transformer
from hotcold.progress import say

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
    if config.recurrence or config.gated_attention:
        say("A GPU cannot run recurrent layers yet, so the model runs on the CPU.")
        return on_cpu()
    if cpu.kv_cache != "f16":
        say(f"A GPU has no {cpu.kv_cache} KV cache, so the model runs on the CPU.")
        return on_cpu()
    packed.verify()
    try:
        device = gpu.open_device("cuda" if auto else wish.device)
        placement = _place(packed, cpu, device, tokens, sparsity, counts, wish)
        if placement.limit:
            say(placement.limit)
        if not placement.layers[-1].attention:
            if not placement.limit:
                say("The VRAM budget is too small for one layer, so the model runs on the CPU.")
            return on_cpu()
        from hotcold.model.gpu.check import check_layer
        from hotcold.model.gpu.placed import PlacedTransformer

        outer, layers = packed.outer(), list(packed.layers())
        if wish.device != "emulated":  # which tests compare in full
            widest = max(range(len(layers)), key=lambda i: (len(placement.layers[i].hot), i))
            check_layer(cpu, device, config, outer, layers[widest], placement.layers[widest])
        model = PlacedTransformer(cpu, device, config, outer, layers, setting, placement, tokens)
    except Exception as error:  # drivers and compilers fail in many ways
        if not auto:
            raise gpu.DeviceError(f"the GPU cannot be used: {cause(error)}") from error
        say(f"Warning: the GPU cannot be used, so the model runs on the CPU: {cause(error)}")
        return on_cpu()
    on_gpu = len(model.gpu_layers)
    if not wish.quiet or on_gpu < config.layers:
        hot = sum(len(layer.hot) for layer in placement.layers) / config.ffn_width / config.layers
        say(
            f"{device.name}: {on_gpu} of {config.layers} layers and {hot:.0%} of the neurons, "
            f"in {(model.vram + device.overhead) / _GIB:.2f} GiB of VRAM"
            + ("; the other layers run on the CPU" if on_gpu < config.layers else "")
        )
    return model, device.kind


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

        return GpuRates(*measure(self.device), 2.5, 0, True)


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
