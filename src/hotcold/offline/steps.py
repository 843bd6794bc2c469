"""Writes a packed file in steps. An interruption loses only the step that was under way."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

from hotcold.errors import ModelError, ReadError
from hotcold.formats.container import storing
from hotcold.formats.manifest import Manifest
from hotcold.formats.packed_writer import PackedWriter
from hotcold.offline.resume import Resume, Saved
from hotcold.progress import Advance
from hotcold.sources.download import SHARED, Download, downloading
from hotcold.sources.inventory import Inventory, is_remote, total_bytes
from hotcold.sources.protocol import SourceModel
from hotcold.sources.ranges import Extent
from hotcold.sources.reader import TablesDiffer
from hotcold.system import in_use

_CHECKPOINT = "checkpoint"
_ARRIVAL = 0.5  # of a step's progress is its download, so that the line moves on a slow network


class MayPass(ModelError):
    """A failure that came from a download or from kept work. That is deleted, so it may pass."""


class Step(NamedTuple):
    run: Callable[[PackedWriter], None]
    reads: Sequence[Extent]  # of the source
    cost: float  # in the weights of a layer that would take as long


class Packing(Protocol):
    """What goes into a file. Its steps give the same bytes whether or not they are interrupted."""

    steps: Sequence[Step]
    shared: Sequence[Extent]  # what it reads of the source apart from any step

    def begin(self, done: int, saved: Saved | None) -> None:
        """Before the first step that is left. `saved` is what it had after `done` of them."""

    def saved(self) -> Saved: ...

    def finish(self, writer: PackedWriter) -> Manifest: ...


def write_in_steps(
    model: SourceModel, packing: Packing, resume: Resume, advance: Advance, share: float = 1
) -> Path:
    """Returns the whole file, which lies among the unfinished work. It is `share` of that work."""
    path = resume.path("model")
    with storing(resume.target):
        path.touch()
        with path.open("r+b") as file:
            writer = PackedWriter(file, model.config.layers)
            done, saved = _restore(writer, resume)
            if not saved:
                file.truncate(0)
                writer.add_tokenizer(model.tokenizer_files)
            before, shares = _shares(model.inventory, packing, share)
            advance(before + sum(shares[:done]) if done else 0, earlier=True)
            left = [step.reads for step in packing.steps[done:]]
            with _fetching(model, packing, left, resume.path("source")) as source:
                source.wait(SHARED, 0 if done else before, advance)
                packing.begin(done, saved)
                del saved
                for number, step in enumerate(packing.steps[done:], done):
                    arrival = _ARRIVAL * shares[number] if any(map(is_remote, step.reads)) else 0
                    source.wait(number - done, arrival, advance)
                    step.run(writer)
                    _make_durable(file)
                    _save(number + 1, writer, packing, resume)
                    resume.note_share(before + sum(shares[: number + 1]))
                    advance(shares[number] - arrival)
                writer.finish(packing.finish(writer))
                _make_durable(file)
    return path


@contextmanager
def _fetching(
    model: SourceModel, packing: Packing, stages: Sequence[Sequence[Extent]], folder: Path
) -> Iterator[Download]:
    inventory, shared = (model.inventory, packing.shared) if stages else (Inventory(), ())
    try:
        with downloading(inventory, stages, folder, shared) as download:
            yield download
    except ModelError as error:
        if isinstance(error, ReadError | TablesDiffer) or not model.source.remote_weights:
            raise
        in_use.discard_folder(folder)  # any piece may be the damaged one
        raise MayPass(str(error)) from error


def _shares(inventory: Inventory, packing: Packing, whole: float) -> tuple[float, list[float]]:
    """Of the progress: for the arrival of what all steps need, and for each step."""
    download = max(1, total_bytes(inventory.extents, is_remote))
    shared = total_bytes([*inventory.shared, *packing.shared], is_remote)
    before = whole * _ARRIVAL * min(1, shared / download)
    cost = sum(step.cost for step in packing.steps)
    return before, [(whole - before) * step.cost / cost for step in packing.steps]


def _save(done: int, writer: PackedWriter, packing: Packing, resume: Resume) -> None:
    facts, arrays = packing.saved()
    resume.save(_CHECKPOINT, [done, writer.saved(), facts], arrays)


def _restore(writer: PackedWriter, resume: Resume) -> tuple[int, Saved | None]:
    """The number of steps that are done, and what the packing had then."""
    if checkpoint := resume.load(_CHECKPOINT):
        done, written, facts = checkpoint.facts
        if writer.restore(written):
            return done, Saved(facts, checkpoint.arrays)
    return 0, None


def _make_durable(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
