"""Fetches the parts of a source on the Hub shortly before they are needed, and then deletes them.

The work is a list of stages, such as layers. Each stage's bytes are cut into pieces, which threads
fetch in order. A piece is a file of its own, so it survives an interruption.
"""

import threading
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import xxhash

from hotcold.errors import ReadError
from hotcold.formats.container import storing
from hotcold.progress import Advance, no_progress
from hotcold.sources.hub import HubFile
from hotcold.sources.inventory import Inventory, is_remote, total_bytes
from hotcold.sources.ranges import Extent
from hotcold.system import in_use
from hotcold.system.files import HeldFile

_CONNECTIONS = 12  # the embedding's rows are a thousand small requests
HELD_LAYERS = 2  # the one that is being packed, and the next
# In bytes. A piece is lost if it is interrupted, and each costs a request.
_PIECES_A_LAYER, _LEAST_PIECE, _MOST_PIECE = 16, 1 << 16, 1 << 24
# So short a gap between rows is fetched, to save a request.
_GAPS_A_LAYER, _LEAST_GAP, _MOST_GAP = 4096, 64, 1 << 16
SHARED = -1  # the stage of what is needed throughout


@dataclass(eq=False)
class _Piece:
    file: HubFile
    start: int
    end: int
    stage: int
    path: Path | None = None  # once it has arrived

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def stem(self) -> str:
        """Its file's name has this, and a checksum as the suffix."""
        where = f"{self.stage == SHARED} {self.file.name} {self.start} {self.end}"
        return xxhash.xxh3_128_hexdigest(where.encode())


def held_bytes(inventory: Inventory) -> int:
    """About the most that a download of these has on disk at one time."""
    layers = HELD_LAYERS + 0.5  # the half stands for the calibration's rows of the tables
    needed = total_bytes(inventory.shared, is_remote) + round(layers * _layer_bytes(inventory))
    return min(needed, total_bytes(inventory.extents, is_remote))


@contextmanager
def downloading(
    inventory: Inventory,
    stages: Sequence[Sequence[Extent]],
    folder: Path,
    shared: Sequence[Extent] = (),
) -> Iterator["Download"]:
    """`shared` is needed throughout, as that of `inventory` is, and is the stage SHARED.

    `folder` goes if the block ends well. For a source on this machine, nothing happens.
    """
    download = Download([*inventory.shared, *shared], stages, folder, _layer_bytes(inventory))
    try:
        download.start()
        yield download
    finally:
        download.stop()
    in_use.discard_folder(folder)


class Download:
    """Reads of the source's files come from its pieces. Any other read goes to the server."""

    def __init__(
        self, shared: Sequence[Extent], stages: Sequence[Sequence[Extent]], folder: Path, layer: int
    ) -> None:
        """`layer` is the size of the largest, in bytes."""
        self._folder, self._room = folder, HELD_LAYERS * layer
        most = min(max(layer // _PIECES_A_LAYER, _LEAST_PIECE), _MOST_PIECE)
        gap = min(max(layer // _GAPS_A_LAYER, _LEAST_GAP), _MOST_GAP)
        self._stages = {SHARED: list(_cut(shared, SHARED, most, gap))}
        for stage, extents in enumerate(stages):
            self._stages[stage] = list(_cut(extents, stage, most, _LEAST_GAP))
        self._files = {piece.file for pieces in self._stages.values() for piece in pieces}
        # All below are guarded by the condition.
        self._changed = threading.Condition()
        self._waiting: list[_Piece] = []  # the next to fetch is last
        self._stage, self._held = SHARED, 0  # bytes that stages have fetched or are fetching
        self._failure: BaseException | None = None
        self._stopped = False

    def start(self) -> None:
        if not self._files:
            return
        pieces = [piece for pieces in self._stages.values() for piece in pieces]
        self._adopt(pieces)
        self._waiting = [piece for piece in reversed(pieces) if not piece.path]
        self._held = sum(piece.size for piece in pieces if piece.path and piece.stage != SHARED)
        for file in self._files:
            file.copies = self
        for _ in range(_CONNECTIONS):  # daemons, since a connection may hang
            threading.Thread(target=self._work, name="hotcold-download", daemon=True).start()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()
        for file in self._files:
            file.copies = None

    def wait(self, stage: int, size: float = 0, advance: Advance = no_progress) -> None:
        """Until this stage has arrived, which counts for `size` in the progress.

        Earlier stages are deleted, so their results must be safe by now.
        """
        pieces, told = self._stages[stage], 0.0
        missing = pieces[::-1]  # the next to arrive is last
        with self._changed:
            for earlier in range(max(0, self._stage), stage):
                for piece in self._stages[earlier]:
                    self._delete(piece)
            self._stage = stage
            self._changed.notify_all()
            while missing:
                if missing[-1].path:
                    missing.pop()
                    continue
                if self._failure:
                    raise self._failure
                arrived = size * (1 - len(missing) / len(pieces))
                advance(arrived - told)
                told = arrived
                self._changed.wait(timeout=1)  # Ctrl-C ends no endless wait on Windows
        advance(size - told)

    def read(self, file: HubFile, start: int, end: int) -> np.ndarray | None:
        if not (pieces := self._covering(file, start, end)):
            return None
        data = np.empty(end - start, np.uint8)
        for piece in pieces:
            first, last = max(start, piece.start), min(end, piece.end)
            try:
                with self._changed:  # it is not being replaced
                    assert piece.path
                    stored = HeldFile(piece.path)  # which may be deleted meanwhile
                part = data[first - start : last - start]
                got = stored.read(first - piece.start, part, len(part))
            except OSError as error:
                raise ReadError(f"{piece.path} cannot be read: {error.strerror}") from error
            if got < last - first:
                raise ReadError(f"{piece.path} was cut short while it was being read")
        return data

    def fetch_again(self, file: HubFile, start: int, end: int) -> None:
        for piece in self._covering(file, start, end):
            self._fetch(piece)

    def _covering(self, file: HubFile, start: int, end: int) -> list[_Piece]:
        """The pieces that hold all of this range, if the present stage or the shared one has it."""
        for stage in (self._stage, SHARED):
            pieces, at = self._stages[stage], start
            after = bisect_right(pieces, (file.name, start), key=lambda p: (p.file.name, p.start))
            for index in range(max(0, after - 1), len(pieces)):
                piece = pieces[index]
                if piece.file is not file or not piece.start <= at < piece.end or not piece.path:
                    break
                if (at := piece.end) >= end:
                    return pieces[max(0, after - 1) : index + 1]
        return []

    def _work(self) -> None:
        try:
            while piece := self._next():
                self._fetch(piece)
        except BaseException as error:
            with self._changed:
                self._failure = self._failure or error
                self._changed.notify_all()

    def _next(self) -> _Piece | None:
        with self._changed:
            while self._waiting and not (self._stopped or self._failure):
                piece = self._waiting[-1]
                if piece.stage <= self._stage or self._held + piece.size <= self._room:
                    self._held += 0 if piece.stage == SHARED else piece.size
                    return self._waiting.pop()
                self._changed.wait()
        return None

    def _fetch(self, piece: _Piece) -> None:
        data = bytearray()
        for chunk in piece.file.chunks(piece.start, piece.end):
            if self._stopped:
                return
            data += chunk
        path = self._folder / f"{piece.stem}.{xxhash.xxh3_64_hexdigest(data)}"
        with self._changed, storing(self._folder):  # once it has stopped, nothing is written
            if not self._stopped and piece.path != path:
                path.write_bytes(data)
                if piece.path:
                    in_use.delete(piece.path)
                piece.path = path
                self._changed.notify_all()

    def _delete(self, piece: _Piece) -> None:
        if piece.path:
            with suppress(OSError):
                in_use.delete(piece.path, brief=True)
            piece.path = None
            self._held -= piece.size

    def _adopt(self, pieces: Sequence[_Piece]) -> None:
        """Takes over the sound pieces that an interrupted download left, and deletes the rest."""
        wanted = {piece.stem: piece for piece in pieces}
        with storing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            for path in list(self._folder.iterdir()):
                piece = wanted.get(path.stem)
                if piece and not piece.path and path.suffix[1:] == _checksum(path):
                    piece.path = path
                else:
                    in_use.delete(path)


def _checksum(path: Path) -> str:
    return xxhash.xxh3_64_hexdigest(path.read_bytes())


def _layer_bytes(inventory: Inventory) -> int:
    return max(map(total_bytes, inventory.layers), default=0)


def _cut(extents: Iterable[Extent], stage: int, most: int, gap: int) -> Iterator[_Piece]:
    """In order of file and place. They have even sizes, of up to `most`."""
    runs: dict[HubFile, list[list[int]]] = defaultdict(list)
    for file, start, end in sorted(extents, key=lambda extent: extent.start):
        if isinstance(file, HubFile) and start < end:
            if runs[file] and start <= runs[file][-1][1] + gap:
                runs[file][-1][1] = max(end, runs[file][-1][1])
            else:
                runs[file].append([start, end])
    for file in sorted(runs, key=lambda file: file.name):
        for start, end in runs[file]:
            count = -(-(end - start) // most)
            edges = [start + (end - start) * index // count for index in range(count + 1)]
            yield from (_Piece(file, first, last, stage) for first, last in pairwise(edges))
