"""The layers of packed files 1 and 2, whose config has one set of sizes for the whole model.

Version 1 lacks most keys. Both leave some options to be seen from the names of their tensors.
"""

from collections.abc import Callable, Container
from typing import Any

from hotcold.parts.attention import AttentionSpec
from hotcold.parts.common.layer import MOST_LAYERS, OUTPUT_SCALE, LayerSpec
from hotcold.parts.common.part import Part
from hotcold.parts.common.specs import ExpertsSpec, NeuronSpec, Routing
from hotcold.parts.delta import DeltaSpec
from hotcold.parts.ffn import FfnSpec
from hotcold.parts.layer_embedding import LayerEmbeddingSpec
from hotcold.parts.mixture import MixtureSpec

Config = dict[str, Any]
Has = Callable[[str], bool]  # whether the layer has a tensor of this name


def layers_of_version_2(config: Config, tensors: Container[str]) -> tuple[LayerSpec, ...]:
    for index in range(config["layers"]):  # first, since a damaged count could take all memory
        if index == MOST_LAYERS or f"layers.{index}.ffn_norm" not in tensors:
            raise ValueError(f"there is no layer {index}")
    return tuple(_layer(config, index, tensors) for index in range(config["layers"]))


def _layer(config: Config, index: int, tensors: Container[str]) -> LayerSpec:
    def has(name: str) -> bool:
        return f"layers.{index}.{name}" in tensors

    recurrence, attention = config.get("recurrence"), _attention(config, index, has)
    recurs = recurrence and index in recurrence["layers"]
    parts: list[Part] = [DeltaSpec(**config["recurrence"]["mixer"]) if recurs else attention]
    parts.append(_ffn(config, index, has, shares_kv=attention.kv_source is not None))
    if size := config.get("layer_input_size"):
        width, vocabulary = config["width"], config["vocab_size"]
        parts.append(LayerEmbeddingSpec(width, vocabulary, size, config["activation"]))
    return LayerSpec(tuple(parts), config["block"], scaled=has(OUTPUT_SCALE))


def _attention(config: Config, index: int, has: Has) -> AttentionSpec:
    windows = config["windows"] or [0] * config["layers"]
    window, frequencies, short_context = windows[index], config["rope_frequencies"], None
    if index in config.get("without_positions", ()):
        frequencies = [0.0] * len(frequencies)
    elif window and config["window_frequencies"]:
        frequencies = config["window_frequencies"]
    else:
        short_context = config["short_context"]
    # The last layers may read the keys and values of the latest layer of their kind before them.
    source, with_own = None, config["layers"] - (config.get("borrowers") or 0)
    if with_own > config["layers"]:
        raise ValueError("the number of layers that share keys and values is negative")
    if index >= with_own:
        source = max(layer for layer in range(with_own) if windows[layer] == window)
    qk_norms = "whole" if config.get("whole_qk_norms") else "head"
    return AttentionSpec(
        width=config["width"],
        heads=config["heads"],
        kv_heads=(config.get("window_kv_heads") if window else None) or config["kv_heads"],
        head_dim=2 * len(frequencies),
        frequencies=tuple(frequencies),
        long_frequencies=tuple(config["long_frequencies"]) if short_context else (),
        short_context=short_context,
        window=window,
        cap=config["attention_cap"],
        gated=config.get("gated_attention", False),
        growth=config.get("query_growth", 0),
        growth_span=config.get("growth_span", 1),
        sinks=has("sinks"),
        qk_norms=qk_norms if has("query_norm") else None,
        value_norm=config.get("value_norms", False),
        keys_as_values=config.get("keys_as_values", False) and not window,
        kv_source=source,
        normed_output=has("attention_output_norm"),
    )


def _ffn(config: Config, index: int, has: Has, shares_kv: bool) -> Part:
    def neurons(count: int) -> NeuronSpec:
        activation, threshold = config["activation"], config["relu_threshold"]
        return NeuronSpec(config["width"], count, activation, config["gated"], threshold)

    mixture = config.get("mixture")
    if not mixture or index in mixture["dense_layers"]:
        count = (config["borrower_ffn_width"] if shares_kv else None) or config["ffn_width"]
        return FfnSpec(neurons(count), normed_output=has("ffn_output_norm"))
    return MixtureSpec(
        width=config["width"],
        experts=ExpertsSpec(neurons(mixture["neurons"]), Routing(**mixture["routing"])),
        shared=neurons(mixture["shared_neurons"]) if mixture["shared_neurons"] else None,
        shared_gate=mixture["shared_gate"],
        preference=has("router.preference"),
        router_bias=has("router.bias"),
        normed_experts=has("shared_output_norm"),
        normed_output=has("ffn_output_norm"),
    )
