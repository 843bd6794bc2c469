"""A small random GGUF file from a published header: its keys, value types and layers, with the
tensors that llama.cpp's converter writes for it."""

import numpy as np
from gguf_files import sentencepiece_metadata, write
from vocabularies import byte_pairs

WIDTH, WORDS = 32, 640
# In place of the published sizes, for any of these keys that a header has.
_SMALL = {
    "embedding_length": WIDTH,
    "vocab_size": WORDS,
    "attention.head_count": 2,
    "attention.head_count_kv": 1,
    "expert_count": 3,
    "expert_used_count": 2,
    "ssm.group_count": 1,
    "ssm.time_step_rank": 2,
    "ssm.inner_size": 16,
    "ssm.state_size": 8,
    "embedding_length_per_layer_input": 32,
    "expert_feed_forward_length": 32,
    "expert_shared_feed_forward_length": 32,
}


def write_small(path, header):
    """Returns the names of the tensors."""
    name = header["general.architecture"]
    prefix = f"{name}."
    own = _shrunk({k.removeprefix(prefix): v for k, v in header.items() if k.startswith(prefix)})
    shapes = _outer(name, own)
    for index in range(own["block_count"]):
        shapes |= {f"blk.{index}.{n}": shape for n, shape in _block(name, own, index).items()}
    random = np.random.default_rng(0)
    tensors = {n: _values(n, shape, random) for n, shape in shapes.items()}
    metadata = {key: value for key, value in header.items() if not key.startswith("_")}
    metadata |= {prefix + key: value for key, value in own.items()} | _vocabulary(header)
    write(path, metadata, tensors)
    return list(tensors)


def _shrunk(own):
    """Heads keep their proportions, and a list by layer its pattern."""
    small = own | {key: size for key, size in _SMALL.items() if key in own}
    for key in own:
        if "key_length" in key or "value_length" in key or "rope.dimension_count" in key:
            small[key] = own[key] * 16 // own["attention.key_length"]
    neurons = own.get("feed_forward_length")
    if isinstance(neurons, list):
        small["feed_forward_length"] = [32 * count // neurons[0] for count in neurons]
    elif neurons:
        small["feed_forward_length"] = 32
    return small


def _values(name, shape, random):
    if name.endswith("ssm_a"):
        return -random.uniform(0.1, 1, shape)
    if len(shape) == 1:
        return random.uniform(0.5, 1.5, shape)
    return random.normal(0, shape[-1] ** -0.5, shape)


def _outer(name, own):
    shapes = {"token_embd.weight": (WORDS, WIDTH), "output_norm.weight": (WIDTH,)}
    if "expert_count" in own:  # the small dense models tie their heads
        shapes["output.weight"] = (WORDS, WIDTH)
    if name == "gemma4":
        size = own["embedding_length_per_layer_input"]
        shapes |= {
            "rope_freqs.weight": (own["attention.key_length"] // 2,),
            "per_layer_token_embd.weight": (WORDS, size * own["block_count"]),
            "per_layer_model_proj.weight": (size * own["block_count"], WIDTH),
            "per_layer_proj_norm.weight": (size,),
        }
    return shapes


def _block(name, own, index):
    drafts = index >= own["block_count"] - own.get("nextn_predict_layers", 0)
    norms = {
        "mistral3": ["ffn_norm"],
        "gemma4": ["ffn_norm", "post_attention_norm", "post_ffw_norm", "post_norm"],
    }.get(name, ["post_attention_norm"])
    shapes = {f"{norm}.weight": (WIDTH,) for norm in ("attn_norm", *norms)}
    if "ssm.inner_size" in own and not drafts and (index + 1) % own["full_attention_interval"]:
        shapes |= _delta_net(own)
    else:
        shapes |= _attention(name, own, index)
    shapes |= _ffn(name, own, index)
    if name == "gemma4":
        size = own["embedding_length_per_layer_input"]
        shapes |= {"inp_gate.weight": (size, WIDTH), "proj.weight": (WIDTH, size)}
        shapes["layer_output_scale.weight"] = (1,)
    if drafts:
        shapes |= {f"nextn.{n}.weight": (WIDTH,) for n in ("enorm", "hnorm", "shared_head_norm")}
        shapes["nextn.eh_proj.weight"] = (WIDTH, 2 * WIDTH)
        for table in ("embed_tokens", "shared_head_head") if name == "glm4moe" else ():
            shapes[f"nextn.{table}.weight"] = (WORDS, WIDTH)
    return shapes


def _attention(name, own, index):
    slides = name == "gemma4" and own["attention.sliding_window_pattern"][index]
    size = own["attention.key_length_swa" if slides else "attention.key_length"]
    queries, keys = own["attention.head_count"] * size, own["attention.head_count_kv"] * size
    outputs = {"q": 2 * queries if "ssm.inner_size" in own else queries, "k": keys, "v": keys}
    shapes = {f"attn_{part}.weight": (rows, WIDTH) for part, rows in outputs.items()}
    if name == "glm4moe":
        shapes |= {f"attn_{part}.bias": (rows,) for part, rows in outputs.items()}
    elif name != "mistral3":
        shapes |= {f"attn_{part}_norm.weight": (size,) for part in "qk"}
    return shapes | {"attn_output.weight": (WIDTH, queries)}


def _delta_net(own):
    values, heads = own["ssm.inner_size"], own["ssm.time_step_rank"]
    channels = 2 * own["ssm.group_count"] * own["ssm.state_size"] + values
    return {
        "attn_qkv.weight": (channels, WIDTH),
        "attn_gate.weight": (values, WIDTH),
        "ssm_conv1d.weight": (channels, own["ssm.conv_kernel"]),
        "ssm_alpha.weight": (heads, WIDTH),
        "ssm_beta.weight": (heads, WIDTH),
        "ssm_a": (heads,),
        "ssm_dt.bias": (heads,),
        "ssm_norm.weight": (values // heads,),
        "ssm_out.weight": (WIDTH, values),
    }


def _ffn(name, own, index):
    def matrices(suffix, neurons, *experts):
        shapes = {"gate": (neurons, WIDTH), "up": (neurons, WIDTH), "down": (WIDTH, neurons)}
        return {f"ffn_{n}{suffix}.weight": (*experts, *shape) for n, shape in shapes.items()}

    if "expert_count" not in own or index < own.get("leading_dense_block_count", 0):
        neurons = own["feed_forward_length"]
        return matrices("", neurons[index] if isinstance(neurons, list) else neurons)
    experts, neurons = own["expert_count"], own["expert_feed_forward_length"]
    shapes = matrices("_exps", neurons, experts) | matrices("_shexp", neurons)
    shapes["ffn_gate_inp.weight"] = (experts, WIDTH)
    if name == "glm4moe":
        return shapes | {"exp_probs_b.bias": (experts,)}
    return shapes | {"ffn_gate_inp_shexp.weight": (WIDTH,)}


def _vocabulary(header):
    """It begins with the header's own types and scores, which are cut short there."""
    if header["tokenizer.ggml.model"] == "gemma4":
        words = sentencepiece_metadata()
        tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *words["tokenizer.ggml.tokens"][3:]]
        kinds = [3] * 5 + words["tokenizer.ggml.token_type"][3:]
        tokens[WORDS - 4 :], kinds[WORDS - 4 :] = ["<turn|>", "あ", "い", "あい"], [3, 1, 1, 1]
        merges, end = ["あ い"], WORDS - 4
    else:
        ids, merges = byte_pairs("<unk>", "<s>", "</s>")
        tokens, kinds, end = sorted(ids, key=ids.get), [3] * 3 + [1] * (WORDS - 3), 2
    published = header.get("tokenizer.ggml.token_type", [])
    kinds[: len(published)] = published
    keys = {"tokens": tokens, "token_type": kinds, "merges": merges, "eos_token_id": end}
    if scores := header.get("tokenizer.ggml.scores"):
        keys["scores"] = scores[:1] * WORDS
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
