"""Times the hybrid engine beside other ways to use the same VRAM, on a synthetic ReLU model."""

import gc
import time
from dataclasses import replace
from statistics import median

import numpy as np

from benchmarks.common.synthetic_relu import SyntheticModel
from hotcold.backends.cpu import CpuBackend
from hotcold.backends.gpu import open_device
from hotcold.formats.packed import PackedFile
from hotcold.loading.devices import hardware_of
from hotcold.model.gpu.check import check_kinds
from hotcold.model.gpu.placed import PlacedTransformer
from hotcold.model.transformer import Chunk
from hotcold.placement import memory
from hotcold.placement.demand import packed_demand
from hotcold.placement.index import place_demand
from hotcold.placement.placement import LayerPlacement, Placement
from hotcold.sources.synthetic import relu_llama

SHAPES = {  # width, FFN width, layers, vocabulary, predictor width
    "13b": (5120, 13824, 40, 32000, 1024),
    "7b": (4096, 11008, 32, 32000, 1024),
    "tiny": (128, 512, 2, 256, 96),
}
MODES = ("hybrid", "random", "layers", "layers+predictors", "streaming", "all-on-gpu")
DENSE = ("layers", "streaming")
TARGETS = {"layers": 4, "streaming": 7.1}  # for hybrid over each, at batch 1 on the 13B shape
CONTEXT = 512
SECONDS = 2  # after which no more steps are timed


class Setup:
    def __init__(self, packed, args):
        self.packed, self.cpu = packed, CpuBackend(args.threads)
        self.device = device = open_device(args.device)
        self.hardware = hardware_of(self.cpu, device, reset=True)
        self.config, self.outer, self.layers = packed.config, packed.outer(), list(packed.layers())
        self.budget = int(args.budget * packed.size)
        if args.shape == "tiny":  # its scratch and KV cache dwarf its weights
            self.budget += device.overhead + memory.scratch_bytes(self.config, CONTEXT)
            self.budget += len(self.layers) * memory.kv_bytes(self.config, CONTEXT)
        self.room = self.budget - device.overhead
        self.hybrid = place_demand(packed_demand(packed, None), self.hardware, self.room, CONTEXT)

    def placement(self, mode, layers):
        count, random = len(layers), np.random.default_rng(0)
        every = np.arange(self.config.ffn_units, dtype=np.int32)
        if mode == "hybrid":
            return self.hybrid
        if mode == "random":  # as many neurons in each layer
            chosen = (
                replace(layer, hot=np.sort(random.permutation(every)[: len(layer.hot)]))
                for layer in self.hybrid.layers
            )
            return replace(self.hybrid, layers=tuple(chosen), vram=0)
        # The last layers go whole. Streaming keeps every layer's attention, and moves the FFNs.
        for whole in range(count, -1 if mode == "streaming" else 0, -1):
            rest = (LayerPlacement(mode == "streaming", every[:0]),) * (count - whole)
            placement = Placement(rest + (LayerPlacement(True, every),) * whole, True, 0)
            size = memory.placed_bytes(self.config, self.outer, layers, placement, CONTEXT)
            if size <= (self.device.free_bytes() if mode == "all-on-gpu" else self.room):
                return placement
            if mode == "all-on-gpu":
                break
        return None

    def model(self, mode):
        """None if the mode does not fit."""
        config, layers, setting = self.config, self.layers, self.packed.manifest.setting(None)
        if mode in DENSE:  # under SiLU no neuron is zero, so every row is read
            config, setting = config.with_activation("silu"), 0
            layers = [replace(w, neurons=replace(w.neurons, predictor=None)) for w in layers]
        placement = self.placement(mode, layers)
        if placement is None or not placement.layers[-1].on_gpu:
            return None
        model = PlacedTransformer(
            self.cpu,
            self.device,
            config,
            self.outer,
            layers,
            setting=setting,
            placement=placement,
            kv_tokens=CONTEXT,
        )
        if mode == "streaming":
            model.gpu.stream_from = 1
        return model


def time_batch(model, batch, args):
    """Larger batches have short prompts, since all sequences share one context.

    Each step follows the prompt: a growing batch would need a new graph every few steps.
    """
    random, vocabulary = np.random.default_rng(batch), model.config.vocab_size
    warm = 0 if model.gpu.stream_from == 1 else min(2, args.steps)  # the second records the graphs
    length = args.prompt if batch == 1 else max(1, min(2, CONTEXT // batch - 1))
    caches = [model.new_state(length + 1) for _ in range(batch)]

    def step(tokens, sparse_from):
        texts = random.integers(0, vocabulary, (batch, tokens)).tolist()
        for cache in caches:
            cache.rewind(length)
        start = time.perf_counter()
        model.step([Chunk(*pair, sparse_from) for pair in zip(caches, texts, strict=True)])
        return time.perf_counter() - start

    step(length, length)
    for _ in range(warm):
        step(1, 0)
    before, moved, times = work(model), model.device.uploaded, []
    while len(times) < args.steps and sum(times) < SECONDS:
        times.append(step(1, 0))
    on_gpu, computed = work(model) - before
    result = {
        "batch": batch,
        "steps": len(times),
        "tokens_per_second": batch / median(times),
        "latency_ms": 1e3 * median(times),
        "slowest_ms": 1e3 * max(times),
        "gpu_share_of_work": on_gpu / computed,
        "weight_bytes_moved_per_step": (model.device.uploaded - moved) / len(times),
    }
    if batch == 1:  # again, now that its kernels are compiled
        caches[0].rewind(0)
        result["prefill_tokens_per_second"] = length / step(length, length)
    return result


def work(model):
    size = model.config.layer_specs[0].weights
    return np.sum([(t.on_gpu, t.tokens * size - t.skipped) for t in model.tallies()], axis=0)


def time_mode(setup, mode, args):
    gc.collect()  # the last mode's VRAM
    if (model := setup.model(mode)) is None:
        return {"mode": mode, "fits": False}
    runs = [time_batch(model, batch, args) for batch in args.batches]
    for run in runs:
        # Our streaming also gathers its rows. A perfect one would be held only by the bus.
        if moved := run["weight_bytes_moved_per_step"]:
            run["bus_limit"] = run["batch"] * 1e9 * setup.hardware.link_bandwidth / moved
        print(
            f"{mode:18} batch {run['batch']:2}: {run['tokens_per_second']:8.1f} tokens/s, "
            f"{run['latency_ms']:8.1f} ms, peak {model.device.peak_bytes() / 2**20:.0f} MiB",
            flush=True,
        )
    allowed = model.vram + model.device.overhead if mode == "all-on-gpu" else setup.budget
    return {
        "mode": mode,
        "fits": True,
        "layers_on_gpu": len(model.gpu_layers),
        "neurons_on_gpu": sum(len(layer.hot) for layer in model.placement.layers),
        "peak_vram_bytes": model.device.peak_bytes(),
        "inside_budget": model.device.peak_bytes() <= allowed,
        "runs": runs,
    }


def speedups(modes):
    """Of hybrid at the first batch size. Streaming counts at the bus's limit, if that is faster."""
    runs = {found["mode"]: found["runs"][0] for found in modes if found["fits"]}
    rates = {name: max(r["tokens_per_second"], r.get("bus_limit", 0)) for name, r in runs.items()}
    return {name: rates["hybrid"] / rates[name] for name in rates if "hybrid" in rates}


def measure(args, folder, report, save):
    """Fills `report`, and calls `save` after each mode, so that a failure loses little."""
    *sizes, predictor = SHAPES[args.shape]
    source = SyntheticModel(relu_llama(*sizes), 0.1, 0.12, 0.26, predictor)
    setup = Setup(PackedFile(source.save(folder / "relu.hotcold"), check=False), args)
    parts = setup.config, setup.outer, setup.layers, setup.hybrid.layers
    report |= {
        "model": f"{setup.packed.manifest.source}: 12% predicted, 26% give 80% of firings",
        "file_bytes": setup.packed.size,
        "budget_bytes": setup.budget,
        "context": CONTEXT,
        "threads": setup.cpu.threads,
        "hardware": {k: v for k, v in vars(setup.hardware).items() if k != "timings"},
        "layer_error": check_kinds(setup.cpu, setup.device, *parts),
        "targets": TARGETS,
        "modes": [],
    }
    for mode in args.modes:
        report["modes"].append(time_mode(setup, mode, args))
        report["hybrid_speedup_over"] = speedups(report["modes"])
        save()
    for mode, ratio in report["hybrid_speedup_over"].items():
        target = f" (the target on the 13B shape is {TARGETS[mode]}x)" if mode in TARGETS else ""
        if mode != "hybrid":
            print(f"hybrid runs at {ratio:.2f}x the rate of {mode}{target}")
    if over := [found["mode"] for found in report["modes"] if not found.get("inside_budget", True)]:
        raise RuntimeError(f"over the VRAM budget: {', '.join(over)}")
