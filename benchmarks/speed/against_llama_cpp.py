"""Measures every headline figure beside a natively built llama.cpp running Q4_K_M. Linux only.

Run it as `make benchmark TEXT=wiki.test.raw`, with nothing else running.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import hotcold
from benchmarks.common.baseline_gguf import make_gguf
from benchmarks.common.checkpoints import on_disk
from benchmarks.common.processes import first_output_seconds, report, watch
from hotcold.api import DEFAULT_MODEL
from hotcold.formats.packed import PackedFile


def first_prepare(model: str, threads: str) -> tuple[dict, Path]:
    on_disk(model)  # the download is not timed
    run = watch(["prepare", model, "-t", threads])
    return {"seconds": run.seconds, "mb_beyond_page_cache": run.anonymous / 1e6}, Path(run.output)


def memory(model: str, path: Path, threads: str) -> dict:
    """Peak resident memory for a prompt of about 1,000 tokens and 128 more."""
    prompt = "The committee met on Tuesday to discuss the harbour. " * 100
    packed, tokens = PackedFile(path), len(hotcold.load(path).tokenize(prompt)) + 128
    run = watch(["run", model, "-t", threads, "--raw", "-p", prompt, "-n", "128", "--ignore-eos"])
    caches = [layer.own_kv for layer in packed.config.layer_specs if layer.own_kv]
    cache = tokens * sum(kv.kv_heads * kv.head_dim for kv in caches) * 2 * 2
    sizes = {"peak": run.resident, "file": packed.size, "kv": cache}
    return {
        f"{k}_mb": v / 1e6
        for k, v in (sizes | {"rest": run.resident - packed.size - cache}).items()
    }


def crowding(model: str, threads: int, rounds: int = 3) -> dict:
    """Decode rates with too many threads, and beside a busy process, over the usual rate."""

    def rate(count: int) -> float:
        figures = report("bench", model, "-t", count, "-r", 1, "-p", 8, "-n", 48)
        return figures["decode"][-1]["tokens_per_second"]

    crowded, shared = [], []
    for _ in range(rounds):
        usual = rate(threads)
        crowded.append(rate(8 * threads) / usual)
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
            try:
                shared.append(rate(threads) / usual)
            finally:
                neighbour.kill()
    return {"eight_times_the_threads": median(crowded), "one_busy_neighbour": median(shared)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--text", help="the text for KL; by default, the built-in one")
    parser.add_argument("--windows", default="8")
    parser.add_argument("--threads", default="2")
    parser.add_argument("--work", type=Path, default=Path("build/benchmark"))
    options = parser.parse_args()
    model, threads = options.model, options.threads

    options.work.mkdir(parents=True, exist_ok=True)
    gguf = make_gguf(model, options.work, "Q4_K_M", importance=True)
    both = ["--against", gguf, "-t", threads]
    text = ["--windows", options.windows, *(["--text", options.text] if options.text else [])]
    results = {}
    with tempfile.TemporaryDirectory(dir=options.work) as home:
        os.environ["HOTCOLD_HOME"] = home
        results["prepare_default_model"], _ = first_prepare(DEFAULT_MODEL, threads)
        results["prepare"], path = first_prepare(model, threads)
        time.sleep(5)  # for the system to finish writing
        start = ["run", model, "-t", threads, "-p", "Why is the sky blue?", "-n", "1"]
        results["first_token_seconds"] = median(first_output_seconds(start) for _ in range(5))
        results["memory"] = memory(model, path, threads)
        results["speed"] = report("bench", model, *both)
        results["crowding"] = crowding(model, int(threads))
        results["quality"] = report("eval", model, *both, *text)
    print(json.dumps(results, indent=2))
