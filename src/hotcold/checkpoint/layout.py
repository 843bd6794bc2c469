"""What a family says about a checkpoint: its config, and where each weight is stored."""

from dataclasses import dataclass

from hotcold.config import ModelConfig

# Names in the checkpoint and their shapes, in the order in which their rows are stacked.
Parts = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Layout:
    """The checkpoint's name for every weight that the engine uses."""

    config: ModelConfig
    embedding: str
    head: str
    final_norm: str
    layer: dict[str, Parts]  # by our name; "{}" in a part's name stands for the layer's index
    unused: tuple[str, ...]  # endings of the names of stored tensors that change nothing

    def layer_parts(self, index: int) -> dict[str, Parts]:
        return {
            ours: {name.format(index): shape for name, shape in parts.items()}
            for ours, parts in self.layer.items()
        }
