"""What `prepare` asks of a source model, whatever its files."""

from collections.abc import Mapping
from typing import Protocol, runtime_checkable

from hotcold.config import ModelConfig
from hotcold.formats.manifest import SamplingDefaults
from hotcold.parts.common.weights import LayerWeights, OuterWeights, Predictor
from hotcold.sources.inventory import Inventory
from hotcold.sources.source import Source


class SourceModel(Protocol):
    source: Source
    config: ModelConfig
    sampling: SamplingDefaults
    has_published_experts: bool  # whether they are in a format that we run, and so keep their size

    @property
    def tokenizer_files(self) -> Mapping[str, bytes]: ...

    @property
    def inventory(self) -> Inventory: ...

    def outer(self) -> OuterWeights:
        """In `Plain` rows. Those of the embedding and the head are read when they are decoded."""

    def weights(self, layer: int) -> LayerWeights:
        """Each of the layer's sites in `Plain` rows, which are read only when they are decoded."""

    def predictor(self, layer: int) -> Predictor | None:
        """The model's own, in any row format. Either every layer has one, or none has."""


@runtime_checkable
class StoredModel(SourceModel, Protocol):
    """A model that is already in formats that we can run, with predictors of its own."""

    @property
    def published_format(self) -> str | None:
        """That of its neurons, if they are already quantized."""

    def stored_outer(self) -> OuterWeights: ...

    def stored(self, layer: int) -> LayerWeights:
        """By neuron, in the source's order, and with no input thresholds."""
