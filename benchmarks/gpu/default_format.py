"""Times synthetic models in the default format: a dense 7B, and a mixture split by budget."""

import gc
import os
import time
from dataclasses import replace
from statistics import median

import numpy as np

from benchmarks.common.shapes import dense, mistral_7b
from benchmarks.common.synthetic_mixtures import SyntheticMixture, mixture_config, qwen3_30b
from hotcold.backends.cpu import CpuBackend
from hotcold.backends.gpu import open_device
from hotcold.formats.packed import PackedFile
from hotcold.loading.devices import hardware_of
from hotcold.measure.speed import _bandwidth, _probe
from hotcold.model.gpu.placed import PlacedTransformer
from hotcold.model.transformer import Chunk, Transformer
from hotcold.placement import memory
from hotcold.placement.demand import packed_demand
from hotcold.placement.index import place_demand

SPARSITY = 0.175  # where a real model's default falls
THREADS = (1, 2, 4, 8, 16)


def saved(folder, name, config):
    path = folder / f"{name}.hotcold"
    return PackedFile(path if path.exists() else SyntheticMixture(config).save(path), check=False)


def dense_file(args, folder):
    return saved(folder, "dense", dense(2, 128, 256) if args.shape == "tiny" else mistral_7b())


def placed(packed, args, tokens, budget=None, ffn=True, **changes):
    """`changes` replace fields of the solver's placement, whose VRAM is then counted anew."""
    gc.collect()  # the last model's VRAM
    cpu, device = CpuBackend(args.threads), open_device(args.device)
    hardware, room = hardware_of(cpu, device), budget or device.free_bytes() * 9 // 10
    placement = place_demand(packed_demand(packed, SPARSITY), hardware, room, tokens, ffn=ffn)
    if changes:
        placement = replace(placement, vram=0, **changes)
    model = PlacedTransformer(
        cpu,
        device,
        packed.config,
        packed.outer(),
        packed.layers(),
        setting=SPARSITY,
        placement=placement,
        kv_tokens=tokens,
    )
    return model, hardware


def decode(model, depth, steps):
    """After a prompt of `depth` tokens. Two steps come first, which record the graphs."""
    text = np.random.default_rng(0).integers(0, model.config.vocab_size, depth + steps + 2).tolist()
    state, start = model.new_state(len(text)), time.perf_counter()
    for first in range(0, depth, model.chunk_tokens):
        model.step([Chunk(state, text[first : min(first + model.chunk_tokens, depth)], depth)])
    prefill, times = depth / (time.perf_counter() - start), []
    for number, token in enumerate(text[depth:]):
        if number == 2:
            times, read = [], model.bytes_read
        start = time.perf_counter()
        model.step([Chunk(state, [token], depth)])
        times.append(time.perf_counter() - start)
    read = (model.bytes_read - read) / steps
    return {
        "depth": depth,
        "graph_bytes": model.device.graph_peak if isinstance(model, PlacedTransformer) else 0,
        "prefill_tokens_per_second": prefill,
        "tokens_per_second": 1 / median(times),
        "gb_per_second": read / median(times) / 1e9,
    }


def inside_budget(model):
    if model.device.peak_bytes() > model.vram + model.device.overhead:
        raise RuntimeError(f"{model.device.peak_bytes()} bytes of VRAM, for {model.vram} counted")


def time_dense(args, folder, report, save):
    """Wholly on the card, if it has room. The target is 60% of the bandwidth."""
    depths = (2, 40) if args.shape == "tiny" else (128, 4096)
    model, hardware = placed(dense_file(args, folder), args, depths[-1] + 64)
    report |= {"layers_on_gpu": len(model.gpu_layers), "bandwidth": hardware.gpu_bandwidth}
    decode(model, depths[0], 1)  # compiles its kernels
    for depth in depths:
        run = decode(model, depth, args.steps)
        run["share_of_bandwidth"] = run["gb_per_second"] / hardware.gpu_bandwidth
        report.setdefault("runs", []).append(run)
        print(f"dense, after {depth} tokens: {run['tokens_per_second']:.1f} tokens/s", flush=True)
        save()
    inside_budget(model)


def mixture_file(args, folder):
    tiny = mixture_config(width=128, layers=2, experts=8, picks=2, neurons=64)
    return saved(folder, "mixture", tiny if args.shape == "tiny" else qwen3_30b(12))


def time_mixture(args, folder, report, save):
    """Half of the experts on the card, against none. The target is 1.5x."""
    packed = mixture_file(args, folder)
    model, _ = placed(packed, args, 256, ffn=False, streaming=None)
    layers = zip(packed.config.layer_specs, packed.layers(), strict=True)
    budget = model.vram + sum(int(memory.unit_bytes(*layer).sum()) for layer in layers) // 2
    for name in ("experts_on_cpu", "half_on_gpu"):
        if name == "half_on_gpu":
            model = None
            model, _ = placed(packed, args, 256, budget, streaming=None)
        report[name] = decode(model, min(args.prompt, 32), 2 * args.steps)
        inside_budget(model)
        save()
    rates = [report[name]["tokens_per_second"] for name in ("half_on_gpu", "experts_on_cpu")]
    report["speedup"] = rates[0] / rates[1]
    print(f"half of the experts on the GPU: {report['speedup']:.2f}x none", flush=True)


def time_threads(args, folder, report, save):
    """The dense model's first 8 layers on the CPU, beside the bandwidth of as many threads."""
    packed, probe = dense_file(args, folder), _probe()
    config = replace(packed.config, layer_specs=packed.config.layer_specs[:8])
    layers = list(packed.layers())[: config.layers]
    for threads in THREADS:
        if threads <= len(os.sched_getaffinity(0)):
            cpu = CpuBackend(threads)
            run = decode(Transformer(cpu, config, packed.outer(), layers, SPARSITY), 2, args.steps)
            report[threads] = run | {"bandwidth": _bandwidth(cpu, probe), "kernels": cpu.kernels}
            print(f"{threads} threads: {run['tokens_per_second']:.1f} tokens/s", flush=True)
            save()
