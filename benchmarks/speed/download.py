"""`plan` and `prepare` against a stand-in for the Hub on loopback: what they fetch, how well the
download hides behind the packing, the peak of disk, and what is lost when they are killed."""

import argparse
import hashlib
import json
import os
import random
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.common.processes import HOTCOLD
from benchmarks.common.stand_in_hub import Fault, Request, StandInHub, merged, shared_bytes
from hotcold.formats.unfinished import Unfinished
from hotcold.sources.inventory import total_bytes
from hotcold.sources.opening import open_model
from hotcold.sources.source import locate

DEFAULT_MODEL, REPO = "HuggingFaceTB/SmolLM2-135M-Instruct", "stand-in/model"
PARTS = ("plan", "overlap", "disk", "kills")
POLL = 0.02  # seconds
CUT_SHARE = 0.05  # of the answers, while `kills` runs


@dataclass
class Prepared:
    seconds: float
    size: int
    sha256: str
    requests: list[Request]


class Bench:
    def __init__(self, hub: StandInHub, folder: Path, options: argparse.Namespace) -> None:
        self.hub, self.options, self.scratch = hub, options, folder
        source = locate(options.model)
        names = {*source.gguf, *source.shards}
        self.weights = sum((source.folder / name).stat().st_size for name in names)
        self.layer = max(map(total_bytes, open_model(source).inventory.layers))
        # Beside a checkpoint's config and tokenizer lie exports that would take long to hash.
        small = (path for path in source.folder.iterdir() if path.suffix != ".safetensors")
        names |= set() if source.gguf else {path.name for path in small if path.is_file()}
        hub.commit(REPO, {name: source.folder / name for name in names})

    def empty(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
        (self.scratch / "tmp").mkdir(parents=True)
        self.hub.log.clear()

    def run(self, command: str, *flags: str, until: Callable[[], bool] | None = None) -> str | None:
        """Returns the command's output, or None if it was killed because `until` became true."""
        options = self.options
        flags += ("-t", options.threads, *(["--bits", options.bits] if options.bits else []))
        environment = self.hub.environment(self.scratch) | {"TMPDIR": str(self.scratch / "tmp")}
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            process = subprocess.Popen(
                [*HOTCOLD, command, REPO, *flags], env=environment, **streams
            )
            try:
                while process.poll() is None:
                    if until and until():
                        return None
                    time.sleep(POLL)
            finally:
                process.kill()
                process.wait()
            out.seek(0)
            err.seek(0)
            if process.returncode:
                raise SystemExit(f"hotcold {command} failed:\n{err.read()}")
            return out.read()

    def prepare(self, watch: Callable[[], None] = lambda: None) -> Prepared:
        """From nothing, without a break."""
        self.empty()
        start = time.perf_counter()
        self.run("prepare", until=lambda: bool(watch()))
        seconds = time.perf_counter() - start
        return Prepared(seconds, *self.result(), self.hub.transfers())

    def files(self) -> list[Path]:
        return list(self.scratch.glob("home/*/[!.]*.hotcold"))

    def result(self) -> tuple[int, str]:
        """The packed file's size and hash."""
        (path,) = self.files()
        with path.open("rb") as file:
            return path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest()

    def share_done(self) -> float:
        folders = self.scratch.glob("home/*/")
        return max((work.share for f in folders for work in Unfinished.all_in(f)), default=0)

    @cached_property
    def alone(self) -> Prepared:
        """With nothing to slow it, neither a throttle nor a watcher."""
        return self.prepare()


def plan(bench: Bench) -> dict[str, object]:
    bench.empty()
    start = time.perf_counter()
    predicted = json.loads(bench.run("plan", "--json"))["file_bytes"]
    seconds, fetched = time.perf_counter() - start, bench.hub.bytes_sent()
    return {
        "seconds": seconds,
        "requests": len(bench.hub.log),
        "fetched_bytes": fetched,
        "share_of_weights": fetched / bench.weights,
        "predicted_bytes": predicted,
        "real_bytes": bench.alone.size,
        "error": predicted / bench.alone.size - 1,
    }


def overlap(bench: Bench) -> dict[str, object]:
    alone = bench.alone
    bench.hub.rate = rate = bench.weights / alone.seconds
    together = bench.prepare()
    bench.hub.rate = None
    return {
        "seconds_packing_alone": alone.seconds,
        "mb_a_second": rate / 1e6,
        "seconds_together": together.seconds,
        "ratio": together.seconds / alone.seconds,
        "requests": len(together.requests),
        "fetched_over_weights": _sent(together.requests) / bench.weights,
        "same_file": together.sha256 == alone.sha256,
    }


def disk(bench: Bench) -> dict[str, object]:
    """Without a throttle, so that the download is as far ahead as it may be."""
    samples: list[int] = []
    size = bench.prepare(lambda: samples.append(_disk_bytes(bench.scratch))).size
    allowed = round(1.15 * size + 2 * bench.layer)
    return {
        "peak_bytes": max(samples),
        "allowed_bytes": allowed,
        "peak_over_allowed": max(samples) / allowed,
        "file_bytes": size,
        "left_beside_file_bytes": _disk_bytes(bench.scratch) - size,
        "samples": len(samples),
    }


def kills(bench: Bench) -> dict[str, object]:
    """The moments are drawn evenly from an unbroken run, after its first request for a file. Each
    is then a share of the work and a delay, since a restart does not keep that run's clock."""
    hub, draw = bench.hub, random.Random(bench.options.seed)
    timeline: list[tuple[float, float]] = []  # the share, and the seconds since it was reached
    clock = _StepClock(bench)
    unbroken = bench.prepare(lambda: timeline.extend(clock.read()))
    picks = sorted(draw.choices(range(len(timeline)), k=bench.options.kills))

    faults = {"cuts": 0, "http_429": 0}

    def fault(request: Request) -> Fault | None:
        if len(request.asked) < 2 or request.kind != "file" or draw.random() >= CUT_SHARE:
            return None
        if faults["cuts"] and not faults["http_429"]:
            faults["http_429"] += 1
            return Fault(status=429, headers={"Retry-After": "1"})
        faults["cuts"] += 1
        return Fault(cut_after=draw.randrange(len(request.asked)))

    hub.fault, moments = fault, [timeline[pick] for pick in picks]
    again, killed_at, hashes, sent = [], [], [], 0
    while moments:  # a restart may finish before its moment, and the rest then get a new round
        bench.empty()
        earlier: list[Request] = []
        while not bench.files():
            hub.log.clear()
            bench.run("prepare", until=_reached(bench, moments[0] if moments else None))
            if earlier:
                again.append(shared_bytes(merged(earlier), merged(hub.transfers())) / bench.layer)
            earlier += hub.transfers()
            if not bench.files():
                killed_at.append(round(bench.share_done(), 3))
                del moments[0]
        moments = [(share, delay / 2) for share, delay in moments]
        hashes.append(bench.result()[1])
        sent += _sent(earlier)
    hub.fault = lambda request: None
    # The calibration's rows of the embedding come first, and then again with the whole table.
    distinct = sum(len(span) for spans in merged(unbroken.requests).values() for span in spans)
    return {
        "kills": len(killed_at),
        **faults,
        "rounds": len(hashes),
        "same_file": all(each == unbroken.sha256 for each in hashes),
        "most_layers_again": max(again, default=0),
        "layers_again": [round(layers, 2) for layers in again],
        "killed_at_shares": killed_at,
        "layers_twice_when_unbroken": (_sent(unbroken.requests) - distinct) / bench.layer,
        "fetched_over_weights_a_round": sent / max(1, len(hashes)) / bench.weights,
    }


class _StepClock:
    def __init__(self, bench: Bench) -> None:
        self._bench, self._share, self._since = bench, -1.0, 0.0

    def read(self) -> list[tuple[float, float]]:
        """The share that is done and the seconds since it was. Nothing before the first request
        for a file, or once the work is over."""
        if self._bench.files() or (self._share < 0 and not self._bench.hub.transfers()):
            return []
        if (share := self._bench.share_done()) > self._share:
            self._share, self._since = share, time.perf_counter()
        return [(self._share, time.perf_counter() - self._since)]


def _reached(bench: Bench, moment: tuple[float, float] | None) -> Callable[[], bool] | None:
    clock = _StepClock(bench)
    return moment and (lambda: any(now >= moment for now in clock.read()))


def _sent(requests: Iterable[Request]) -> int:
    return sum(len(request.sent) for request in requests)


def _disk_bytes(folder: Path) -> int:
    """In blocks, so that a hole counts for nothing. Files may come and go meanwhile."""
    blocks = {}  # by inode, so that a file that is renamed meanwhile counts once
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                stat = Path(parent, name).lstat()
                blocks[stat.st_ino] = stat.st_blocks
    return 512 * sum(blocks.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--model", type=Path, help=f"a folder or GGUF file; else {DEFAULT_MODEL}")
    parser.add_argument("--bits")
    parser.add_argument("--threads", default="2")
    parser.add_argument("--latency", type=float, default=0, help="seconds before each answer")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--work", type=Path, default=Path("build/benchmark"))
    options = parser.parse_args()
    if not options.model:
        needed = ["*config.json", "tokenizer.json", "model.safetensors"]
        options.model = Path(snapshot_download(DEFAULT_MODEL, allow_patterns=needed))
    options.work.mkdir(parents=True, exist_ok=True)
    with StandInHub() as hub, tempfile.TemporaryDirectory(dir=options.work) as folder:
        hub.latency = options.latency
        bench = Bench(hub, Path(folder).resolve() / "scratch", options)
        print(json.dumps({"weights_bytes": bench.weights, "layer_bytes": bench.layer}), flush=True)
        for part in (plan, overlap, disk, kills):
            if part.__name__ in options.parts:
                print(json.dumps({"part": part.__name__, **part(bench)}), flush=True)
