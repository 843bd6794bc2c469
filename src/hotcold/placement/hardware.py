"""A machine as placement and the cost model see it: named, read from a file, or measured."""

import json
import os
import platform
from collections.abc import Callable
from dataclasses import MISSING, dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from hotcold.backends.cpu import CpuBackend
from hotcold.errors import Error, InputError, check_number
from hotcold.placement import cache
from hotcold.placement.steps import Prices, at_peak
from hotcold.placement.timings import CpuTimings, time_cpu
from hotcold.progress import say
from hotcold.system.memory import physical_memory_bytes
from hotcold.system.paths import lexists, long_path
from hotcold.weights.budget import GIB

if TYPE_CHECKING:
    from hotcold.backends.gpu.device import Device

VRAM_MARGIN = 256 << 20  # bytes that a default budget leaves to the driver and the desktop
_VERSION = 5  # of the probe, in the cache's keys


@dataclass(frozen=True)
class Hardware:
    """Bandwidths are in GB/s and sizes in GiB. With no VRAM there is no GPU."""

    name: str
    cpu_bandwidth: float
    ram: float = 0  # 0 if unknown
    vram: float = 0
    gpu_bandwidth: float = 0
    link_bandwidth: float = 0  # from host to GPU
    sync_microseconds: float = 20  # a vector to the host and one back; assumed unless measured
    launch_microseconds: float = 2.5  # what an operation in a CUDA graph takes beside its reads
    staging_bandwidth: float = 0  # from ordinary memory to the GPU; 0 if unknown
    # What a prompt's products reach, in 10^12 operations a second; assumed unless measured.
    cpu_tflops: float = 0.7
    gpu_tflops: float = 20
    disk_bandwidth: float = 0  # 0 if unknown; this machine's disk is then measured
    timings: CpuTimings | None = None  # without them, every operator reads at `cpu_bandwidth`

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise InputError(f"name must be a string, not {self.name!r}")
        for field in fields(self):
            if field.type is float:
                check_number(field.name, getattr(self, field.name), 0, 1e9)
        of_gpu = ["gpu_bandwidth", "link_bandwidth", "gpu_tflops"] if self.vram else []
        for name in ["cpu_bandwidth", "cpu_tflops", *of_gpu]:
            if getattr(self, name) < 1e-6:
                raise InputError(f"{name} must be given, and above 0")

    @property
    def default_budget(self) -> int:
        return max(0, int(self.vram * GIB) - VRAM_MARGIN)

    @property
    def prices(self) -> Prices:
        """The CPU's. The timed layer has two parts."""
        peak = at_peak(self.cpu_bandwidth)
        if not (timings := self.timings):
            return peak
        return peak._replace(matrix=timings.price, query=timings.attention, part=timings.layer / 2)


# The makers' peak figures. Links are 16 lanes of PCIe 4.0 or 3.0.
_PC_HIGH = Hardware(
    "PC-High (RTX 4090)", 67.2, ram=192, vram=24, gpu_bandwidth=1000, link_bandwidth=31.5
)
NAMED = {
    "pc-high": _PC_HIGH,
    "pc-low": Hardware(
        "PC-Low (RTX 2080 Ti)", 38.4, ram=64, vram=11, gpu_bandwidth=616, link_bandwidth=15.75
    ),
    "a100": replace(_PC_HIGH, name="A100 80 GB in PC-High's host", vram=80, gpu_bandwidth=1935),
}


class GpuRates(NamedTuple):
    bandwidth: float  # GB/s
    link_bandwidth: float  # GB/s
    sync_microseconds: float
    launch_microseconds: float
    staging_bandwidth: float  # GB/s
    tflops: float  # of its experts' products
    steady: bool  # whether repeats agreed, as they do on a card that nothing else is using


Figures = TypeVar("Figures", CpuTimings, GpuRates)
T = TypeVar("T")


def probe(cpu: CpuBackend, gpu: "Device | None" = None, reset: bool = False) -> Hardware:
    """This machine, with the backend's threads and kernels. `reset` measures it again.

    Figures from a busy machine serve this once, with a warning, and are not kept.
    """
    ram = physical_memory_bytes()
    host = _VERSION, platform.node(), platform.machine(), os.cpu_count(), ram
    timings = _measured(CpuTimings, lambda: time_cpu(cpu), (host, cpu.threads, cpu.kernels), reset)
    name = f"this machine ({cpu.threads} threads, {cpu.kernels} kernels, "
    hardware = Hardware(name + "no GPU)", timings.bandwidth, ram / GIB, timings=timings)
    if timings.product:
        hardware = replace(hardware, cpu_tflops=2e-12 / timings.product)
    if gpu is None:
        return hardware
    from hotcold.backends.gpu.rates import measure  # imports PyTorch

    card = host, gpu.name, gpu.total_bytes
    rates = _measured(GpuRates, lambda: GpuRates(*measure(gpu)), card, reset)
    return replace(
        hardware,
        name=f"{name}{gpu.name})",
        vram=gpu.total_bytes / GIB,
        gpu_bandwidth=rates.bandwidth,
        link_bandwidth=rates.link_bandwidth,
        sync_microseconds=rates.sync_microseconds,
        launch_microseconds=rates.launch_microseconds,
        staging_bandwidth=rates.staging_bandwidth,
        gpu_tflops=rates.tflops,
    )


def _measured(kind: type[Figures], measure: Callable[[], Figures], of: Any, reset: bool) -> Figures:
    key = repr(of).encode()
    if not reset and (stored := cache.load("hardware", key)):
        return kind(*json.loads(stored))
    if (figures := measure()).steady:
        cache.save("hardware", key, json.dumps(figures).encode())
    else:
        unit = "GPU" if kind is GpuRates else "CPU"
        say(f"Warning: the {unit} is busy, so its measured speeds may be low. They are not kept.")
    return figures


def named_or_read(name: str) -> Hardware:
    """One of NAMED, or a JSON file with the fields of Hardware."""
    if name.lower() in NAMED:
        return NAMED[name.lower()]
    if not lexists(name):
        raise InputError(f"hardware {name!r} is neither a file nor one of: {', '.join(NAMED)}")
    return read_dataclass(Path(name), Hardware, name=name)


def read_dataclass(path: Path, kind: type[T], **defaults: object) -> T:
    """From a small JSON object that a user wrote."""
    given_by_users = [field for field in fields(cast(Any, kind)) if field.name != "timings"]
    known = [field.name for field in given_by_users]
    try:
        if not (path := long_path(path)).is_file() or path.stat().st_size > 1 << 20:
            raise InputError(f"{path} is not a small JSON file")
        given = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from error
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}") from error
    if not isinstance(given, dict):
        raise InputError(f"{path} must hold an object with the fields: {', '.join(known)}")
    if unknown := [name for name in given if name not in known]:
        raise InputError(f"{path} has the field {unknown[0]!r}; known are: {', '.join(known)}")
    given = defaults | given
    if missing := [f.name for f in given_by_users if f.default is MISSING and f.name not in given]:
        raise InputError(f"{path} lacks the field {missing[0]!r}")
    try:
        return kind(**given)
    except Error as error:
        raise InputError(f"{path}: {error}") from error
