"""Which layers a GPU can run.

These are lists of what its code is known to handle. So an option that a new family brings keeps
its layers on the CPU until it is added here, and cannot be ignored by mistake.
"""

from collections.abc import Iterator, Sequence
from dataclasses import MISSING, fields, is_dataclass
from typing import Any

from hotcold.config import ModelConfig
from hotcold.parts.common.layer import LayerSpec
from hotcold.parts.common.specs import ExpertsSpec, NeuronSpec, Routing
from hotcold.parts.common.weights import EXPERT_NORMS, HEAD_NORMS, OUTPUT_NORMS, LayerWeights
from hotcold.rows.base import Rows

_FIELDS = {
    "ModelConfig": """vocab_size width ffn_width layers heads kv_heads head_dim context norm_eps
        activation rope_frequencies tied_head end_tokens gated relu_threshold block masked windows
        window_frequencies long_frequencies short_context attention_cap logit_cap embedding_scale
        without_positions mixture whole_qk_norms gated_attention recurrence query_growth growth_span
        window_kv_heads value_norms keys_as_values borrowers borrower_ffn_width layer_input_size""",
    "LayerSpec": "mixer ffn",
    "AttentionSpec": """width heads kv_heads head_dim frequencies window cap norm_eps gated growth
        growth_span sinks value_norm keys_as_values lender""",
    "DeltaSpec": "width key_heads value_heads key_dim value_dim taps norm_eps",
    "NeuronSpec": "width neurons activation gated relu_threshold",
    "ExpertsSpec": "expert routing shared shared_gate",
    "Routing": "experts picks scoring renormalize scale",
    "LayerWeights": """attention_norm ffn_norm sites neurons counts more_norms experts delta sinks
        layer_input output_scale""",
}
_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2", "drelu", "clamped_glu")
_SCORINGS = ("softmax", "sigmoid")


def first_layer(config: ModelConfig, layers: Sequence[LayerWeights]) -> tuple[int, str | None]:
    """The first layer that may go on a GPU, which takes the last ones, and why no earlier may."""
    for index in reversed(range(config.layers)):
        if lacked := next(_lacked(config, config.layer_specs[index], layers[index]), None):
            which = "the model runs" if index == config.layers - 1 else f"layers 0 to {index} run"
            return index + 1, f"The GPU's code lacks {lacked}, so {which} on the CPU."
    return 0, None


def _lacked(config: ModelConfig, spec: LayerSpec, weights: LayerWeights) -> Iterator[str]:
    yield from _in_spec(spec)
    yield from _unknown_fields(config)
    yield from _unknown_fields(weights)
    known = HEAD_NORMS + OUTPUT_NORMS + EXPERT_NORMS
    yield from (f"the norm {name!r}" for name in weights.more_norms if name not in known)
    for rows in _matrices(spec, weights):
        if rows.gpu_kernel is None:
            yield f"rows in the format {rows.name!r}"


def _in_spec(part: Any) -> Iterator[str]:
    yield from _unknown_fields(part)
    if isinstance(part, NeuronSpec) and part.activation not in _ACTIVATIONS:
        yield f"the activation {part.activation!r}"
    if isinstance(part, Routing) and part.scoring not in _SCORINGS:
        yield f"routers that score by {part.scoring!r}"
    for value in vars(part).values():
        if is_dataclass(value):
            yield from _in_spec(value)


def _unknown_fields(part: Any) -> Iterator[str]:
    """Those that are not at their defaults."""
    kinds = [kind.__name__ for kind in type(part).__mro__ if kind.__name__ in _FIELDS]
    if not kinds:
        yield f"parts of the kind {type(part).__name__}"
        return
    for field in fields(part):
        if field.name not in _FIELDS[kinds[0]].split():
            usual = field.default if field.default_factory is MISSING else field.default_factory()
            value = getattr(part, field.name)
            if type(value) is not type(usual) or value != usual:
                yield f"the option {field.name!r}"


def _matrices(spec: LayerSpec, weights: LayerWeights) -> Iterator[Rows]:
    yield from (site.rows for site in weights.sites.values())
    if isinstance(spec.ffn, ExpertsSpec) and weights.experts:
        yield from (site.rows for site in weights.experts.each[0])
