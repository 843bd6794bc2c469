"""What a family says about a checkpoint: its config, and where each weight is stored."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hotcold.sources.flat import ModelConfig

# Names in the checkpoint and their shapes, in the order in which their rows are stacked.
Parts = dict[str, tuple[int, ...]]

# Float32 arrays named `<module>.weight` and `<module>.bias`. A module is a site, whose weight is
# (outputs, inputs) once folded, or a norm named as in parts/common/weights.py.
Arrays = dict[str, np.ndarray]

# Changes the arrays of the numbered layer, in place, into what the one transformer expects. It is
# given the layer's norms with either all of its biases or one of its matrices.
Fold = Callable[[Arrays, int], None]


@dataclass(frozen=True)
class ExpertNames:
    """One way to spell a routed layer's FFN. "*" in a name stands for an expert's number. Without
    it, one tensor holds all the experts' (outputs, inputs) matrices."""

    router: str
    gate_up: tuple[str, ...]  # the gate's and the up projection's, or one name for both
    down: str
    shared: dict[str, Parts] = field(default_factory=dict)  # the shared expert's, by our name
    shared_gate: str | None = None
    preference: str | None = None
    # Gemma 4's: of the router's input and of the experts', each (width,), and of each one's output.
    scales: tuple[str, ...] = ()

    @property
    def stacked(self) -> bool:
        return "*" not in self.down


@dataclass(frozen=True)
class Layout:
    """The checkpoint's name for every weight that the engine uses."""

    config: ModelConfig
    prefixes: tuple[str, ...]  # one of them begins every name but the head's
    embedding: str
    final_norm: dict[str, Parts]  # by our name; empty if there is none
    layer: dict[str, Parts]  # by our name; "{}" in a part's name stands for the layer's index
    heads: tuple[str, ...] = ("lm_head.weight",)  # the names that the head may have
    folds: tuple[Fold, ...] = ()
    norm_offset: float = 0  # added to the stored weight of every norm
    positions: str | None = None  # learned positions
    position_offset: int = 0  # the row of position 0
    table_width: int | None = None  # if the embedding and the head are stored in another width,
    projections: tuple[str, ...] = ()  # the matrices that lead from it and back to it
    predictor: tuple[str, ...] = ()  # its two matrices, which a checkpoint may leave out
    experts: tuple[ExpertNames, ...] = ()  # in routed layers, one of them replaces `layer`'s FFN
    # In recurrent layers, these replace `layer`'s attention, and `folds`.
    recurrent: dict[str, Parts] = field(default_factory=dict)
    recurrent_folds: tuple[Fold, ...] = ()
    of_layer: Callable[[int], dict[str, Parts]] | None = None  # in place of `layer`, if they differ
    routed: Callable[..., Any] | None = None  # a kind of `RoutedLayer`, for experts of another form
    layer_inputs: tuple[str, ...] = ()  # the per-layer embeddings' table, projection and norm
    logit_scale: float = 1  # folded into the final norm
    scale_block: tuple[int, int] | None = None  # the rows and columns of FP8 that share a scale
    # A pattern for the names of stored tensors that change nothing.
    unused: str = r"\.rotary_emb\.inv_freq$"


def norm(ours: str, theirs: str, width: int, biased: bool = False) -> dict[str, Parts]:
    """A LayerNorm if it is biased, and otherwise an RMSNorm."""
    kinds = ("weight", "bias") if biased else ("weight",)
    return {f"{ours}.{kind}": {f"{theirs}.{kind}": (width,)} for kind in kinds}


def site(
    config: ModelConfig, ours: str, theirs: str | Mapping[str, int], biased: bool
) -> dict[str, Parts]:
    """One linear module, or several with the number of outputs of each."""
    spec = config.layer(0).site(ours)
    modules = {theirs: spec.outputs} if isinstance(theirs, str) else theirs
    found: dict[str, Parts] = {
        f"{ours}.weight": {f"{name}.weight": (n, spec.inputs) for name, n in modules.items()}
    }
    if biased:
        found[f"{ours}.bias"] = {f"{name}.bias": (n,) for name, n in modules.items()}
    return found


def separate_qkv(config: ModelConfig, attention: str) -> dict[str, int]:
    heads = {"q": config.heads, "k": config.kv_heads, "v": config.kv_heads}
    return {f"{attention}.{name}_proj": n * config.head_dim for name, n in heads.items()}
