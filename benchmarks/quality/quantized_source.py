"""Prepares a model from one of llama.cpp's quantized files, and scores both against the original.

It shares its work folder, and so the original's logits, with `frontier`.
"""

import argparse
import json
from pathlib import Path
from statistics import mean

import hotcold
from benchmarks.common.baseline_gguf import make_gguf
from benchmarks.common.checkpoints import cached
from benchmarks.common.ledger import Ledger
from benchmarks.frontier.points import BASELINES, MATRIX, our_points, their_point
from benchmarks.frontier.quality import MAIN, Scorer
from hotcold.measure.quality import WINDOW, _windows
from hotcold.sources.opening import open_model
from hotcold.text.files import read_text
from hotcold.text.tokenizer import Tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text", type=Path, help="scored in its first windows of 512 tokens")
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    add("--type", choices=BASELINES, default="Q4_K_M" + MATRIX)
    add("--windows", type=int, default=8)
    add("--threads", type=int, default=2)
    add("--work", type=Path, default=Path("build/benchmark"))
    options = parser.parse_args()
    if options.windows < 1:
        parser.error("--windows must be at least 1")
    ledger, kind = Ledger(options.work / "ledger"), options.type.removesuffix(MATRIX)
    source = make_gguf(options.model, options.work, kind, importance=kind != options.type)
    packed = hotcold.prepare(source, source.with_suffix(".hotcold"), threads=options.threads)

    original = open_model(cached(options.model))
    tokenizer = Tokenizer(original.tokenizer_files)
    windows = _windows(tokenizer, read_text(options.text), WINDOW)[: options.windows]
    scorer = Scorer(original, {MAIN: windows}, False, ledger, options.threads)
    theirs, ours = their_point(options.type, source, ledger), our_points(packed, [0], ledger)
    scorer.run_theirs(theirs)
    scorer.run_ours(ours)
    results = {}
    for point in (theirs, *ours):
        scores = [score["kl"] for score in scorer.results(point)[MAIN]]
        size = point.path.stat().st_size / 1e6
        results[point.name] = {"file_mb": size, "kl": mean(scores), "kl_by_window": scores}
    print(json.dumps(results, indent=2))
