"""A feed-forward network: one set of neurons, which works on each token by itself."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from hotcold.parts.common.neurons import PredictedNeurons, ThresholdNeurons
from hotcold.parts.common.part import LoadedPart, Loading, Part
from hotcold.parts.common.specs import NeuronSpec, SiteSpec, check_fields


@dataclass(frozen=True)
class FfnSpec(Part):
    neurons: NeuronSpec = field()
    normed_output: bool = False

    kind = "ffn"
    input_norm = "ffn_norm"
    on_gpu = True

    def __post_init__(self) -> None:
        check_fields(self)

    @cached_property
    def width(self) -> int:  # type: ignore[override]
        return self.neurons.width

    @cached_property
    def output_norm(self) -> str | None:
        return "ffn_output_norm" if self.normed_output else None

    @cached_property
    def sites(self) -> tuple[SiteSpec, ...]:
        return self.neurons.sites

    def load(self, loading: Loading) -> LoadedPart:
        kind = PredictedNeurons if loading.weights.neurons else ThresholdNeurons
        return loading.neurons or kind(
            loading.backend, self.neurons, loading.weights, loading.setting, loading.tally
        )

    def with_activation(self, name: str) -> Self:
        return replace(self, neurons=self.neurons.with_activation(name))
