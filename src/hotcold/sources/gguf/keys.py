"""The keys under the name of a GGUF file's architecture.

A key is followed or refused if it changes the arithmetic of that architecture in llama.cpp, or if
the converter copies it from a setting that does so in transformers. Any other is ignored.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from hotcold.sources.settings import Settings

if TYPE_CHECKING:  # it imports the gguf package, which checkpoints have no need for
    from hotcold.sources.gguf.file import GgufFile


@dataclass(frozen=True)
class Keys(Settings):
    """With the file itself, whose tensors tell what no key says."""

    file: "GgufFile"

    def size(self, key: str, default: int | None = None) -> int:
        """One that the file may also list by layer, with 0 for a layer that lacks the part."""
        if not isinstance(self.values.get(key), list):
            return self.count(key, default)
        sizes = set(self.several(key, int)) - {0}
        if len(sizes) > 1:
            raise self.unsupported(key, "the same in all layers")
        return self.over({key: max(sizes, default=None)}).count(key, default)

    def sizes(self, key: str, layers: int, default: int | None = None) -> list[int]:
        """One for each layer. A list may go on to the blocks that draft tokens."""
        if not isinstance(self.values.get(key), list):
            return [self.count(key, default)] * layers
        if len(sizes := self.several(key, int)) < layers:
            raise self.unsupported(key, f"a count for each of the {layers} layers")
        return sizes[:layers]

    def flagged(self, key: str, period: int, layers: int) -> list[int]:
        """The layers whose flag is true. The file lists flags, or says how often one is false."""
        if not isinstance(flags := self.values.get(key), list):
            period = self.count(key, period)
            return [layer for layer in range(layers) if (layer + 1) % period]
        if len(flags) != layers or any(flag not in (False, True) for flag in flags):
            raise self.unsupported(key, f"a flag for each of the {layers} layers")
        return [layer for layer in range(layers) if flags[layer]]
