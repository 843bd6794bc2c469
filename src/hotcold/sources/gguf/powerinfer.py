"""PowerInfer's own GGUF files, which run as they are, on the predictors that they bring."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from hotcold.errors import ModelError
from hotcold.parts.common import weights as new
from hotcold.parts.common.weights import Neurons, OuterWeights, Predictor, Projection, Site
from hotcold.sources import files, pickles, predictors
from hotcold.sources.flat import FfnSpec as NeuronSpec
from hotcold.sources.flat import LayerWeights, as_parts
from hotcold.sources.gguf.linear import Linear, bias_of
from hotcold.sources.gguf.model import GgufModel
from hotcold.sources.gguf.names import COUNTS
from hotcold.sources.gguf.tensors import Tensor, by_input


class PowerInferModel(GgufModel):
    """It differs from an ordinary file in its predictors, and in a `down` with a row a neuron."""

    def stored_outer(self) -> OuterWeights:
        return self._outer(Tensor.rows)

    def stored(self, layer: int) -> new.LayerWeights:
        block = self._blocks[layer]
        sites = {}
        for name in ("qkv", "out"):
            parts = block.sites[name]
            sites[name] = Site.of(by_input([part.arranged() for part in parts]), bias_of(parts))
        (down,) = block.sites["down"]
        sites["down"] = Site.of(down.weight.rows(), down.bias)
        gate, *up = (Projection(part.weight.rows(), part.bias) for part in block.sites["gate_up"])
        neurons = Neurons(gate, up[0] if up else None, self.predictor(layer))
        counts = self._counts[layer] if self._counts else None
        return as_parts(LayerWeights(block.attention_norm, block.ffn_norm, sites, neurons, counts))

    def predictor(self, layer: int) -> Predictor:
        first, second = (Site.of(by_input([matrix])) for matrix in self._predictors[layer])
        return predictors.upstream_predictor(first, second, self._threshold)

    def _finish_opening(self) -> None:
        file, config = self._file, self._flat
        self._threshold = predictors.threshold(file.metadata, "powerinfer.sparse_threshold")
        self._predictors = []
        for layer in range(config.layers):
            first = file.tensor(f"blk.{layer}.fc1.weight", None, config.width)
            second = file.tensor(f"blk.{layer}.fc2.weight", config.ffn_width, first.shape[0])
            self._predictors.append((first, second))
        self._counts = self._read_counts()

    def _read_counts(self) -> list[np.ndarray]:
        folder, config = self._file.path.with_name(COUNTS), self._flat
        present = files.list_folder(folder) if folder.is_dir() else set()
        if not any(name.endswith(".pt") for name in present):
            return []
        names = predictors.layer_files(str(folder), present, "activation", config.layers)
        if find_spec("torch") is None:
            self.notes.append(
                f"The firing counts in {folder} are left out: reading them needs PyTorch "
                "(pip install 'hotcold[train]')."
            )
            return []
        return [self._layer_counts(folder / name) for name in names]

    def _layer_counts(self, path: Path) -> np.ndarray:
        counts = pickles.as_array(pickles.load(path), f"what {path} holds")
        if counts.shape != (self._flat.ffn_width,):
            raise ModelError(
                f"{path} has counts of shape {counts.shape}, "
                f"but a layer of {self._file.path.name} has {self._flat.ffn_width} neurons"
            )
        counts = predictors.floats(counts, path)
        if counts.min() < 0:
            raise ModelError(f"{path} holds a negative count")
        return counts

    def _down(self, layer: str, spec: NeuronSpec) -> Linear:
        name, config = f"{layer}.ffn_down_t", self._flat
        weight = self._file.tensor(f"{name}.weight", config.ffn_width, config.width)
        biased = name if f"{name}.bias" in self._file else f"{layer}.ffn_down"
        return Linear(weight, self._bias(biased, config.width))

    def _matrix(self, site: str, parts: Sequence[Linear]) -> np.ndarray:
        matrix = super()._matrix(site, parts)
        return matrix.T if site == "down" else matrix
