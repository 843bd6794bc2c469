"""The files that releases wrote, and the input that their recorded logits belong to."""

import json
import lzma
from pathlib import Path

import numpy as np

OWNER = "hotcold-tests"  # each file's source is OWNER/NAME, a Hub id that does not exist
TOKENS = [1, 72, 201, 17, 99, 140, 33, 250, 8, 64, 181, 45, 222, 120, 7, 158]
PROMPT_LENGTH = 4
PROFILED_TOKENS = 1000
HISTORY = ["Café 🙂\nin two lines", "/bye"]  # typed in the terminal's chat


class Release:
    def __init__(self, name):
        self.name, self._folder = name, Path(__file__).parent / name
        self.files = json.loads((self._folder / "files.json").read_text())
        self.arrays = dict(np.load(self._folder / "arrays.npz"))

    def unpack(self, name, path):
        """The files are kept compressed, since much of a tiny one is padding."""
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(lzma.decompress((self._folder / f"{name}.xz").read_bytes()))
        return path


def excerpt(logits):
    """Every position, and 16 tokens from all over the vocabulary."""
    return logits[:, np.linspace(0, logits.shape[1] - 1, 16).astype(int)]
