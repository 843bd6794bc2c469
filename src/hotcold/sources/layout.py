"""What a family says about a model's files: its config, and where each tensor is stored."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

from hotcold.config import ModelConfig
from hotcold.errors import InputError
from hotcold.parts.attention import AttentionSpec
from hotcold.parts.common.layer import LayerSpec
from hotcold.parts.common.part import Part
from hotcold.parts.common.specs import ACTIVATIONS, SiteSpec
from hotcold.parts.common.weights import Norm
from hotcold.parts.latent_attention import LatentAttentionSpec
from hotcold.parts.recurrent import RecurrentSpec
from hotcold.sources.stored import Container, Places, StoredLayer, Wanted

# Changes how a layer's tensors are read, into what its parts expect. It runs once their shapes have
# vouched for the config's sizes.
Fold = Callable[[StoredLayer], None]
Layers = Collection[int] | None  # by number, or None for all


@dataclass(frozen=True)
class Layout:
    """The defaults are the names of a Llama's checkpoint."""

    config: ModelConfig
    # By the names in a `LayerSpec`. A part's kind can lead one, as in "delta.qkv", where kinds have
    # different places. A bias is beside its weight, unless it has an entry such as "qkv.bias".
    places: Places
    biased: Collection[str] = ()  # the sites that have a bias, by their keys in `places`
    optional_biases: bool = False  # whether the files may have one for any site but an expert's
    layer_norms: bool = False  # whether every norm has a bias
    norm_offset: float = 0  # added to the stored weight of every norm
    folds: tuple[Fold, ...] = ()
    prefixes: tuple[str, ...] = ("model.",)  # one of them begins every name but the head's
    layer: str = "layers.{}."  # comes next in a layer's names, with its number
    layer_names: tuple[str, ...] = ()  # in place of that, if our layers are not the files'
    embedding: str = "embed_tokens.weight"
    final_norm: str | None = "norm.weight"
    logit_scale: float = 1  # folded into the final norm
    heads: tuple[str, ...] = ("lm_head.weight",)  # the names that the head may have
    positions: str | None = None  # learned positions
    position_offset: int = 0  # the row of position 0
    table_width: int | None = None  # if the embedding and the head are stored in another width,
    projections: tuple[str, ...] = ()  # the matrices that lead from it and back to it
    predictor: tuple[str, ...] = ()  # its two matrices, which a checkpoint may leave out
    scale_block: tuple[int, int] | None = None  # the rows and columns of FP8 that share a scale
    # Patterns for the names of stored tensors that change nothing.
    unused: tuple[str, ...] = (r"\.rotary_emb\.inv_freq$",)

    @property
    def attention(self) -> AttentionSpec:
        """That of the first layer that has any."""
        parts = (part for layer in self.config.layer_specs for part in layer.parts)
        return next(part for part in parts if isinstance(part, AttentionSpec))

    @property
    def layers(self) -> range:
        return range(self.config.layers)

    def with_config(self, **fields: Any) -> Self:
        return replace(self, config=replace(self.config, **fields))

    def replacing(self, kind: type, change: Callable[[Any], Part], layers: Layers = None) -> Self:
        """With what `change` makes of each part of this kind."""

        def changed(part: Part) -> Part:
            return change(part) if isinstance(part, kind) else part

        return self.with_layers(lambda spec: spec.changed(changed), layers)

    def with_parts(self, kind: type, layers: Layers = None, **fields: Any) -> Self:
        return self.replacing(kind, lambda part: replace(part, **fields), layers)

    def with_layers(self, change: Callable[[LayerSpec], LayerSpec], layers: Layers = None) -> Self:
        specs = list(self.config.layer_specs)
        for index in self.layers if layers is None else layers:
            specs[index] = change(specs[index])
        return self.with_config(layer_specs=tuple(specs))

    def with_places(self, places: Places) -> Self:
        return replace(self, places={**self.places, **places})

    def with_folds(self, *folds: Fold) -> Self:
        return replace(self, folds=(*self.folds, *folds))

    def passing_over(self, pattern: str) -> Self:
        return replace(self, unused=(*self.unused, pattern))

    def activated(self, activation: str | None) -> Self:
        """With the user's activation, since some ReLU models leave their config as it was."""
        if activation is None:
            return self
        neurons = self.config.first_neurons
        known = [name for name in ACTIVATIONS if name != "drelu" or (neurons and neurons.gated)]
        if activation not in known:
            raise InputError(f"activation must be one of {', '.join(known)}, not {activation!r}")
        return replace(self, config=self.config.with_activation(activation))

    def read_final_norm(self, container: Container, prefix: str) -> Norm | None:
        if not self.final_norm:
            return None
        name = prefix + self.final_norm
        names = [name, name.replace(".weight", ".bias")] if self.layer_norms else [name]
        for name in names:
            container.expect(name, (self.config.width,))
        weight, *bias = map(container.stack, names)
        return Norm((weight + self.norm_offset) * self.logit_scale, *bias)

    def find_layers(
        self, container: Container, prefix: str, embedding: Callable[[], Any]
    ) -> list[StoredLayer]:
        """Checks every name, shape and type."""
        layers = []
        for index, spec in enumerate(self.config.layer_specs):
            own = prefix + (
                self.layer_names[index] if self.layer_names else self.layer.format(index)
            )
            layer = StoredLayer(
                container, spec, index, own, outer_prefix=prefix, embedding=embedding
            )
            for key, wanted in self._wanted(layer):
                place = self.places.get(f"{key}.bias" if wanted.is_bias else key, self.places[key])
                layer.reads[wanted.name] = wanted.find(place)
            for name in spec.norms if self.norm_offset else ():
                layer.change(name, lambda weight: weight + self.norm_offset)
            for fold in self.folds:
                fold(layer)
            layers.append(layer)
        return layers

    def _wanted(self, layer: StoredLayer) -> Iterator[tuple[str, Wanted]]:
        """With their keys in `places`. Experts are last, after the router that counts them."""
        spec = layer.spec
        for name, size in spec.norms.items():
            yield name, Wanted(layer, name, (size,))
            if self.layer_norms:
                yield name, Wanted(layer, f"{name}.bias", (size,), is_bias=True)
        for name, table in spec.tables.items():
            yield name, Wanted(layer, name, table)
        for part in spec.parts:
            for site in part.sites:
                key = own if (own := f"{part.kind}.{site.name}") in self.places else site.name
                yield from self._site(key, _matrix(layer, site, part))
        for name, shape in {**spec.matrices, **spec.vectors}.items():
            yield name, Wanted(layer, name, shape)
        if spec.experts:
            for site in spec.experts.expert.sites:
                matrix, key = _matrix(layer, site), f"experts.{site.name}"
                yield from self._site(key, replace(matrix, name=key, experts=spec.units))

    def _site(self, key: str, matrix: Wanted) -> Iterator[tuple[str, Wanted]]:
        yield key, matrix
        bias = replace(matrix, name=f"{matrix.name}.bias", shape=matrix.shape[:1], is_bias=True)
        if key in self.biased:
            yield key, bias
        elif self.optional_biases and not matrix.experts:
            yield key, replace(bias, is_optional=True)


def _matrix(layer: StoredLayer, site: SiteSpec, part: Part | None = None) -> Wanted:
    """With the shares of the modules that files usually have in place of a part's first site."""
    shares: tuple[int, ...] = ()
    neurons = layer.spec.experts.expert if layer.spec.experts else layer.spec.neurons
    if isinstance(part, AttentionSpec):  # any gates lie among the queries
        values = 0 if part.keys_as_values else part.keys
        shares = (site.outputs - part.keys - values, part.keys, values)
    elif isinstance(part, LatentAttentionSpec):
        shares = (site.outputs - part.cached, part.cached)
    elif isinstance(part, RecurrentSpec):
        shares = (part.channels, part.inputs - part.channels)
    elif neurons and not neurons.gated:
        shares = (0, site.outputs)  # its one module has the up projection's name
    return Wanted(layer, site.name, (site.outputs, site.inputs), shares)
