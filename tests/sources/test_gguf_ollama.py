"""Files with the habits of Ollama's converter give what the plain file gives."""

import json

import gguf
import numpy as np
import pytest
from commands import call
from gguf_files import (
    VOCABULARY,
    assert_same_model,
    open_gguf,
    sentencepiece_metadata,
    write,
    write_ordinary,
)
from gguf_newer import write_newer
from gguf_recurrent import write_recurrent
from newer_families import create_newer
from platforms import needs_links
from recurrent_families import create_recurrent
from test_gguf_families import written
from test_gguf_tokenizer import embedded
from test_recurrent_families import ALL_ROUTED, GGUF_SIZES
from vocabularies import TEXTS

from hotcold.errors import ModelError
from hotcold.sources.gguf.header import Header
from hotcold.text.tokenizer import Tokenizer

OTHER_PARTS = ("v.blk.0.attn_q.weight", "a.conv1d.0.weight", "mm.0.weight", "mtp.fc.weight")
GPT_OSS_NAMES = {
    "attn_output": "attn_out",
    "attn_sinks.weight": "attn_sinks",
    "post_attention_norm": "ffn_norm",
}


def exported(plain, own=None, names=None, metadata=None, architecture=None):
    """A copy under a hash. `own` has keys under the architecture's name, where None removes one,
    and `names` has parts of tensors' names to replace."""
    values, tensors = Header(plain).metadata, dict.fromkeys(OTHER_PARTS, np.ones((2, 32)))
    for tensor in gguf.GGUFReader(plain).tensors:
        name = tensor.name
        for usual, theirs in (names or {}).items():
            name = name.replace(usual, theirs)
        tensors[name] = tensor.data
    usual = values["general.architecture"]
    name = values["general.architecture"] = architecture or usual
    values = {key.replace(f"{usual}.", f"{name}."): value for key, value in values.items()}
    own = {"vision.block_count": 1, "image_token_id": 250} | (own or {})
    values |= {f"{name}.{key}": value for key, value in own.items()} | (metadata or {})
    write(blob := plain.with_name("sha256-0123"), values, tensors)
    return blob


@pytest.mark.parametrize("kind", ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"])
def test_recurrent_models(tmp_path, kind):
    model = create_recurrent(kind, GGUF_SIZES, **ALL_ROUTED if kind == "qwen3_next" else {})
    plain = write_recurrent(tmp_path / "m.gguf", model)
    own = {
        "attention.head_count_kv": [0, 2, 0],
        "attention.recurrent_layers": None,
        "rope.dimension_sections": [3, 3, 2],
        "rope.mrope_interleaved": True,
    }
    if kind != "qwen3_next":
        own["ssm.v_head_reordered"] = True
    if kind == "qwen3_5_moe_text":
        own |= {"feed_forward_length": 0, "norm_top_k_prob": True}
    assert_same_model(exported(plain, own, {"ssm_dt.bias": "ssm_dt"}), plain)


def test_gemma_3_with_vision_leaves_its_positions_and_norms_unsaid(tmp_path):
    said = {"rope.freq_base": 1e6, "rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    said |= {"rope.freq_base_swa": 1e4, "attention.layer_norm_rms_epsilon": 1e-6}
    _, plain = written(tmp_path, "gemma3", more_keys=said)
    words = sentencepiece_metadata()
    more = {"tokens": "<image_soft_token>", "scores": 0.0, "token_type": 3}  # it has no row
    longer = {(key := f"tokenizer.ggml.{n}"): [*words[key], last] for n, last in more.items()}
    blob = exported(plain, dict.fromkeys(said) | {"mm.tokens_per_image": 256}, metadata=longer)
    assert_same_model(blob, plain)
    tokenizer = Tokenizer(open_gguf(blob).tokenizer_files)
    assert tokenizer.vocab_size == VOCABULARY
    assert not tokenizer.token_name(tokenizer.encode("Hello")[1]).startswith("▁")


def test_the_smallest_gemma_3_names_its_bases_in_its_own_way(tmp_path):
    unscaled = dict.fromkeys(("rope.scaling.type", "rope.scaling.factor"))
    _, plain = written(tmp_path, "gemma3", more_keys=unscaled)
    own = dict.fromkeys(("vision.block_count", "rope.freq_base", "rope.freq_base_swa"))
    own |= {"rope.global.freq_base": 3e4, "rope.local.freq_base": 500.0}
    own["final_logit_softcapping"] = 30.0  # which Ollama's engine leaves out
    assert_same_model(exported(plain, own), plain)


def test_gemma_4_has_merges_behind_the_name_of_scores(tmp_path):
    plain = write_newer(tmp_path / "m.gguf", create_newer("gemma4-experts", GGUF_SIZES))
    names = {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"}
    assert_same_model(exported(plain, names=names), plain)

    words = sentencepiece_metadata()
    merges = json.loads(embedded(words).files()["tokenizer.json"])["model"]["merges"]
    words |= {"tokenizer.ggml.merges": list(map(" ".join, merges[::-1]))}
    words |= {"tokenizer.ggml.bos_token_id": 1, "tokenizer.ggml.pre": "gemma4"}
    usual = Tokenizer(embedded(words | {"tokenizer.ggml.model": "gemma4"}, "gemma4").files())
    words["tokenizer.ggml.token_type"][3:] = [1] * (VOCABULARY - 3)  # bytes too
    theirs = Tokenizer(open_gguf(exported(plain, metadata=words)).tokenizer_files)
    assert list(map(theirs.encode, TEXTS)) == list(map(usual.encode, TEXTS))


def test_gpt_oss_has_other_names_and_implies_yarn(tmp_path):
    plain = write_newer(tmp_path / "m.gguf", create_newer("gpt-oss", GGUF_SIZES))
    blob = exported(plain, {"rope.scaling.type": None}, GPT_OSS_NAMES, architecture="gptoss")
    assert_same_model(blob, plain)
    with pytest.raises(ModelError, match="ffn_gate_up_exps.* interleaves .* pull the model again"):
        old = exported(plain, names={"ffn_gate_exps": "ffn_gate_up_exps"}, architecture="gptoss")
        open_gguf(old)


def test_ministral_names_its_scaling_in_its_own_way(tmp_path):
    model, betas = create_newer("ministral3", GGUF_SIZES), {"rope.scaling.yarn_beta_fast": 8.0}
    plain = write_newer(tmp_path / "m.gguf", model, keys=betas)
    usual = ("attention.temperature_scale", "rope.scaling.yarn_log_multiplier", *betas)
    own = {"rope.scaling_beta": 0.3, "rope.scaling.mscale_all_dim": 0.5}
    own |= {"rope.scaling.mscale": 1.0, "rope.scaling.beta_fast": 8.0}
    assert_same_model(exported(plain, dict.fromkeys(usual) | own), plain)

    # Mistral Small has no scaling, which is written as zeros.
    unscaled = dict.fromkeys((*usual, "rope.scaling.type", "rope.scaling.factor"))
    plain = write_newer(tmp_path / "small.gguf", model, keys=unscaled)
    zeros = {f"rope.scaling.{key}": 0.0 for key in ("factor", "beta_fast", "beta_slow")}
    assert_same_model(exported(plain, zeros | {"rope.scaling.type": "default"}), plain)


@needs_links
def test_the_commands_take_a_blob_by_its_path(tmp_path, home, capsys, monkeypatch):
    write_ordinary(tmp_path / "m.gguf", metadata={"llama.context_length": 48})
    blob = f"blobs/sha256-{'0a' * 32}"  # which also has the form of a Hub id
    (tmp_path / "blobs").mkdir()
    (tmp_path / blob).symlink_to(tmp_path / "m.gguf")
    monkeypatch.chdir(tmp_path)
    assert call(capsys, "pull", blob, "--weights", "f16").status == 0
    status, _, err = call(capsys, "run", blob, "-p", "Hi", "-n", 2)
    assert status == 0 and "Preparing" not in err
    (listed,) = call(capsys, "list", "--json").json()
    assert listed["source"] == str(tmp_path / blob) and listed["name"].startswith("sha256-0a0a")
    assert call(capsys, "rm", blob).status == 0
    assert not list((home / "models").iterdir()) and (tmp_path / blob).exists()
