"""A real mixture with half of its experts on disk, in turns with the same model wholly in RAM.

Each has a process of its own, and the budgeted one reads a copy of the file, so that its peak
memory and the page cache that it causes can be told from the other's.
"""

import argparse
import json
import multiprocessing
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import chain
from pathlib import Path
from statistics import median

import xxhash

import hotcold
from benchmarks.common import page_cache
from benchmarks.frontier.quality import own_windows
from hotcold.backends.cpu import CpuBackend
from hotcold.formats.packed import PackedFile
from hotcold.loading.options import LoadOptions
from hotcold.loading.ram import Ram
from hotcold.model.transformer import Chunk
from hotcold.text.files import read_text
from hotcold.text.tokenizer import Tokenizer
from hotcold.weights.budget import GIB
from hotcold.weights.contents import Contents
from hotcold.weights.disk import Disk

CONTEXT, PREFILL, LEAD, DECODED = 1024, 512, 64, 96  # tokens
_held: dict[str, hotcold.Model] = {}  # in each worker process


def load(path: Path, threads: int, share: float | None) -> dict[str, float]:
    """With this share of the experts in RAM, or with no budget."""
    budget = None
    if share is not None:
        packed = PackedFile(path, check=False)
        sizes, ram = Contents(packed).sizes(), Ram(packed, CpuBackend(1), LoadOptions())
        weights = sizes.resident + share * sizes.experts * sizes.slot
        budget = (ram.process_bytes + ram.state_bytes(CONTEXT) + weights) / GIB
    _held["llm"] = llm = hotcold.load(path, threads, CONTEXT, device="cpu", ram_budget=budget)
    llm.generate("Once upon a time", 8)  # as a user would, with the tokenizer and the sampler
    tiers = llm.loaded.ram.store and llm.loaded.ram.store.tiers
    return {"budget_gib": budget, "experts_in_ram": tiers and tiers.slots / tiers.sizes.experts}


def decode(tokens: list[int]) -> dict[str, float | str]:
    """Figures for one token, and a hash of all the logits."""
    model, digest = _held["llm"].loaded, xxhash.xxh3_64()
    state = model.transformer.new_state(len(tokens))
    model.prefill(state, tokens[:LEAD])
    before, start = model.ram.traffic(), time.perf_counter()
    for token in tokens[LEAD:]:
        digest.update(model.step([Chunk(state, [token], LEAD)]))
    seconds, traffic = time.perf_counter() - start, model.ram.traffic().since(before)
    return {
        "seconds": seconds / DECODED,
        "bytes": traffic.bytes / DECODED,
        "hit_rate": traffic.hit_rate,
        "logits": digest.hexdigest(),
    }


def prefill(tokens: list[int]) -> float:
    model, start = _held["llm"].loaded, time.perf_counter()
    model.prefill(model.transformer.new_state(len(tokens)), tokens)
    return len(tokens) / (time.perf_counter() - start)


def decode_figures(rounds: list[tuple[dict, dict, float]]) -> dict[str, float]:
    """From each round's resident run, budgeted run and disk rate."""
    if any(whole["logits"] != half["logits"] for whole, half, _ in rounds):
        raise SystemExit("The logits under the budget differ from the resident model's.")
    each = [
        {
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


def measure(path: Path, copy: Path, options: argparse.Namespace) -> dict[str, object]:
    packed = PackedFile(path, check=False)
    tokenizer, expert = Tokenizer(packed.tokenizer_files()), Contents(packed).sizes().expert
    prose = tokenizer.encode_plain(read_text(options.text)[:50_000])
    texts = {"chat": list(chain(*own_windows("chat", tokenizer))), "prose": prose}
    size, spawn = LEAD + DECODED, multiprocessing.get_context("spawn")
    if min(map(len, texts.values())) < max(PREFILL, options.rounds * size):
        raise SystemExit(f"The texts are too short for {options.rounds} rounds.")
    with ProcessPoolExecutor(1, spawn) as whole, ProcessPoolExecutor(1, spawn) as half:
        whole.submit(load, path, options.threads, None).result()
        results = half.submit(load, copy, options.threads, options.share).result()
        for name, text in texts.items():
            rounds = []
            for first in range(0, options.rounds * size, size):
                tokens = text[first : first + size]
                runs = [side.submit(decode, tokens).result() for side in (whole, half)]
                rounds.append((*runs, Disk(copy).rate(expert)))
            results[name] = decode_figures(rounds)
        rates = [
            [side.submit(prefill, prose[:PREFILL]).result() for side in (whole, half)]
            for _ in range(options.rounds)
        ]
        results["resident_prefill"] = median(resident for resident, _ in rates)
        results["prefill_ratio"] = median(budgeted / resident for resident, budgeted in rates)
        results["peak_gib"] = half.submit(page_cache.own_peak_bytes).result() / GIB
        return results | {"page_cache_gib": page_cache.cached_bytes(copy) / GIB}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a packed mixture of experts")
    parser.add_argument("--text", type=Path, required=True, help="prose")
    parser.add_argument("--share", type=float, default=0.5, help="of the experts, in RAM")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.model.parent) as folder:
        copy = Path(shutil.copy(options.model, folder))
        page_cache.evict(copy)
        print(json.dumps(measure(options.model, copy, options), indent=2))
