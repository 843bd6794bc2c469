"""PowerInfer's own GGUF files, which run as they are, on the predictors that they bring."""

from importlib.util import find_spec
from pathlib import PurePosixPath

import numpy as np

from hotcold.errors import ModelError
from hotcold.parts.common.weights import (
    LayerWeights,
    Neurons,
    OuterWeights,
    Predictor,
    Projection,
    Site,
)
from hotcold.sources import pickles, predictors
from hotcold.sources.gguf import names
from hotcold.sources.gguf.model import GgufModel
from hotcold.sources.gguf.tensors import Tensor, by_input
from hotcold.sources.hub import File
from hotcold.sources.stored import StoredLayer


class PowerInferModel(GgufModel):
    """It differs from an ordinary file in its predictors, and in a `down` with a row a neuron."""

    @property
    def published_format(self) -> str | None:
        gate = self._file.matrix(self._layers[0].names["gate_up"][0])
        return "Q4_0" if gate.kind.name == "Q4_0" else None

    def stored_outer(self) -> OuterWeights:
        return self._outer(Tensor.rows)

    def stored(self, layer: int) -> LayerWeights:
        found = self._layers[layer]
        rows = {name: by_input(self._matrices(found, name)) for name in ("qkv", "out")}
        rows["down"] = self._matrices(found, "down")[0].rows()
        halves = self._matrices(found, "gate_up")
        biases = np.split(found.reads["gate_up.bias"](), len(halves))
        gate, *up = (
            Projection(half.rows(), bias) for half, bias in zip(halves, biases, strict=True)
        )
        return LayerWeights(
            sites={name: Site.of(rows[name], found.bias(name)) for name in rows},
            norms=found.norms(),
            neurons=Neurons(gate, up[0] if up else None, self.predictor(layer)),
            counts=self._counts[layer] if self._counts else None,
        )

    def predictor(self, layer: int) -> Predictor:
        first, second = (Site.of(by_input([matrix])) for matrix in self._predictors[layer])
        return predictors.upstream_predictor(first, second, self._threshold)

    def _finish_opening(self) -> None:
        file, config = self._file, self.config
        self._threshold = predictors.threshold(file.metadata, "powerinfer.sparse_threshold")
        self._predictors = []
        for layer in range(config.layers):
            first = file.expect(f"blk.{layer}.fc1.weight", (None, config.width))
            second = file.expect(f"blk.{layer}.fc2.weight", (config.ffn_units, first.shape[0]))
            self._predictors.append((first, second))
        self._counts = self._read_counts()

    def _read_counts(self) -> list[np.ndarray]:
        folder, name = self.source.folder, self.source.gguf[0]
        if not (found := names.count_files(names.with_counts(folder), name)):
            return []
        within = PurePosixPath(name).with_name(names.COUNTS)
        where, present = f"{folder}/{within}", [PurePosixPath(each).name for each in found]
        ordered = predictors.layer_files(where, present, "activation", self.config.layers)
        if find_spec("torch") is None:
            self.notes.append(
                f"The firing counts in {where} are left out: reading them needs PyTorch "
                '(pip install "hotcold[train]").'
            )
            return []
        return [self._layer_counts(folder / str(within / each)) for each in ordered]

    def _layer_counts(self, path: File) -> np.ndarray:
        counts = pickles.as_array(pickles.load(path), f"what {path} holds")
        if counts.shape != (self.config.ffn_units,):
            raise ModelError(
                f"{path} has counts of shape {counts.shape}, "
                f"but a layer of {self._file.path.name} has {self.config.ffn_units} neurons"
            )
        counts = predictors.floats(counts, path)
        if counts.min() < 0:
            raise ModelError(f"{path} holds a negative count")
        return counts

    def _matrices(self, layer: StoredLayer, site: str) -> list[Tensor]:
        """In their stored type and our order, which moves no row from one matrix to another."""
        matrices = [self._file.matrix(name) for name in layer.names[site]]
        if site not in layer.orders:
            return matrices
        orders = np.split(layer.orders[site], np.cumsum([matrix.shape[0] for matrix in matrices]))
        return [each.take(rows - rows.min()) for each, rows in zip(matrices, orders, strict=False)]
