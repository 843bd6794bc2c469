"""A synthetic mixture that is larger than this machine's memory, beside llama.cpp on its twin.

It runs at the default size and at 3 bits, and the twin is Q4_K_M. Each file is written, run from a
cold start and deleted before the next, so the engines cannot take turns. All decode the same random
tokens, and route them alike. The time to the first token begins after the imports.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import hotcold
from benchmarks.common import page_cache
from benchmarks.common.synthetic_gguf import write_twin
from benchmarks.common.synthetic_mixtures import SyntheticMixture, qwen3_30b
from benchmarks.speed.mixture_shape import random_text
from hotcold.loading.ram import default_budget
from hotcold.measure.baseline import LlamaCpp
from hotcold.measure.speed import _Ours
from hotcold.offline.recipe import make_recipe
from hotcold.system.memory import memory_bytes
from hotcold.weights.budget import GIB

PROMPT, CONTEXT = 16, 1024  # tokens
BITS = 6  # a weight, at most, in any file
SPARE_DISK = 10e9  # bytes that must stay free
BASELINE = "llama.cpp"
RUNS = {"default": None, "3-bits": 3, BASELINE: None}  # with the bits to ask for
COMPARED = "first_token_seconds", "tokens_per_second"


def timed(load: Callable[[], _Ours | LlamaCpp], text: list[int], path: Path) -> dict[str, float]:
    """The first half of the decoded tokens warms the caches, and the second half is timed."""
    start, middle = time.perf_counter(), (PROMPT + len(text)) // 2
    runner = load()
    runner.prefill(text[:PROMPT])
    first_token = time.perf_counter() - start
    for token in text[PROMPT:middle]:
        runner.decode(token)
    start, read = time.perf_counter(), page_cache.own_disk_bytes()
    for token in text[middle:]:
        runner.decode(token)
    seconds, tokens = time.perf_counter() - start, len(text) - middle
    return {
        "file_gb": path.stat().st_size / 1e9,
        "first_token_seconds": first_token,
        "tokens_per_second": tokens / seconds,
        "disk_mb_a_token": (page_cache.own_disk_bytes() - read) / tokens / 1e6,
        "peak_gib": page_cache.own_peak_bytes() / GIB,
        "page_cache_gib": page_cache.cached_bytes(path) / GIB,
    }


def ours(path: Path, text: list[int], options: argparse.Namespace) -> dict[str, float]:
    os.environ["HOTCOLD_HOME"] = str(path.parent)  # which knows no hot experts, and is deleted
    budget = options.ram_budget

    def load() -> _Ours:
        settings = options.threads, CONTEXT, options.sparsity
        return _Ours(hotcold.load(path, *settings, device="cpu", ram_budget=budget).loaded)

    return {"budget_gib": budget or default_budget() / GIB} | timed(load, text, path)


def theirs(path: Path, text: list[int], options: argparse.Namespace) -> dict[str, float]:
    """Repacking would copy every weight into memory, so the file is run as it is mapped."""
    import llama_cpp

    defaults = llama_cpp.llama_cpp.llama_model_default_params

    def mapped() -> object:
        settings = defaults()
        settings.use_extra_bufts = False
        return settings

    llama_cpp.llama_cpp.llama_model_default_params = mapped
    vocabulary = qwen3_30b(options.layers).vocab_size
    return timed(lambda: LlamaCpp(path, vocabulary, options.threads, CONTEXT), text, path)


def write(name: str, path: Path, layers: int) -> None:
    model = SyntheticMixture(qwen3_30b(layers), skew=0.5, recipe=make_recipe(bits=RUNS[name]))
    (partial(write_twin, model) if name == BASELINE else model.save)(path)
    page_cache.evict(path)


def apart(work: Callable[..., Any], *arguments: object) -> Any:
    """In a new process, which leaves all its memory to the next."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def main() -> str | None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--layers", type=int, default=74, help="of Qwen3-30B-A3B's shape, which has 48")
    add("--sparsity", type=float, default=0.25)
    add("--tokens", type=int, default=128, help="to decode")
    add("--threads", type=int, default=2)
    add("--ram-budget", type=float, help="GiB, for a trial with few layers; llama.cpp has none")
    add("--only", nargs="+", choices=RUNS, default=list(RUNS))
    add("--work", type=Path, default=Path("build/benchmark"))
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    model = SyntheticMixture(qwen3_30b(options.layers))
    needed = model.config.parameters * BITS / 8 + SPARE_DISK
    if shutil.disk_usage(options.work).free < needed:
        return f"{options.work} needs {needed / 1e9:.0f} GB free."
    text, results = random_text(model, PROMPT + options.tokens), {}
    print(f"This machine has {memory_bytes() / 1e9:.1f} GB of memory.", flush=True)
    for name in options.only:
        run, file = (theirs, "beyond.gguf") if name == BASELINE else (ours, "beyond.hotcold")
        with tempfile.TemporaryDirectory(dir=options.work) as folder:
            path, start = Path(folder, file), time.perf_counter()
            apart(write, name, path, options.layers)
            results[name] = {"writing_seconds": time.perf_counter() - start}
            results[name] |= apart(run, path, text, options)
        print(json.dumps({name: results[name]}, indent=2), flush=True)
    if baseline := results.pop(BASELINE, None):
        for name, figures in results.items():
            wait, rate = (figures[n] / baseline[n] for n in COMPARED)
            print(f"{name} over {BASELINE}: first token {wait:.2f} of the time, decode {rate:.2f}x")
    return None
