"""The table of all kinds of part, and layers as a packed file's manifest has them."""

from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from hotcold.errors import ModelError
from hotcold.parts.attention import AttentionSpec
from hotcold.parts.common.layer import LayerSpec
from hotcold.parts.common.ngrams import NGramTable
from hotcold.parts.common.specs import ExpertsSpec, IndexSpec, NeuronSpec, Routing
from hotcold.parts.delta import DeltaSpec
from hotcold.parts.ffn import FfnSpec
from hotcold.parts.hyper import HyperSpec
from hotcold.parts.latent_attention import LatentAttentionSpec
from hotcold.parts.layer_embedding import LayerEmbeddingSpec
from hotcold.parts.mamba import MambaSpec
from hotcold.parts.mixture import MixtureSpec
from hotcold.parts.ngram import NGramSpec

PARTS = (
    AttentionSpec,
    LatentAttentionSpec,
    DeltaSpec,
    MambaSpec,
    FfnSpec,
    MixtureSpec,
    LayerEmbeddingSpec,
    HyperSpec,
    NGramSpec,
)

_CLASSES: dict[str, type] = {
    **{part.kind: part for part in PARTS},
    "layer": LayerSpec,
    "neurons": NeuronSpec,
    "experts": ExpertsSpec,
    "routing": Routing,
    "index": IndexSpec,
    "ngrams": NGramTable,
}
_KINDS = {found: kind for kind, found in _CLASSES.items()}


def layers_to_json(layers: Sequence[LayerSpec]) -> dict[str, Any]:
    """Layers that are alike are described once."""
    distinct = list(dict.fromkeys(layers))
    return {"distinct": _encoded(distinct), "order": [distinct.index(one) for one in layers]}


def layers_from_json(stored: dict[str, Any]) -> tuple[LayerSpec, ...]:
    distinct = dict(enumerate(_decoded(stored["distinct"])))  # a tuple would take -1 as well
    return tuple(distinct[number] for number in stored["order"])


def _encoded(value: Any) -> Any:
    if is_dataclass(value):
        own = {field.name: _encoded(getattr(value, field.name)) for field in fields(value)}
        return {"kind": _KINDS[type(value)], **own}
    return [_encoded(item) for item in value] if isinstance(value, tuple | list) else value


def _decoded(value: Any) -> Any:
    if not isinstance(value, dict):
        return tuple(map(_decoded, value)) if isinstance(value, list) else value
    if (kind := value["kind"]) not in _CLASSES:
        raise ModelError(f"this hotcold has no parts of the kind {kind[:40]!r}: upgrade it")
    return _CLASSES[kind](**{name: _decoded(value[name]) for name in value.keys() - {"kind"}})
