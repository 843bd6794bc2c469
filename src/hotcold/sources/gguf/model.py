"""A GGUF file as a source model."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import PurePosixPath

from hotcold.parts.common.weights import LayerWeights, OuterWeights, Predictor
from hotcold.rows.base import Rows
from hotcold.sources.gguf.architectures import architecture, own_keys, refuse_variants
from hotcold.sources.gguf.file import GgufFile
from hotcold.sources.gguf.keys import Keys
from hotcold.sources.gguf.tensors import FLOATS, Tensor
from hotcold.sources.gguf.tokenizer import EmbeddedTokenizer
from hotcold.sources.inventory import Inventory
from hotcold.sources.sampling import read_sampling
from hotcold.sources.source import Source
from hotcold.sources.stored import EXPERT_SITES


class GgufModel:
    """An ordinary file. Opening checks every name, shape and type, so that work fails early."""

    def __init__(self, source: Source, file: GgufFile, activation: str | None = None) -> None:
        self.source, self._file = source, file
        refuse_variants(file.metadata)
        name = file.metadata.text("general.architecture")
        kind = architecture(str(file.path), name, file.is_powerinfer)
        keys = own_keys(file.metadata, kind)
        with keys.named():
            layout = kind.describe(Keys(keys.values, keys.where, file))
        layout = layout.activated(activation)
        config = layout.config
        self._tokenizer = EmbeddedTokenizer(file.metadata, kind, config.vocab_size)
        self.config = replace(config, end_tokens=self._tokenizer.end_tokens)
        self.sampling = read_sampling(file.metadata.values)

        self._embedding = file.expect(layout.embedding, (config.vocab_size, config.width))
        shape = self._embedding.shape
        self._head = None if config.tied_head else file.expect(layout.heads[0], shape)
        self._final_norm = layout.read_final_norm(file, prefix="")
        self._layout = layout
        self._layers = layout.find_layers(file, prefix="", embedding=lambda: self._embedding)
        self.has_published_experts = any(layer.keeps_experts for layer in self._layers)
        self.source_bits = 16.0  # of each weight that we quantize again, on average
        self.notes: list[str] = []  # for the user, before the work starts
        self._finish_opening()
        file.expect_no_more(layout.unused)
        if not source.remote_weights:  # there each would cost a request
            for layer in self._layers:
                layer.check_small_tensors()

    @cached_property
    def tokenizer_files(self) -> dict[str, bytes]:
        return self._tokenizer.files()

    @cached_property
    def inventory(self) -> Inventory:
        layout = self._layout
        embedding, head = [layout.embedding], layout.heads[:1] if self._head else ()
        if self._file.is_powerinfer:  # its tables are copied whole
            embedding, head = [], ()
        if any(spec.tables for spec in self.config.layer_specs):
            embedding = []  # other tables are made from it, so it is needed throughout
        return Inventory.of(self._file.expected(), self._layers, embedding, head)

    def outer(self) -> OuterWeights:
        return self._outer(Tensor.table)

    def weights(self, layer: int) -> LayerWeights:
        return self._layers[layer].weights()

    def predictor(self, layer: int) -> Predictor | None:
        return None

    def _finish_opening(self) -> None:
        matrices = [
            self._file.matrix(name)
            for layer in self._layers
            for site in (*(site.name for site in layer.spec.sites), *EXPERT_SITES)
            if site not in layer.kept
            for name in layer.names.get(site, ())
        ]
        weights = sum(math.prod(matrix.shape) for matrix in matrices)
        self.source_bits = 8 * sum(matrix.data.size for matrix in matrices) / weights
        if kinds := sorted({matrix.kind.name for matrix in matrices}.difference(FLOATS)):
            name = PurePosixPath(self.source.gguf[0]).name
            self.notes.append(
                f"{name} is already quantized ({', '.join(kinds)}). The KL "
                "reported is what we add to the file's own error. The original weights would give "
                "a lower total."
            )

    def _outer(self, convert: Callable[[Tensor], Rows]) -> OuterWeights:
        embedding = convert(self._embedding)
        head = convert(self._head) if self._head else embedding
        positions, first = None, self._layout.position_offset
        if name := self._layout.positions:
            used = slice(first, first + self.config.context)
            positions = convert(self._file.matrix(name).take(used))
        return OuterWeights(embedding, self._final_norm, head, positions)
