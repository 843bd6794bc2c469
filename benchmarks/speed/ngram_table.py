"""A synthetic model whose table of n-grams is far larger than its RAM budget.

It has Qwen3.8-Flash-Next's widths, with a few of its layers and experts, so its rows from disk are
a larger part of a token than in that model. It is prepared from a checkpoint, and then timed in
turns with the same model whose table is in memory. It needs about 25 GB of disk.
"""

import argparse
import json
import multiprocessing
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from statistics import median

import numpy as np

import hotcold
from benchmarks.common import page_cache
from benchmarks.common.processes import watch
from benchmarks.common.synthetic_sources import write_source
from hotcold.formats import ngram_table
from hotcold.formats.packed import PackedFile
from hotcold.loading import ram
from hotcold.measure.speed import _Ours
from hotcold.offline.recipe import DEFAULT_BITS
from hotcold.weights.budget import GIB

HEADS, LENGTH, VOCABULARY = 16, 160, 49152
PROMPT, DECODED, CONTEXT = 256, 128, 1024  # tokens


def prepared(folder: Path, options: argparse.Namespace) -> tuple[Path, dict[str, float]]:
    row = ngram_table.row_bytes(ngram_table.format_name(DEFAULT_BITS), LENGTH)
    source = write_source(
        folder / "source",
        "qwen3.8-flash-next",
        options.layers,
        vocab_size=VOCABULARY,
        eos_token_id=0,
        num_experts=32,
        ngram_vocab_size_base=int(options.table_gb * 1e9 / row / HEADS),
    )
    path = folder / "model.hotcold"
    run = watch(["prepare", str(source), "-o", str(path), "-t", str(options.threads)])
    shutil.rmtree(source)
    packed = PackedFile(path, check=False)
    return path, {
        "table_gb": (packed.size - packed.mapped_size) / 1e9,
        "other_gb": packed.mapped_size / 1e9,
        "prepare_seconds": run.seconds,
        "prepare_peak_gb": run.resident / 1e9,
    }


def in_memory(packed: PackedFile) -> PackedFile:
    tables = {name: np.array(packed.file.array(name)) for name in packed.ngram_tensors}
    return packed.with_ngrams_from(lambda name, numbers: tables[name][numbers])


@cache
def runner(path: Path, threads: int, budget: float | None) -> _Ours:
    """Without a budget, the table is in memory. Each process has only one."""
    if budget is None:
        ram.with_ngrams_on_disk = in_memory
    return _Ours(hotcold.load(path, threads, CONTEXT, device="cpu", ram_budget=budget).loaded)


def turn(path: Path, threads: int, budget: float | None, seed: int) -> dict[str, float]:
    """Each round has other tokens, so that no cache of the disk's has their rows."""
    model = runner(path, threads, budget)
    tokens = np.random.default_rng(seed).integers(1, VOCABULARY, PROMPT + DECODED).tolist()
    start = time.perf_counter()
    model.prefill(tokens[:PROMPT])
    middle = time.perf_counter()
    for token in tokens[PROMPT:]:
        model.decode(token)
    return {
        "decode": DECODED / (time.perf_counter() - middle),
        "prefill": PROMPT / (middle - start),
        "peak_gib": page_cache.own_peak_bytes() / GIB,
    }


def measured(path: Path, options: argparse.Namespace) -> dict[str, object]:
    spawn, rounds = multiprocessing.get_context("spawn"), []
    with ProcessPoolExecutor(1, spawn) as one, ProcessPoolExecutor(1, spawn) as other:
        sides = [("resident", one, None), ("on_disk", other, options.ram_budget)]
        one.submit(turn, path, options.threads, None, 0).result()
        page_cache.evict(path)
        for seed in range(1, options.rounds + 1):
            ordered = sides[:: 1 if seed % 2 else -1]
            rounds.append(
                {n: p.submit(turn, path, options.threads, b, seed).result() for n, p, b in ordered}
            )
    figures: dict[str, object] = {"peak_gib": rounds[-1]["on_disk"]["peak_gib"]}
    for kind in ("decode", "prefill"):
        ratios = sorted(each["on_disk"][kind] / each["resident"][kind] for each in rounds)
        figures[f"{kind}_ratio"] = median(ratios), ratios[0], ratios[-1]
        for name, _, _ in sides:
            figures[f"{kind}_{name}"] = median(each[name][kind] for each in rounds)
    return figures


def cached_after_a_run(path: Path, options: argparse.Namespace) -> float:
    """GiB of the file in the page cache, from a cold start. Those that it maps count twice."""
    page_cache.evict(path)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(turn, path, options.threads, options.ram_budget, 0).result()
    return page_cache.cached_bytes(path) / GIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--table-gb", type=float, default=8)
    add("--ram-budget", type=float, default=2)
    add("--layers", type=int, default=4)
    add("--rounds", type=int, default=7)
    add("--threads", type=int, default=2)
    add("--file", type=Path, help="time this prepared file, and make none")
    add("--work", type=Path, default=Path("build/benchmark"))
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.work) as folder:
        path, figures = (options.file, {}) if options.file else prepared(Path(folder), options)
        cached = {"page_cache_gib": cached_after_a_run(path, options)}
        print(json.dumps(figures | cached | measured(path, options), indent=2))
