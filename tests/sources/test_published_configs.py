"""Small random checkpoints with published models' keys and tensor names, against transformers."""

import copy
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from families import SIZES, edit_tensors, truth_of
from newer_families import with_mxfp4_experts
from safetensors.torch import load_file, save_file
from tiny_transformers import randomize, save_model

import hotcold
from benchmarks.quality.mixture_fidelity import FollowedPicks, NotingCpu, all_logits
from hotcold.formats.packed import PackedFile
from hotcold.model.transformer import Transformer

PUBLISHED = Path(__file__).parents[3] / "shared" / "data" / "published"
needs_shared = pytest.mark.skipif(not PUBLISHED.is_dir(), reason="../shared is absent")

TOKENS = np.random.default_rng(0).integers(3, 290, 160).tolist()
EXPERTS = 12  # more than any of these models picks
SMALL = {
    "vocab_size": 300,
    "vocab_size_per_layer_input": 300,
    "hidden_size": 64,
    "intermediate_size": 64,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_global_key_value_heads": 1,
    "head_dim": 16,
    "global_head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "sliding_window": 24,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 1,
} | dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), EXPERTS)
SMALL_TOWER = SMALL | {"depth": 1, "num_heads": 4, "num_hidden_layers": 1, "patch_size": 2}
SMALL_TOWER |= {"out_hidden_size": 64, "num_position_embeddings": 4, "position_embedding_size": 4}


def shrunk(config, sizes=SMALL):
    """With the same keys. A size that is null or 0 turns a part off, and so it stays."""
    small = {key: sizes.get(key, value) if value else value for key, value in config.items()}
    if "layer_types" in config:
        small["layer_types"] = config["layer_types"][-2:]  # one of each kind
    if "text_config" in config:
        small["text_config"] = shrunk(config["text_config"])
        small["vision_config"] = shrunk(config["vision_config"], SMALL_TOWER)
    return small


def random_model(config):
    """Its weights are exact in bfloat16 and in float16."""
    values = copy.deepcopy(config)
    values.pop("quantization_config", None)
    wraps = "text_config" in config
    maker = transformers.AutoModelForImageTextToText if wraps else transformers.AutoModelForCausalLM
    model = maker.from_config(
        transformers.AutoConfig.for_model(**values), attn_implementation="eager", dtype="float32"
    )
    randomize(model.float(), norm_offset=int(config["model_type"].startswith("qwen3_5")))
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 3:  # experts, which `randomize` scales by the wrong axis
            tensor.mul_((tensor.shape[1] / tensor.shape[2]) ** 0.5)
        if name.endswith("q_norm.weight") and config["model_type"] == "gemma4":
            tensor.mul_(0.3)  # its scores are not scaled
        if tensor.is_floating_point():
            tensor.copy_(tensor.bfloat16().half())
    return model


def save(model, config, folder):
    in_mxfp4 = with_mxfp4_experts(model) if "quantization_config" in config else {}
    save_model(model, folder)
    edit_tensors(folder / "model.safetensors", in_mxfp4)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def assert_runs_as_transformers(folder, model):
    (text := folder / "calibration.txt").write_text(" ".join(map(str, TOKENS)))
    path = hotcold.prepare(folder, weights="f16", text=text, threads=1, quiet=True)
    packed, backend = PackedFile(path), NotingCpu(1)
    exact = Transformer(backend, packed.config, packed.outer(), packed.layers())
    logits = all_logits(exact, TOKENS[:80])
    with FollowedPicks(backend.noted) as followed:  # which differ from its own only in near ties
        truth = truth_of(model)(TOKENS[:80])
    assert np.max(followed.gaps, initial=0) < 0.003
    assert truth.std() > 1 and np.abs(logits - truth).max() < 0.05
    with hotcold.load(path, threads=1, sparsity=0, context=128) as llm:
        assert len(llm.generate(TOKENS[:8], 2, ignore_eos=True).token_ids) == 2


def published(name):
    return json.loads((PUBLISHED / "configs" / f"{name}.json").read_text())


@needs_shared
@pytest.mark.parametrize("name", sorted(path.stem for path in PUBLISHED.glob("configs/*.json")))
def test_a_published_config(tmp_path, name):
    config = shrunk(published(name))
    model = random_model(config)
    assert_runs_as_transformers(save(model, config, tmp_path), model)


def listed_tensors(listing, layer_types):
    """Names and types. A line has a name, the kind of layers that have it, a shape and a type."""
    found = {}
    for line in listing.splitlines():
        if line and not line.startswith("#"):
            name, layers, _, dtype = line.split("|")
            for layer, kind in enumerate(layer_types):
                if layers in ("", "all") or kind.startswith(layers):
                    own = name.replace(".L.", f".{layer}.")
                    found |= {own.replace(".E.", f".{n}."): dtype for n in range(EXPERTS)}
    return found


def assert_listing_runs(folder, config, listing):
    """The file has exactly the listed tensors. Those that transformers has not hold ones."""
    model = random_model(config)
    path = save(model, config, folder) / "model.safetensors"
    values = load_file(path) | model.state_dict()
    layer_types = config.get("text_config", config).get("layer_types", ["full", "full"])
    types = {"BF16": torch.bfloat16, "F32": torch.float32}
    tensors = {
        name: values.get(name, torch.ones(2, 2)).to(types[dtype], copy=True)
        for name, dtype in listed_tensors(listing, layer_types).items()
    }
    path.unlink()
    save_file(tensors, path)
    assert_runs_as_transformers(folder, model)


# Gemma 4 31B's config is not among the published ones. It is the 26B's without the experts.
CONFIG_OF = {
    "Qwen3-Coder-30B-A3B-Instruct": "Qwen--Qwen3-Coder-30B-A3B-Instruct",
    "Qwen3.5-35B-A3B": "Qwen--Qwen3.5-35B-A3B",
    "gemma-4-31B-it": "google--gemma-4-26B-A4B",
}


@needs_shared
@pytest.mark.parametrize("name", CONFIG_OF)
def test_a_published_list_of_tensors(tmp_path, name):
    config = shrunk(published(CONFIG_OF[name]))
    if name.startswith("gemma"):
        config["text_config"]["enable_moe_block"] = False
    assert_listing_runs(tmp_path, config, (PUBLISHED / "tensors" / f"{name}.txt").read_text())


def test_a_config_and_a_list_of_our_own(tmp_path):
    """The twin of the two above: a mixture with keys of its relatives, in bfloat16."""
    config = SIZES | {"model_type": "qwen3_moe", "num_experts": 64, "num_experts_per_tok": 4}
    config |= {"moe_intermediate_size": 512, "use_qk_norm": True, "qkv_bias": False}
    config |= {"shared_expert_intermediate_size": 0, "max_window_layers": 1, "rope_scaling": None}
    config = shrunk(config)
    names = load_file(save(random_model(config), config, tmp_path) / "model.safetensors")
    general = {
        re.sub(r"experts\.\d+", "experts.E", re.sub(r"layers\.\d", "layers.L", n)) for n in names
    }
    assert_listing_runs(tmp_path, config, "\n".join(f"{name}|all||BF16" for name in general))
