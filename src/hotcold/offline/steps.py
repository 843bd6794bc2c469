"""Writes a packed file in steps. An interruption loses only the step that was under way."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

from hotcold.formats.container import storing
from hotcold.formats.manifest import Manifest
from hotcold.formats.packed_writer import PackedWriter
from hotcold.offline.resume import Resume, Saved
from hotcold.progress import Advance
from hotcold.sources.contents import is_remote
from hotcold.sources.download import downloading
from hotcold.sources.protocol import SourceModel
from hotcold.sources.ranges import Extent

_CHECKPOINT = "checkpoint"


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
    path, steps = resume.path("model"), packing.steps
    shares = [share * step.cost / sum(each.cost for each in steps) for step in steps]
    with storing(resume.target):
        path.touch()
        with path.open("r+b") as file:
            writer = PackedWriter(file, model.config.layers)
            done, saved = _restore(writer, resume)
            if not saved:
                file.truncate(0)
                writer.add_tokenizer(model.tokenizer_files)
            advance(sum(shares[:done]), earlier=True)
            resume.note_share(sum(shares[:done]))
            left = [step.reads for step in steps[done:]]
            with downloading(model.contents, left, resume.path("source"), packing.shared) as source:
                packing.begin(done, saved)
                del saved
                for number, step in enumerate(steps[done:], done):
                    # So that the line moves on a slow network, half of a step is its arrival.
                    arrival = shares[number] / 2 if any(map(is_remote, step.reads)) else 0
                    source.wait(number - done, arrival, advance)
                    step.run(writer)
                    _make_durable(file)
                    facts, arrays = packing.saved()
                    resume.save(_CHECKPOINT, [number + 1, writer.saved(), facts], arrays)
                    resume.note_share(sum(shares[: number + 1]))
                    advance(shares[number] - arrival)
                writer.finish(packing.finish(writer))
                _make_durable(file)
    return path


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
