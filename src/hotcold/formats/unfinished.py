"""The hidden folder in which work on a file is kept until the file is whole."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from hotcold.formats.container import replacing, resume_folder, resumed_path, storing
from hotcold.system import in_use

_ABOUT = "about.json"


@dataclass(frozen=True)
class Unfinished:
    """Whoever changes or removes it holds the lock of `path`."""

    path: Path  # of the file that it is to become
    source: str = ""  # empty if the folder does not say
    revision: str = ""
    share: float = 0  # of the work that is done

    @property
    def folder(self) -> Path:
        return resume_folder(self.path)

    @classmethod
    def of(cls, path: Path) -> Self:
        with suppress(OSError, ValueError, LookupError, TypeError):
            about = json.loads((resume_folder(path) / _ABOUT).read_bytes())
            return cls(path, str(about["source"]), str(about["revision"]), float(about["share"]))
        return cls(path)

    @classmethod
    def all_in(cls, folder: Path) -> list[Self]:
        paths = (resumed_path(each) for each in sorted(folder.glob(".*")))
        return [cls.of(path) for path in paths if path]

    def record(self) -> None:
        about = {"source": self.source, "revision": self.revision, "share": self.share}
        with storing(self.path):
            self.folder.mkdir(parents=True, exist_ok=True)
        with replacing(self.folder / _ABOUT, named=self.path) as file:
            file.write(json.dumps(about).encode())

    def size(self) -> int:
        """In bytes. Its files may come and go meanwhile."""
        total = 0
        for path in self.folder.rglob("*"):
            with suppress(OSError):
                total += path.stat().st_size if path.is_file() else 0
        return total

    def remove(self) -> None:
        in_use.discard_folder(self.folder)
