"""Each point's KL from the source model, window by window, as `hotcold eval` defines it."""

import sys
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
import xxhash

from benchmarks.common.ledger import Ledger, engine_version
from benchmarks.frontier.points import OURS, Point
from hotcold.backends.cpu import CpuBackend
from hotcold.backends.reference import ReferenceBackend
from hotcold.formats.packed import PackedFile
from hotcold.loading.loaded import LoadedModel
from hotcold.loading.options import LoadOptions
from hotcold.measure.baseline import LlamaCpp
from hotcold.measure.quality import WINDOW
from hotcold.model.head import Head
from hotcold.model.transformer import Chunk
from hotcold.offline.cores import using_cores
from hotcold.offline.profiling.layerwise import States
from hotcold.offline.profiling.profile import record
from hotcold.offline.quality.score import Score, Truth
from hotcold.offline.text.corpus import Window, read_documents
from hotcold.sources.protocol import SourceModel
from hotcold.text.tokenizer import Tokenizer

MAIN = "text"  # the name of the user's text, on which every point is scored
HALF = WINDOW // 2  # the tokens at the end of a window that count as generated, and are scored
LONG_PROMPT = 4096


def own_windows(name: str, tokenizer: Tokenizer) -> list[Window]:
    """The start of each document of "code" or "chat" that fills a window of this model's tokens."""
    source = Path(__file__).parent / "texts" / f"{name}.toml"
    windows = read_documents(source, tokenizer)
    return [window[:WINDOW] for window in windows if len(window) >= WINDOW]


class Scorer:
    """Computes only what the ledger lacks.

    Our results are filed under a hash of the point's logits for the first window. After any change
    to the engine that window runs again, and the rest are kept only if every bit of it is the same.
    """

    def __init__(
        self,
        model: SourceModel,
        texts: dict[str, list[Window]],
        all_texts: bool,
        ledger: Ledger,
        threads: int,
    ) -> None:
        self._model, self._texts, self._all_texts = model, texts, all_texts
        self._ledger, self._threads = ledger, threads
        self._first = texts[MAIN][0]

    def results(self, point: Point) -> dict[str, list[dict[str, float]]]:
        """By text, for the texts whose every window is scored."""
        found = {
            name: [self._ledger.get(self._key(point, window)) for window in windows]
            for name, windows in self._texts.items()
        }
        return {name: scores for name, scores in found.items() if scores and all(scores)}

    def run_source(self) -> None:
        """One pass through the layers for all windows."""
        model = self._model
        windows = [w for w in self._windows() if not self._source_path(w).exists()]
        if not windows:
            return
        outer = model.outer()
        states = States(model.config, outer, windows)
        with using_cores(self._threads):
            for index in range(model.config.layers):
                record(model, index, model.weights(index), states, ())
                note(f"source: layer {index + 1} of {model.config.layers}")
            head = Head(ReferenceBackend(), model.config, outer)
            for index, window in enumerate(windows):
                logits = head.logits(states.of(index)[-HALF:]).astype(np.float32)
                self._ledger.write(self._source_path(window), logits.tobytes())

    def run_theirs(self, point: Point) -> None:
        if missing := [window for window in self._windows() if self._lacks(point, window)]:
            self.run_source()
            vocabulary, context = self._model.config.vocab_size, max(map(len, missing))
            rival = LlamaCpp(point.path, vocabulary, self._threads, context, all_logits=True)
            for window in missing:
                self._score(point, window, rival.logits(window)[-HALF:])

    def run_ours(self, points: Sequence[Point]) -> None:
        self.run_source()
        backend, context = CpuBackend(self._threads), max(map(len, self._windows()))
        for path, group in groupby(points, lambda point: point.path):
            packed = PackedFile(path)
            engines = {
                point: LoadedModel(
                    packed,
                    LoadOptions(context=context, sparsity=point.sparsity, device="cpu"),
                    backend,
                )
                for point in group
            }
            for window in self._windows():
                missing = [point for point in engines if self._lacks(point, window)]
                halves = generated_logits([engines[point] for point in missing], window)
                for point, logits in zip(missing, halves, strict=True):
                    if window == self._first:
                        behaviour = xxhash.xxh3_128_hexdigest(logits.tobytes())
                        self._ledger.put(self._behaviour_key(point), behaviour)
                    self._score(point, window, logits)

    def _windows(self) -> list[Window]:
        return [window for windows in self._texts.values() for window in windows]

    def _lacks(self, point: Point, window: Window) -> bool:
        wanted = self._all_texts or point.headline or window in self._texts[MAIN]
        return wanted and self._ledger.get(self._key(point, window)) is None

    def _score(self, point: Point, window: Window, logits: np.ndarray) -> None:
        source = np.fromfile(self._source_path(window), np.float32).reshape(logits.shape)
        score = Score()
        score.add(Truth(window[-WINDOW:], source), logits)
        quality = score.quality()
        self._ledger.put(self._key(point, window), {"kl": quality.kl, "top1": quality.top1})
        note(f"{point.name}: KL {quality.kl:.4f} on window {self._windows().index(window) + 1}")

    def _source_path(self, window: Window) -> Path:
        return self._ledger.path(("source", self._model.source.revision, window), ".f32")

    def _behaviour_key(self, point: Point) -> object:
        return "behaviour", point.identity, point.sparsity, engine_version(), self._first

    def _key(self, point: Point, window: Window) -> object:
        behaviour = self._ledger.get(self._behaviour_key(point)) if point.engine == OURS else None
        return "kl", self._model.source.revision, point.identity, point.sparsity, behaviour, window


def generated_logits(engines: Sequence[LoadedModel], window: Window) -> Iterator[np.ndarray]:
    """`logits(window, half)[half:]` for levels of one file, which share a dense prompt."""
    half, cache = max(len(window) // 2, len(window) - HALF), None
    for engine in engines:
        if cache is None or engine.transformer.sparse_tokens.prompts:
            cache = engine.transformer.new_state(len(window))
            engine.prefill(cache, window[:half])
        cache.rewind(half)
        yield engine.transformer.step([Chunk(cache, window[half:], half, len(window) - half)])


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
