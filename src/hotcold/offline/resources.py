"""What this machine has room for: the work of preparing, and the model that it gives."""

import shutil
from pathlib import Path

from hotcold.backends import gpu
from hotcold.backends.cpu import CpuBackend
from hotcold.config import ModelConfig
from hotcold.errors import ModelError, StorageError
from hotcold.loading.ram import USUAL_TOKENS, less_margin
from hotcold.loading.state_sizes import StateSizes
from hotcold.offline.job import Job
from hotcold.offline.memory import preparing_bytes
from hotcold.offline.quantizing.directions import DIRECTIONS
from hotcold.offline.recipe import LEAST_DEFAULT_BITS
from hotcold.parts.common.specs import SiteSpec
from hotcold.placement.hardware import VRAM_MARGIN
from hotcold.rows.widths import PUBLISHED_BITS, table_bits
from hotcold.system.memory import memory_bytes
from hotcold.weights.budget import GIB, MIB, working_bytes

_SYSTEM_SHARE, _MOST_FOR_SYSTEM = 8, 2 * GIB  # it is left an eighth of RAM, up to so much
_PYTHON = 256 * MIB  # with its libraries and a tokenizer
_GPU_LIBRARIES = GIB  # of RAM and VRAM together


def check_resources(job: Job, folder: Path, kept_bytes: int) -> None:
    """Both needs are lower bounds, so nothing that could work is refused.

    `kept_bytes` of the work lie in `folder` already.
    """
    name, config, bits = job.name, job.config, job.recipe.bits
    if job.imported or (job.kept_experts and job.recipe.weights != "f16"):
        bits = 4 if job.imported else min(bits, PUBLISHED_BITS)
    size, free = config.parameters * bits / 8 - kept_bytes, shutil.disk_usage(folder).free
    if size > free:
        raise StorageError(
            f"packing {name} needs over {size / 1e6:,.0f} MB, but {folder} has "
            f"{free / 1e6:,.0f} MB free (-o or HOTCOLD_HOME moves it)"
        )
    needed = preparing_bytes(job)
    if (memory := memory_bytes()) and needed > memory:
        raise ModelError(
            f"preparing {name} needs over {needed / 1e6:,.0f} MB of memory, "
            f"but this machine has {memory / 1e6:,.0f} MB"
        )


def fitting_bits(config: ModelConfig, bits: float, kept_experts: bool = False) -> float:
    """The most tenths of a bit, up to `bits`, at which the model fits in RAM and VRAM together.

    Those are the totals, so the answer does not depend on what else is running. If not even
    LEAST_DEFAULT_BITS fit, the model needs the disk anyway, and keeps its `bits`.
    """
    if (ram := memory_bytes()) is None:
        return bits
    room = _ram_for_weights(config, ram)
    if packed_bytes(config, bits, kept_experts) <= room:
        return bits  # without the seconds that it takes to ask a GPU
    room += max(0, _vram_bytes() - VRAM_MARGIN - _GPU_LIBRARIES)
    for tenths in range(round(10 * bits), round(10 * LEAST_DEFAULT_BITS) - 1, -1):
        if packed_bytes(config, tenths / 10, kept_experts) <= room:
            return tenths / 10
    return bits


def packed_bytes(config: ModelConfig, bits: float, kept_experts: bool = False) -> float:
    """About the size of a file of trellis rows. `kept_experts` stay as they were published."""
    other_bits, expert_bits = config.split_bits(bits, kept_experts)
    tables = [(config.vocab_size, config.width)] * (1 if config.tied_head else 2)
    size = 0.0
    for layer in config.layer_specs:
        tables += layer.tables.values()
        size += sum(_site_bytes(site, other_bits) for site in layer.sites)
        size += sum(2 * count * length for count, length in layer.matrices.values())
        if layer.experts:
            sites = layer.experts.expert.sites
            size += layer.units * sum(_site_bytes(site, expert_bits) for site in sites)
    size += 2 * DIRECTIONS * config.vocab_size
    return size + sum(count * (length * table_bits(bits) / 8 + 4) for count, length in tables)


def _site_bytes(site: SiteSpec, bits: float) -> float:
    """An input has a place, a centre, a norm and a scale, and an output a bias and a scale."""
    return site.weights * bits / 8 + 4 * (4 * site.inputs + 2 * site.outputs)


def _ram_for_weights(config: ModelConfig, ram: int) -> int:
    """What the default RAM budget of an idle machine leaves beside a short context."""
    free = ram - min(ram // _SYSTEM_SHARE, _MOST_FOR_SYSTEM)
    cache = StateSizes(config, CpuBackend(1)).least(min(config.context, USUAL_TOKENS))
    return less_margin(free) - _PYTHON - working_bytes(config) - cache


def _vram_bytes() -> int:
    """Of the GPU that a model would run on, or 0. Without a driver, PyTorch is not imported."""
    try:
        return gpu.open_device("cuda").total_bytes
    except Exception:  # there is none, or it cannot be used: drivers fail in many ways
        return 0
