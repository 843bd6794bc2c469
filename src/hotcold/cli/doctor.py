"""`hotcold doctor`: what this machine offers, and whether its GPU computes correctly."""

import sys
from typing import Any

import numpy as np
import typer

from hotcold.backends import _native, gpu
from hotcold.backends.cpu import CpuBackend
from hotcold.cli import options
from hotcold.cli.output import print_json
from hotcold.loading.devices import cause
from hotcold.loading.options import LoadOptions
from hotcold.progress import printable


@options.with_load_flags(only=("device", "threads"))
def doctor(as_json: options.Json = False, *, loading: LoadOptions) -> None:
    """Report the CPU's kernels and threads and the GPU, and compare a layer on the two.

    The exit status is 1 if a GPU that is there, or that was asked for, cannot be used.
    """
    cpu, device = CpuBackend(loading.threads), loading.device
    report: dict[str, Any] = {
        "kernels": cpu.kernels,
        "available_kernels": _native.instruction_sets(),
        "threads": cpu.threads,
        "gpu": None,
        "layer_error": None,
        "problem": None,
    }
    if device != "cpu" and (device != "auto" or gpu.has_driver()):
        try:
            _examine(cpu, "cuda" if device == "auto" else device, report)
        except Exception as error:  # drivers and compilers fail in many ways
            report["problem"] = cause(error)
    if as_json:
        print_json(report)
    else:
        print(*map(printable, _lines(report, device)), sep="\n")
    if report["problem"]:
        raise typer.Exit(1)


def _examine(cpu: CpuBackend, kind: str, report: dict[str, Any]) -> None:
    device = gpu.open_device(kind)
    from hotcold.model.gpu.check import check_kinds
    from hotcold.placement.placement import LayerPlacement
    from hotcold.sources.synthetic import small_model

    report["gpu"] = {
        "name": device.name,
        "total_bytes": device.total_bytes,
        "free_bytes": device.free_bytes(),
        **{name: str(sys.modules[name].__version__) for name in ("torch", "triton")},
    }
    config, outer, layers = small_model()
    half = LayerPlacement(on_gpu=True, hot=np.arange(0, 256, 2, dtype=np.int32))
    report["layer_error"] = check_kinds(cpu, device, config, outer, layers, [half])


def _lines(report: dict[str, Any], device: str) -> list[str]:
    available = ", ".join(report["available_kernels"])
    lines = [f"CPU: {report['threads']} threads, {report['kernels']} kernels (of {available})"]
    if found := report["gpu"]:
        lines.append(
            f"GPU: {found['name']}, {found['free_bytes'] / 2**30:.1f} of "
            f"{found['total_bytes'] / 2**30:.1f} GiB free; "
            f"PyTorch {found['torch']}, Triton {found['triton']}"
        )
    if report["problem"]:
        lines.append(f"The GPU cannot be used: {report['problem']}")
    elif found:
        lines.append(f"Check: passed; a layer is within {report['layer_error']:.1%} of the CPU's")
    else:
        lines.append("GPU: not examined" if device == "cpu" else "GPU: no NVIDIA driver found")
    return lines
