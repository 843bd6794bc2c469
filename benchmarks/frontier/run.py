"""Decode rate against KL, for our sparsity levels and llama.cpp's quantization types.

Run it as `make frontier TEXT=wiki.test.raw`. Every result is kept in the work folder, so a run
that is stopped goes on where it was. Only the speed stage needs an otherwise idle machine.
"""

import argparse
import json
import platform
from dataclasses import asdict
from pathlib import Path
from typing import Any

import hotcold
from benchmarks.common import turns
from benchmarks.common.baseline_gguf import make_gguf
from benchmarks.common.checkpoints import cached
from benchmarks.common.ledger import Ledger, engine_version, prepare_version
from benchmarks.frontier.picture import draw
from benchmarks.frontier.points import BASELINES, MATRIX, OURS, Point, our_points, their_point
from benchmarks.frontier.quality import HALF, LONG_PROMPT, MAIN, Scorer, note, own_windows
from benchmarks.frontier.table import compare, table
from hotcold.backends.cpu import CpuBackend
from hotcold.formats.packed import PackedFile
from hotcold.loading.loaded import LoadedModel
from hotcold.loading.options import LoadOptions
from hotcold.measure.baseline import LlamaCpp
from hotcold.measure.quality import WINDOW, _windows
from hotcold.measure.speed import _Ours
from hotcold.offline.recipe import DEFAULT_BITS
from hotcold.offline.text.corpus import cut
from hotcold.sources.opening import open_model
from hotcold.text.files import read_text
from hotcold.text.tokenizer import Tokenizer

STAGES = "source", "baseline-quality", "our-quality", "speed", "table", "draw"


class Frontier:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._ledger = options, Ledger(options.work / "ledger")
        self._model = open_model(cached(options.model))
        self._tokenizer = tokenizer = Tokenizer(self._model.tokenizer_files)
        text = read_text(options.text)
        main = _windows(tokenizer, text, WINDOW)[: options.windows]
        if len(main) < options.windows or len(main[0]) < WINDOW:
            raise SystemExit(f"{options.text} is too short for {options.windows} windows")
        texts = {MAIN: main}
        for name in ("code", "chat") if options.other_windows else ():
            texts[name] = own_windows(name, tokenizer)[: options.other_windows]
        if options.long_windows:
            long = cut(tokenizer.encode_plain(text), LONG_PROMPT + HALF, tokenizer.start_tokens)
            if len(long) < options.long_windows:
                raise SystemExit(f"{options.text} is too short for the long windows")
            texts["long"] = long[: options.long_windows]
        self.scorer = Scorer(self._model, texts, options.all_texts, self._ledger, options.threads)

    def theirs(self, make: bool) -> list[Point]:
        """Without `make`, only those whose files an earlier stage made."""
        options, points = self._options, []
        for name in options.baselines:
            key = "gguf", options.model, name
            if make:
                kind = name.removesuffix(MATRIX)
                path = make_gguf(options.model, options.work, kind, importance=kind != name)
                self._ledger.put(key, path.name)
            if (file := self._ledger.get(key)) and (options.work / file).exists():
                points.append(their_point(name, options.work / file, self._ledger))
        return points

    def ours(self, make: bool) -> list[Point]:
        options, paths = self._options, list(self._options.packed)
        for bits in () if paths else options.bits:
            path = options.work / f"{Path(options.model).name}-{bits:g}-{prepare_version()}.hotcold"
            if make:
                hotcold.prepare(options.model, path, bits=bits, threads=options.threads)
            if path.exists():
                paths.append(path)
        for path in paths:
            if PackedFile(path, check=False).manifest.revision != self._model.source.revision:
                raise SystemExit(f"{path} was not made from {options.model}")
        points = [p for path in paths for p in our_points(path, options.levels, self._ledger)]
        if len({point.name for point in points}) < len(points):
            raise SystemExit("two packed files have the same bits: give them to separate runs")
        return points

    def time(self, points: list[Point]) -> None:
        """All points at once: an importance matrix changes some tensors' types, and so the rate."""
        options, key = self._options, self._speed_key(points)
        rounds = [] if options.retime else (self._ledger.get(key) or {}).get("rounds", [])
        if len(rounds) >= options.rounds:
            return
        backend = CpuBackend(options.threads)
        text = turns.timed_text(self._tokenizer, options.tokens)
        files = {path: PackedFile(path) for path in {p.path for p in points if p.engine == OURS}}
        runners: dict[str, Any] = {}
        builds = {"kernels": backend.kernels}
        for point in points:
            if point.engine == OURS:
                loading = LoadOptions(context=len(text), sparsity=point.sparsity, device="cpu")
                engine = LoadedModel(files[point.path], loading, backend)
                runners[point.name] = _Ours(engine)
            else:
                vocabulary = self._model.config.vocab_size
                runners[point.name] = rival = LlamaCpp(
                    point.path, vocabulary, options.threads, len(text)
                )
                builds["llama_cpp"] = f"{rival.version}; {rival.build}"
        timer = turns.Turns(backend, runners, text)
        while len(rounds) < options.rounds:
            rounds.append(timer.round(len(rounds)))
            self._ledger.put(key, {"rounds": rounds, "builds": builds})
            note(f"speed: round {len(rounds)} of {options.rounds}")

    def results(self) -> dict[str, Any]:
        """What has been measured so far, of these files and this engine."""
        options, points = self._options, self.ours(make=False) + self.theirs(make=False)
        timed = self._ledger.get(self._speed_key(points)) or {"rounds": [], "builds": {}}
        rounds, scores = timed["rounds"], {p.name: self.scorer.results(p) for p in points}
        return {
            "model": options.model,
            "text": options.text.name,
            "threads": options.threads,
            "rounds": len(rounds),
            "decode_tokens": options.tokens,
            "bandwidth": turns.bandwidth(rounds) if rounds else None,
            **timed["builds"],
            "points": [
                asdict(point)
                | {"path": point.path.name, "file_mb": point.path.stat().st_size / 1e6}
                | compare(point.name, rounds, scores)
                for point in points
            ],
        }

    def _speed_key(self, points: list[Point]) -> object:
        timed = sorted((point.name, point.identity) for point in points)
        settings = self._options.threads, self._options.tokens
        return "speed", platform.node(), engine_version(), settings, timed


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    add("--text", type=Path, help="the text on which every point is scored")
    add("--windows", type=positive, default=8, help="of --text")
    add("--other-windows", type=int, default=4, choices=range(5), help="of code, and of chat")
    add("--long-windows", type=int, default=0, help=f"of --text, after {LONG_PROMPT} tokens each")
    add("--all-texts", action="store_true", help="score every point on code and chat too")
    add("--bits", type=float, nargs="*", default=[3, DEFAULT_BITS], help="a packed file for each")
    add("--packed", type=Path, nargs="+", default=[], help="ready files, in place of --bits")
    add(
        "--levels",
        type=float,
        nargs="*",
        default=[0, 0.1, 0.2, 0.3, 0.4],
        help="beside the auto one",
    )
    add("--baselines", nargs="*", choices=BASELINES, default=BASELINES)
    add("--threads", type=positive, default=2)
    add("--rounds", type=positive, default=5, help="in all, with those already timed")
    add("--tokens", type=positive, default=64, help="decoded in each turn")
    add("--retime", action="store_true", help="forget the rounds already timed")
    add("--only", nargs="+", choices=STAGES, default=STAGES)
    add("--work", type=Path, default=Path("build/benchmark"))
    add("--picture", type=Path, default=Path("build/benchmark/frontier.png"))
    options = parser.parse_args()
    if not options.text and set(options.only) != {"draw"}:
        parser.error("--text is needed: `make frontier TEXT=wiki.test.raw`")
    return options


def measure(options: argparse.Namespace, output: Path) -> None:
    frontier, stages = Frontier(options), options.only
    if "source" in stages:
        frontier.scorer.run_source()
    if "baseline-quality" in stages:
        for point in frontier.theirs(make=True):
            frontier.scorer.run_theirs(point)
    if "our-quality" in stages:
        frontier.scorer.run_ours(frontier.ours(make=True))
    if "speed" in stages:
        frontier.time(frontier.ours(make=True) + frontier.theirs(make=True))
    results = frontier.results()
    output.write_text(json.dumps(results, indent=2))
    output.with_suffix(".md").write_text(table(results))
    print(table(results))


def main() -> None:
    options = parse()
    output = options.work / f"{Path(options.model).name}-frontier.json"
    if set(options.only) != {"draw"}:
        measure(options, output)
    if "draw" in options.only:
        if not output.exists():
            raise SystemExit(f"{output} does not exist: run the other stages first")
        draw(json.loads(output.read_text()), options.picture)
