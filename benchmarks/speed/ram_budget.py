"""A real mixture in a budget below its file's size, in turns with the same model wholly in RAM.

Each has a process of its own, and the budgeted one reads a copy of the file, so that its peak
memory and the page cache that it causes can be told from the other's. The peak also covers a
context that fills up, and a batch of sequences.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import chain
from pathlib import Path
from statistics import median
from typing import Any

import xxhash

import hotcold
from benchmarks.common import page_cache
from benchmarks.frontier.quality import own_windows
from hotcold.formats.packed import PackedFile
from hotcold.model.transformer import Chunk
from hotcold.system.memory import own_memory_bytes
from hotcold.text.files import read_text
from hotcold.text.tokenizer import Tokenizer
from hotcold.weights.budget import GIB
from hotcold.weights.contents import Contents
from hotcold.weights.disk import Disk

CONTEXT, PREFILL, LEAD, DECODED = 1024, 512, 64, 96  # tokens
_held: dict[str, hotcold.Model] = {}  # in each worker process


def load(path: Path, threads: int, budget: float | None) -> None:
    """`budget` is in bytes."""
    if budget:
        os.environ["HOTCOLD_HOME"] = str(path.parent)  # which knows no hot experts, and is deleted
    gib = budget and budget / GIB
    _held["llm"] = llm = hotcold.load(path, threads, CONTEXT, device="cpu", ram_budget=gib)
    llm.generate("Once upon a time", 8)  # as a user would, with the tokenizer and the sampler


def decode(tokens: list[int]) -> dict[str, float | str]:
    """Figures for one token, and a hash of all the logits."""
    model, digest = _held["llm"].loaded, xxhash.xxh3_64()
    state = model.transformer.new_state(len(tokens))
    model.prefill(state, tokens[:LEAD])
    before, start, used = model.ram.traffic(), time.perf_counter(), []
    for token in tokens[LEAD:]:
        digest.update(model.step([Chunk(state, [token], LEAD)]))
        used.append(own_memory_bytes())
    seconds, traffic = time.perf_counter() - start, model.ram.traffic().since(before)
    return {
        "seconds": seconds / DECODED,
        "bytes": traffic.bytes / DECODED,
        "hit_rate": traffic.hit_rate,
        "used": median(used),
        "experts_in_ram": float(store.cache.held().mean()) if (store := model.ram.store) else 1,
        "logits": digest.hexdigest(),
    }


def prefill(tokens: list[int]) -> float:
    model, start = _held["llm"].loaded, time.perf_counter()
    model.prefill(model.transformer.new_state(len(tokens)), tokens)
    return len(tokens) / (time.perf_counter() - start)


def strain(tokens: list[int]) -> None:
    """Fills the context, and then runs a batch whose prompts begin alike."""
    llm = _held["llm"]
    llm.generate(tokens[: CONTEXT - 16], 16, ignore_eos=True)
    llm.generate_many([tokens[:LEAD] + [token] * LEAD for token in range(8)], 8, ignore_eos=True)


def decode_figures(rounds: list[tuple[dict, dict, float]], budget: float) -> dict[str, float]:
    """From each round's resident run, budgeted run and disk rate."""
    if any(whole["logits"] != half["logits"] for whole, half, _ in rounds):
        raise SystemExit("The logits under the budget differ from the resident model's.")
    each = [
        {
            "budget_used": half["used"] / budget,
            "experts_in_ram": half["experts_in_ram"],
            "hit_rate": half["hit_rate"],
            "disk_mb_a_token": half["bytes"] / 1e6,
            "disk_gb_per_second": rate / 1e9,
            "resident_ms": 1e3 * whole["seconds"],
            "budgeted_ms": 1e3 * half["seconds"],
            "over_resident_plus_disk": half["seconds"] / (whole["seconds"] + half["bytes"] / rate),
        }
        for whole, half, rate in rounds
    ]
    return {name: median(figures[name] for figures in each) for name in each[0]}


def measure(path: Path, copy: Path, options: argparse.Namespace) -> dict[str, Any]:
    packed = PackedFile(path, check=False)
    tokenizer, expert = Tokenizer(packed.tokenizer_files()), Contents(packed).sizes().expert
    prose = tokenizer.encode_plain(read_text(options.text)[:50_000])
    texts = {"chat": list(chain(*own_windows("chat", tokenizer))), "prose": prose}
    budget = options.budget * packed.size
    size, spawn = LEAD + DECODED, multiprocessing.get_context("spawn")
    if min(map(len, texts.values())) < options.rounds * size or len(prose) < CONTEXT:
        raise SystemExit(f"The texts are too short for {options.rounds} rounds.")
    with ProcessPoolExecutor(1, spawn) as whole, ProcessPoolExecutor(1, spawn) as half:
        whole.submit(load, path, options.threads, None).result()
        half.submit(load, copy, options.threads, budget).result()
        results: dict[str, Any] = {"budget_gib": budget / GIB}
        for name, text in texts.items():
            rounds = []
            for first in range(0, options.rounds * size, size):
                tokens = text[first : first + size]
                runs = [side.submit(decode, tokens).result() for side in (whole, half)]
                rounds.append((*runs, Disk(copy).rate(expert)))
            results[name] = decode_figures(rounds, budget)
        rates = [
            [side.submit(prefill, prose[:PREFILL]).result() for side in (whole, half)]
            for _ in range(options.rounds)
        ]
        results["resident_prefill"] = median(resident for resident, _ in rates)
        results["prefill_ratio"] = median(budgeted / resident for resident, budgeted in rates)
        half.submit(strain, prose).result()
        peak = half.submit(page_cache.own_peak_bytes).result()
        cached = page_cache.cached_bytes(copy)
    return results | {
        "peak_gib": peak / GIB,
        "page_cache_gib": cached / GIB,
        "peak_over_budget": (peak + cached) / budget,
    }


def main() -> str | None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a packed mixture of experts")
    parser.add_argument("--text", type=Path, required=True, help="prose")
    parser.add_argument("--budget", type=float, default=0.7, help="times the file's size")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.model.parent) as folder:
        copy = Path(shutil.copy(options.model, folder))
        page_cache.evict(copy)
        results = measure(options.model, copy, options)
    print(json.dumps(results, indent=2))
    return "The peak was above the budget." if results["peak_over_budget"] > 1 else None
