"""A GGUF file as a source model."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from hotcold.parts.common.weights import LayerWeights, OuterWeights, Predictor
from hotcold.rows.base import Rows
from hotcold.sources.gguf.architectures import architecture, own_keys, refuse_variants
from hotcold.sources.gguf.file import GgufFile
from hotcold.sources.gguf.keys import Keys
from hotcold.sources.gguf.tensors import FLOATS, Tensor
from hotcold.sources.gguf.tokenizer import EmbeddedTokenizer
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
        used = slice(layout.position_offset, layout.position_offset + config.context)
        self._positions = file.matrix(layout.positions).take(used) if layout.positions else None
        self._layers = layout.find_layers(file, prefix="", embedding=lambda: self._embedding)
        self.source_bits = 16.0  # of each weight that we quantize again, on average
        self.notes: list[str] = []  # for the user, before the work starts
        self._finish_opening()
        file.expect_no_more(layout.unused)

    @cached_property
    def tokenizer_files(self) -> dict[str, bytes]:
        return self._tokenizer.files()

    def outer(self) -> OuterWeights:
        return self._plain_outer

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
            self.notes.append(
                f"{self._file.path.name} is already quantized ({', '.join(kinds)}). The KL "
                "reported is what we add to the file's own error. The original weights would give "
                "a lower total."
            )

    @cached_property
    def _plain_outer(self) -> OuterWeights:
        return self._outer(Tensor.table)

    def _outer(self, convert: Callable[[Tensor], Rows]) -> OuterWeights:
        embedding = convert(self._embedding)
        head = convert(self._head) if self._head else embedding
        positions = convert(self._positions) if self._positions else None
        return OuterWeights(embedding, self._final_norm, head, positions)
