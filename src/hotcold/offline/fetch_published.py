"""Brings a packed file from the Hub to this machine. It gets its name only once it is checked."""

import os
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from hotcold import store
from hotcold.errors import InputError, ModelError, StorageError
from hotcold.formats import checksums
from hotcold.formats.container import check_writable, locked, storing
from hotcold.formats.packed import SUFFIX, PackedFile
from hotcold.formats.unfinished import Unfinished
from hotcold.offline.job import Job
from hotcold.offline.prepare import refuse_to_overwrite
from hotcold.offline.wording import amount
from hotcold.progress import progress, say
from hotcold.sources import files
from hotcold.sources.hub import HubFile
from hotcold.sources.published import Published
from hotcold.sources.ranges import open_bytes
from hotcold.sources.source import Source
from hotcold.system import in_use
from hotcold.text.tokenizer import Tokenizer

_PART = "download"  # the file within the folder of unfinished work
_RECORDED_STEP = 0.01  # of the share that `list` shows


class Fetch:
    def __init__(self, source: Source, published: Published, quiet: bool) -> None:
        repository = source.name.partition(":")[0]
        self._name, self._revision = f"{repository}:{published.name}", source.revision
        self.cached = store.published_path(repository, published.name)
        self._repository = repository
        names = (name for name in files.list_folder(source.folder) if name.endswith(SUFFIX))
        self._offered = {store.published_path(repository, name) for name in names}
        self._file, self._published, self._quiet = source.folder / published.name, published, quiet

    def write(self, output: Path | None, before: Callable[[Job], None] | None = None) -> Path:
        """To `output`, or else into the cache, unless the same file is there already.

        `before` may refuse the work, ahead of any large byte.
        """
        if output and store.is_cached(output):  # there it would count as the source that it claims
            raise InputError(f"{output} is in the cache, which names such a file: leave out -o")
        path = output or self.cached
        refuse_to_overwrite(path)
        waiting = f"Waiting for another process that is writing {path}"
        try:
            with locked(path, lambda: self._say(waiting)):
                if not self._is_at(path):
                    check_writable(path)
                    if before:
                        before(self._job())
                    is_here = output is not None and self._is_at(self.cached)
                    self._fetch(self.cached if is_here else self._file, path)
                Unfinished(path).remove()
        finally:
            store.tidy(path)
        if not output:
            self._remove_replaced()
        return path

    def _remove_replaced(self) -> None:
        """A file of this size that the repository no longer has might otherwise still be run."""
        # Only the paths are kept, since Windows deletes no file that is mapped.
        sizes = {p.path: store.stored_bits(p) for p in store.find_published(self._repository)}
        for path, bits in sizes.items():
            if bits == self._published.bits and path not in self._offered:
                store.delete([path])
                self._say(f"{self._name} takes the place of {path.stem}.")

    def _job(self) -> Job:
        """One that would give this file."""
        manifest = self._published.manifest
        return Job(
            name=self._name,
            config=manifest.config,
            recipe=manifest.recipe,
            threads=1,
            usual_bits=manifest.recipe.bits,
            imported=store.is_imported(manifest),
        )

    def _is_at(self, path: Path) -> bool:
        """A packed file's last bytes are a checksum of all the others, whatever the commit."""
        size, file = self._published.size, self._file
        try:
            packed = PackedFile(path, check=False)
            if packed.size != size or (isinstance(file, HubFile) and not file.has_ranges):
                return False
            packed.verify_all()  # after the size, since it may read tens of GB
        except ModelError:
            return False
        last = open_bytes(file).read(size - checksums.SIZE, size)
        return last.tobytes() == packed.file.mapping[-checksums.SIZE :]

    def _fetch(self, file: Path | HubFile, path: Path) -> None:
        work, earlier = Unfinished(path, self._name, self._revision), Unfinished.of(path)
        if replace(earlier, share=0) != work:
            earlier.remove()
        part = work.folder / _PART
        self._check_disk(path.parent, _size(part))
        try:
            self._bring(file, work, part)
            # With a hash, the download has already been found to be what was published.
            if isinstance(file, HubFile) and not file.digest and not _is_sound(part):
                self._say(f"{self._name} arrived damaged, so it is fetched again.")
                with storing(path):
                    in_use.delete(part)
                self._bring(file, work, part)
        except BaseException:
            if not _size(part):
                work.remove()
            raise
        if fault := _fault(part, str(file)):
            work.remove()
            raise ModelError(fault)
        with storing(path):
            with part.open("r+b") as whole:
                os.fsync(whole.fileno())
            in_use.replace(part, path)

    def _check_disk(self, folder: Path, kept: int) -> None:
        needed, free = self._published.size - kept, shutil.disk_usage(folder).free
        if needed > free:
            raise StorageError(
                f"{self._name} needs {needed / 1e6:,.0f} MB{' more' * (kept > 0)}, but {folder} "
                f"has {free / 1e6:,.0f} MB free: -o or HOTCOLD_HOME moves it"
            )

    def _bring(self, file: Path | HubFile, work: Unfinished, part: Path) -> None:
        total = self._published.size
        share, recorded = 0.0, _size(part) / total
        replace(work, share=recorded).record()
        if isinstance(file, Path):
            self._say(f"Copying {self._name} from {file}")
            with storing(work.path):
                shutil.copyfile(file, part)
            return
        with progress(f"Downloading {self._name}, {amount(total)}", total, self._quiet) as advance:

            def arrived(size: float = 1, earlier: bool = False) -> None:
                nonlocal share, recorded
                advance(size, earlier)
                share += size / total
                if abs(share - recorded) >= _RECORDED_STEP:
                    replace(work, share=share).record()
                    recorded = share

            file.download(part, arrived)

    def _say(self, message: str) -> None:
        if not self._quiet:
            say(message)


def _size(part: Path) -> int:
    try:
        return part.stat().st_size
    except OSError:
        return 0


def _fault(part: Path, name: str) -> str | None:
    """Why it cannot be used. It is not raised, since a traceback would keep the file mapped."""
    try:
        (packed := PackedFile(part)).validate()
        Tokenizer(packed.tokenizer_files(), name)
    except ModelError as error:
        return str(error).replace(str(part), name).removesuffix(": prepare it again")
    return None


def _is_sound(part: Path) -> bool:
    try:
        PackedFile(part).verify_all()
    except ModelError:
        return False
    return True
