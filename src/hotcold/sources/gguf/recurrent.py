"""Gated DeltaNets and gated attention in a GGUF file: Qwen3.5 and Qwen3-Next."""

from dataclasses import replace

import numpy as np

from hotcold.errors import ModelError
from hotcold.rows.plain import Plain
from hotcold.sources.flat import DeltaSpec, DeltaWeights, ModelConfig, Recurrence
from hotcold.sources.gguf.file import GgufFile
from hotcold.sources.gguf.keys import KV_HEADS, RECURRENT_LAYERS
from hotcold.sources.gguf.linear import Linear, read_linear, read_parts
from hotcold.sources.gguf.tensors import stack
from hotcold.sources.recurrent import next_qkv_order, next_rates_order, ungrouped
from hotcold.sources.settings import Settings


def with_recurrence(keys: Settings, config: ModelConfig) -> ModelConfig:
    """`keys` still has its lists by layer."""
    flags = _recurrent_flags(keys, config.layers)
    heads, values = keys.count("ssm.time_step_rank"), keys.count("ssm.inner_size")
    if values % heads:
        raise keys.unsupported("ssm.inner_size", f"a multiple of the {heads} heads")
    spec = keys.build(
        DeltaSpec,
        width=config.width,
        key_heads=keys.count("ssm.group_count"),
        value_heads=heads,
        key_dim=keys.count("ssm.state_size"),
        value_dim=values // heads,
        taps=keys.count("ssm.conv_kernel"),
        norm_eps=config.norm_eps,
    )
    layers = tuple(index for index in range(config.layers) if flags[index])
    recurrence = Recurrence(spec, layers) if layers else None
    return replace(config, gated_attention=True, recurrence=recurrence)


def _recurrent_flags(keys: Settings, layers: int) -> list[bool]:
    """A flag for each layer, and perhaps for the blocks that draft tokens."""
    if flags := keys.several(RECURRENT_LAYERS, bool):
        if len(flags) != (blocks := keys.count("block_count")):
            raise keys.unsupported(RECURRENT_LAYERS, f"a flag for each of the {blocks} blocks")
        return flags
    if 0 in (heads := keys.several(KV_HEADS, int)):
        if len(heads) < layers:
            raise keys.unsupported(KV_HEADS, f"a count for each of the {layers} layers")
        return [count == 0 for count in heads]
    every = keys.count("full_attention_interval", 4)
    return [(layer + 1) % every > 0 for layer in range(layers)]


def gated_qkv(file: GgufFile, layer: str, config: ModelConfig, head: np.ndarray) -> list[Linear]:
    """In the file, each head's gates follow its queries. `head` is the order within a head of
    queries or keys."""
    size, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    outputs = {f"{layer}.attn_q": 2 * size, f"{layer}.attn_k": keys, f"{layer}.attn_v": keys}
    both, key, value = read_parts(file, f"{layer}.attn_qkv", outputs, config.width)
    queries, gates = ungrouped(config.heads, (size, size))
    return [
        replace(both, order=queries.reshape(config.heads, -1)[:, head].ravel()),
        replace(key, order=np.arange(keys).reshape(config.kv_heads, -1)[:, head].ravel()),
        value,
        replace(both, order=gates),
    ]


class RecurrentBlock:
    """Making one checks the names and shapes of one DeltaNet's tensors."""

    def __init__(self, file: GgufFile, layer: str, spec: DeltaSpec, tiled: bool) -> None:
        """If `tiled`, the file has each key head's first value head, then each one's second, and
        so on. Otherwise the value heads that share a key head lie together, as ours do."""
        self._file, self._layer, self._spec = file, layer, spec
        # The small tensors come first, since their shapes vouch for the sizes of the orders.
        convolution = file.tensor(f"{layer}.ssm_conv1d.weight", spec.channels, spec.taps)
        bias, scale = (file.tensor(f"{layer}.ssm_{n}", spec.value_heads) for n in ("dt.bias", "a"))
        if scale.vector().max() > 0:
            raise ModelError(f"{scale.where} has positive values: the state would grow, not decay")

        heads = np.arange(spec.value_heads)
        if tiled:
            heads = heads.reshape(-1, spec.key_heads).T.ravel()
        values = np.arange(spec.values).reshape(spec.value_heads, -1)[heads].ravel()
        channels = np.concatenate([np.arange(2 * spec.keys), 2 * spec.keys + values])
        out = read_linear(file, f"{layer}.ssm_out", spec.width, spec.values)
        self.sites = {"qkv": self._qkv(channels, values), "out": [replace(out, inputs=values)]}
        rates = stack([part.arranged() for part in self._rates(heads)])
        self.weights = DeltaWeights(
            rates=Plain(rates),
            convolution=np.ascontiguousarray(convolution[:][channels].T),
            decay_bias=bias.vector()[heads],
            decay_scale=scale.vector()[heads],
            norm=file.tensor(f"{layer}.ssm_norm.weight", spec.value_dim).vector(),
        )

    def _qkv(self, channels: np.ndarray, values: np.ndarray) -> list[Linear]:
        file, layer, spec = self._file, self._layer, self._spec
        if f"{layer}.ssm_in.weight" in file:  # early files of Qwen3-Next keep the checkpoint's
            whole = read_linear(file, f"{layer}.ssm_in", spec.channels + spec.values, spec.width)
            return [replace(whole, order=next_qkv_order(spec))]
        outputs = {f"{layer}.attn_qkv": spec.channels, f"{layer}.attn_gate": spec.values}
        qkv, gates = read_parts(file, f"{layer}.attn_qkv_gate", outputs, spec.width)
        return [replace(qkv, order=channels), replace(gates, order=values)]

    def _rates(self, heads: np.ndarray) -> list[Linear]:
        file, layer, spec = self._file, self._layer, self._spec
        if f"{layer}.ssm_ba.weight" in file:  # Qwen3-Next's
            whole = read_linear(file, f"{layer}.ssm_ba", 2 * spec.value_heads, spec.width)
            parts = [replace(whole, order=next_rates_order(spec))]
        else:
            outputs = dict.fromkeys((f"{layer}.ssm_beta", f"{layer}.ssm_alpha"), spec.value_heads)
            parts = read_parts(file, f"{layer}.ssm_beta_alpha", outputs, spec.width)
            parts = [replace(part, order=heads) for part in parts]
        if any(part.bias.any() for part in parts):
            raise ModelError(f"{file.path}: the rates of {layer} have a bias, which is unsupported")
        return parts
