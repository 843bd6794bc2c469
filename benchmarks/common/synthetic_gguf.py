"""GGUF files of synthetic models, for llama.cpp to be timed on."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import gguf
import numpy as np

from benchmarks.common.synthetic_mixtures import SyntheticMixture
from hotcold.config import ModelConfig
from hotcold.parts.attention import AttentionSpec
from hotcold.parts.delta import DeltaSpec
from hotcold.parts.mixture import MixtureSpec

T = TypeVar("T")
Kind = gguf.GGMLQuantizationType
_RMS_OF_CODES = {Kind.Q4_K: (255 / 12) ** 0.5, Kind.Q6_K: (4095 / 12) ** 0.5}  # evenly spread
_SHARPNESS = 3  # of the norms of queries and keys, as in the packed file


class _Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kind: Kind
    make: Callable[[], np.ndarray]  # its bytes


def _first(config: ModelConfig, kind: type[T]) -> T | None:
    parts = (part for layer in config.layer_specs for part in layer.parts)
    return next((part for part in parts if isinstance(part, kind)), None)


def begin_gguf(path: Path, architecture: str, config: ModelConfig) -> gguf.GGUFWriter:
    """With the sizes that every architecture has, and a vocabulary of bytes and fillers."""
    attention, neurons = _first(config, AttentionSpec), config.first_neurons
    assert attention and neurons
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_context_length(config.context)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(neurons.count)
    writer.add_block_count(config.layers)
    writer.add_head_count(attention.heads)
    writer.add_head_count_kv(attention.kv_heads)
    writer.add_rope_dimension_count(attention.head_dim)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    kinds = gguf.TokenType
    fillers = [f"▁{number}" for number in range(config.vocab_size - 260)]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(
        ["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), "▁", *fillers]
    )
    writer.add_token_scores([0.0] * config.vocab_size)
    types = [kinds.UNKNOWN, *[kinds.CONTROL] * 2, *[kinds.BYTE] * 256]
    writer.add_token_types(types + [kinds.NORMAL] * (config.vocab_size - len(types)))
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    return writer


def write_twin(model: SyntheticMixture, path: Path) -> Path:
    """A file of Qwen3-MoE or Qwen3.5 with the types of Q4_K_M, written a tensor at a time.

    It has the model's embedding and routers, and so picks nearly the same experts for the same
    token ids. Its other weights are random codes. Widths must be multiples of 256.
    """
    config, unfinished = model.config, path.with_suffix(".partial")
    attention, delta = _first(config, AttentionSpec), _first(config, DeltaSpec)
    assert attention
    architecture = ("qwen35" if delta else "qwen3") + ("moe" if config.routed else "")
    writer = begin_gguf(unfinished, architecture, config)
    writer.add_key_length(attention.head_dim)
    writer.add_value_length(attention.head_dim)
    writer.add_rope_freq_base(1e6)
    if mixture := _first(config, MixtureSpec):
        writer.add_expert_count(mixture.experts.routing.experts)
        writer.add_expert_used_count(mixture.experts.routing.picks)
        writer.add_expert_feed_forward_length(mixture.experts.expert.count)
        if mixture.shared:
            writer.add_expert_shared_feed_forward_length(mixture.shared.count)
    if delta:
        writer.add_ssm_conv_kernel(delta.taps)
        writer.add_ssm_state_size(delta.key_dim)
        writer.add_ssm_group_count(delta.key_heads)
        writer.add_ssm_time_step_rank(delta.value_heads)
        writer.add_ssm_inner_size(delta.values)
        writer.add_rope_dimension_sections([attention.head_dim // 2, 0, 0, 0])
    tensors = list(_tensors(model))
    for name, shape, kind, _ in tensors:
        stored = gguf.quant_shape_to_byte_shape(shape, kind)
        size = int(np.prod(stored))
        full_name = name if name.endswith(("ssm_a", ".bias")) else f"{name}.weight"
        writer.add_tensor_info(full_name, stored, np.dtype(np.uint8), size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in tensors:
        writer.write_tensor_data(tensor.make())
    writer.close()
    return unfinished.replace(path)


def _tensors(model: SyntheticMixture) -> Iterator[_Tensor]:
    config, random = model.config, np.random.default_rng(model.seed)
    width, ffn_norm = config.width, "post_attention_norm" if config.snapshot_bytes else "ffn_norm"

    def matrix(name: str, *shape: int, kind: Kind = Kind.Q4_K, rms: float = width**-0.5) -> _Tensor:
        return _Tensor(name, shape, kind, partial(_blocks, random, shape, kind, rms))

    def norm(name: str, *shape: int, value: float = 1) -> _Tensor:
        return _Tensor(name, shape, Kind.F32, partial(np.full, shape, value, np.float32))

    def ffn(layer: str, suffix: str, *stacked: int, neurons: int, finer: Kind) -> Iterator[_Tensor]:
        yield matrix(f"{layer}.ffn_gate{suffix}", *stacked, neurons, width)
        yield matrix(f"{layer}.ffn_up{suffix}", *stacked, neurons, width)
        size = model.output_size(neurons)
        yield matrix(f"{layer}.ffn_down{suffix}", *stacked, width, neurons, kind=finer, rms=size)

    def attention(layer: str, spec: AttentionSpec, finer: Kind) -> Iterator[_Tensor]:
        queries, keys = spec.queries, spec.keys
        yield matrix(f"{layer}.attn_q", 2 * queries if spec.gated else queries, width)
        yield matrix(f"{layer}.attn_k", keys, width)
        yield matrix(f"{layer}.attn_v", keys, width, kind=finer)
        yield norm(f"{layer}.attn_q_norm", spec.head_dim, value=_SHARPNESS)
        yield norm(f"{layer}.attn_k_norm", spec.head_dim, value=_SHARPNESS)
        yield matrix(f"{layer}.attn_output", width, queries, rms=model.output_size(queries))

    def delta_net(layer: str, spec: DeltaSpec, finer: Kind) -> Iterator[_Tensor]:
        yield matrix(f"{layer}.attn_qkv", spec.channels, width, kind=finer)
        yield matrix(f"{layer}.attn_gate", spec.values, width)
        yield matrix(f"{layer}.ssm_beta", spec.value_heads, width)
        yield matrix(f"{layer}.ssm_alpha", spec.value_heads, width)
        yield norm(f"{layer}.ssm_conv1d", spec.channels, spec.taps, value=0.5)
        yield norm(f"{layer}.ssm_dt.bias", spec.value_heads, value=0)
        yield norm(f"{layer}.ssm_a", spec.value_heads, value=-0.1)
        yield norm(f"{layer}.ssm_norm", spec.value_dim)
        yield matrix(f"{layer}.ssm_out", width, spec.values, rms=model.output_size(spec.values))

    def embedding() -> np.ndarray:
        rows = gguf.quantize(model.embedding(), Kind.Q8_0)
        return np.resize(rows, (config.vocab_size, rows.shape[1]))

    # A token reads one row of it, so its type has no bearing on speed.
    yield _Tensor("token_embd", (config.vocab_size, width), Kind.Q8_0, embedding)
    yield norm("output_norm", width)
    yield matrix("output", config.vocab_size, width, kind=Kind.Q6_K, rms=2 * width**-0.5)
    for index in range(config.layers):
        layer, finer = f"blk.{index}", _finer_kind(index, config.layers)
        yield norm(f"{layer}.attn_norm", width)
        mixer, mixture = config.layer_specs[index].parts
        if isinstance(mixer, DeltaSpec):
            yield from delta_net(layer, mixer, finer)
        elif isinstance(mixer, AttentionSpec):
            yield from attention(layer, mixer, finer)
        yield norm(f"{layer}.{ffn_norm}", width)
        if not isinstance(mixture, MixtureSpec):
            yield from ffn(layer, "", neurons=config.layer_specs[index].units, finer=finer)
            continue
        experts, router = mixture.experts.routing.experts, partial(model.router, index)
        yield _Tensor(f"{layer}.ffn_gate_inp", (experts, width), Kind.F32, router)
        yield from ffn(layer, "_exps", experts, neurons=mixture.experts.expert.count, finer=finer)
        if mixture.shared:
            yield norm(f"{layer}.ffn_gate_inp_shexp", width, value=0)
            yield from ffn(layer, "_shexp", neurons=mixture.shared.count, finer=finer)


def _finer_kind(index: int, layers: int) -> Kind:
    """Q4_K_M gives 6 bits to the values and to down in the first and the last eighth of the layers,
    and in every third between them."""
    first = layers // 8
    finer = index < first or index >= 7 * layers // 8 or (index - first) % 3 == 2
    return Kind.Q6_K if finer else Kind.Q4_K


def _blocks(
    random: np.random.Generator, shape: tuple[int, ...], kind: Kind, rms: float
) -> np.ndarray:
    """Random codes, under scales that centre them and give them this RMS."""
    values, size = gguf.GGML_QUANT_SIZES[kind]
    count, step = int(np.prod(shape)) // values, rms / _RMS_OF_CODES[kind]
    raw = random.bit_generator.random_raw(-(-count * size // 8)).view(np.uint8)
    blocks = raw[: count * size].reshape(count, size)
    if kind == Kind.Q4_K:  # two float16s, then eight scales and eight offsets of 6 bits, all 1
        halves = np.array([step, 7.5 * step], np.float16)
        blocks[:, :16] = [*halves.view(np.uint8), *[1] * 8, *[0x11] * 4]
    else:  # sixteen int8 scales, here 1 and -1 in turn, then a float16
        blocks[:, -18:] = [*[1, 255] * 8, *np.array([step], np.float16).view(np.uint8)]
    return blocks
