"""A GGUF model's metadata and tensors, whether it is one file or several."""

import re
from collections.abc import Sequence

import numpy as np

from hotcold.errors import ModelError
from hotcold.rows.base import Rows
from hotcold.sources.gguf import ollama
from hotcold.sources.gguf.header import Header
from hotcold.sources.gguf.tensors import Tensor, stack, stack_kept
from hotcold.sources.hub import File
from hotcold.sources.ranges import AnyArray
from hotcold.sources.settings import Settings


class GgufFile:
    """It notes which tensors were asked for, because leaving one out would change the model."""

    def __init__(self, paths: Sequence[File]) -> None:
        headers = [Header(path) for path in paths]
        self.path = paths[0]
        self.metadata = Settings(ollama.usual_metadata(headers[0].metadata), str(self.path))
        if (count := headers[0].metadata.get("split.count") or 1) != len(paths):
            raise ModelError(
                f"{self.path} says that the model has {str(count)[:20]} parts, but the names of "
                f"the files give {len(paths)}: they must end like -00001-of-00002.gguf"
            )
        self._holders: dict[str, tuple[Header, str]] = {}  # and the name that it has there
        for header in headers:
            for stored in header.entries:
                name = ollama.usual_name(stored, headers[0].metadata, str(header.path))
                if name in self._holders:
                    first = self._holders[name][0]
                    raise ModelError(f"{name!r} is in both {first.path} and {header.path}")
                if name:
                    self._holders[name] = header, stored
        self._unused = set(self._holders)
        self.is_powerinfer = headers[0].magic == b"PWRI" or "blk.0.ffn_down_t.weight" in self

    def __contains__(self, name: str) -> bool:
        return name in self._holders

    def __len__(self) -> int:
        return len(self._holders)

    def matrix(self, name: str) -> Tensor:
        if name not in self:
            raise ModelError(f"{self.path} is missing the tensor {name!r}")
        return Tensor.at(*self._holders[name])

    def expect(self, name: str, shape: tuple[int | None, ...]) -> Tensor:
        """None in `shape` stands for any size."""
        found = self.matrix(name)
        pairs = zip(shape, found.shape, strict=False)
        if len(shape) != len(found.shape) or any(want not in (None, got) for want, got in pairs):
            implied = str(shape).replace("None", "any")
            raise ModelError(f"{found.where} has shape {found.shape}; the model needs {implied}")
        self._unused.discard(name)
        return found

    def expected(self) -> dict[str, AnyArray]:
        """The bytes of each tensor that has been asked for."""
        return {name: self.matrix(name).data for name in self._holders if name not in self._unused}

    def expect_no_more(self, unused: Sequence[str]) -> None:
        """But for those whose names match one of these patterns."""
        known = re.compile("|".join(unused))
        if left := [name for name in self._unused if not (unused and known.search(name))]:
            more = f" and {len(left) - 1} more" if len(left) > 1 else ""
            raise ModelError(f"{self.path} has tensors that are not supported: {min(left)!r}{more}")

    def stack(self, *names: str, index: int | None = None) -> np.ndarray:
        return stack([self.matrix(name).entry(index) for name in names])

    def stack_kept(self, names: Sequence[str], index: int) -> Rows:
        return stack_kept([self.matrix(name).entry(index) for name in names])
