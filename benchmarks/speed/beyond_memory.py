"""A synthetic mixture that is larger than this machine's memory, beside llama.cpp on its twin.

Each file is written, run from a cold start and deleted before the next, so the engines cannot
take turns. Both decode the same random tokens, and route them alike.
"""

import argparse
import json
import multiprocessing
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import hotcold
from benchmarks.common import page_cache
from benchmarks.common.synthetic_gguf import write_twin
from benchmarks.common.synthetic_mixtures import SyntheticMixture, qwen3_30b
from benchmarks.speed.mixture_shape import random_text
from hotcold.loading.ram import default_budget
from hotcold.measure.baseline import LlamaCpp
from hotcold.measure.speed import _Ours
from hotcold.system.memory import memory_bytes
from hotcold.weights.budget import GIB

PROMPT, CONTEXT = 16, 1024  # tokens
BITS = 6  # a weight, at most, in either file
SPARE_DISK = 10e9  # bytes that must stay free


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
    def load() -> _Ours:
        llm = hotcold.load(path, options.threads, CONTEXT, options.sparsity, device="cpu")
        return _Ours(llm.loaded)

    return {"budget_gib": default_budget() / GIB} | timed(load, text, path)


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


def main() -> str | None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--layers", type=int, default=74, help="of Qwen3-30B-A3B's shape, which has 48")
    add("--sparsity", type=float, default=0.3)
    add("--tokens", type=int, default=128, help="to decode")
    add("--threads", type=int, default=2)
    add("--only", nargs="+", choices=["hotcold", "llama.cpp"], default=["hotcold", "llama.cpp"])
    add("--work", type=Path, default=Path("build/benchmark"))
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    model = SyntheticMixture(qwen3_30b(options.layers), skew=0.5)
    needed = model.config.parameters * BITS / 8 + SPARE_DISK
    if shutil.disk_usage(options.work).free < needed:
        return f"{options.work} needs {needed / 1e9:.0f} GB free."
    engines = {
        "hotcold": ("beyond.hotcold", model.save, ours),
        "llama.cpp": ("beyond.gguf", lambda path: write_twin(model, path), theirs),
    }
    text = random_text(model, PROMPT + options.tokens)
    print(f"This machine has {memory_bytes() / 1e9:.1f} GB of memory.", flush=True)
    for engine in options.only:
        name, write, run = engines[engine]
        path = options.work / name
        try:
            write(path)
            page_cache.evict(path)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                figures = process.submit(run, path, text, options).result()
            print(json.dumps({engine: figures}, indent=2), flush=True)
        finally:
            path.unlink(missing_ok=True)
    return None
