"""A check of disk and memory before minutes of work."""

import shutil
from pathlib import Path

from hotcold.config import ModelConfig
from hotcold.errors import ModelError, StorageError
from hotcold.system.memory import memory_bytes


def check_resources(name: str, config: ModelConfig, bits: float, path: Path, floats: bool) -> None:
    """Both needs are lower bounds, so nothing that could work is refused.

    `floats` says that sites are unpacked to float32, as they are for all but a plain import.
    """
    size, free = config.parameters * bits / 8, shutil.disk_usage(path.parent).free
    if size > free:
        raise StorageError(
            f"packing {name} needs over {size / 1e6:,.0f} MB, but {path.parent} has "
            f"{free / 1e6:,.0f} MB free (-o or HOTCOLD_HOME moves it)"
        )
    sites = [site for layer in config.layer_specs for site in layer.sites]
    for layer in config.layer_specs:
        sites += layer.experts.expert.sites if layer.experts else ()
    largest = max(site.weights for site in sites)
    needed = 4 * max(1.5 * largest, config.vocab_size * config.width)
    if floats and (memory := memory_bytes()) and needed > memory:
        raise ModelError(
            f"preparing {name} needs over {needed / 1e6:,.0f} MB of memory, "
            f"but this machine has {memory / 1e6:,.0f} MB"
        )
