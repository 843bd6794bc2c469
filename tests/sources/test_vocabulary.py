import json

import pytest
from sentencepiece import SentencePieceProcessor
from transformers import AutoTokenizer
from vocabularies import CORPUS, TEXTS, byte_pairs, sentencepiece_model

from hotcold.errors import ModelError
from hotcold.sources import vocabulary
from hotcold.sources.files import WEIGHTS, tokenizer_files, weight_files
from hotcold.text.tokenizer import Tokenizer


def load(folder, files):
    for name, data in files.items():
        (folder / name).write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    weight_files("model", {WEIGHTS, *files}, folder)  # it refuses a set that has no tokenizer
    return Tokenizer(vocabulary.read(folder, set(files)))


def pair_files(*controls):
    words, merges = byte_pairs(*controls)
    return {"vocab.json": words, "merges.txt": "\n".join(["#version: 0.2", *merges, ""]).encode()}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_dummy_prefix": False, "user_defined_symbols": "world,<b>"},
        {"byte_fallback": False},
        {"normalization_rule_name": "nmt_nfkc", "remove_extra_whitespaces": True},
        {"model_type": "unigram", "remove_extra_whitespaces": True, "hard_vocab_limit": False},
    ],
)
def test_a_lone_tokenizer_model_matches_sentencepiece(tmp_path, options):
    data = sentencepiece_model(**options)
    ours = load(tmp_path, {"tokenizer.model": data})
    theirs = SentencePieceProcessor(model_proto=data)
    for text in [*TEXTS, "  spaces first", *(line.strip() for line in CORPUS[:40])]:
        ids = theirs.encode(text, add_bos=True)
        assert ours.encode(text) == ids, text
        assert theirs.unk_id() in ids or ours.decode(ids) == theirs.decode(ids)


OPT = {"bos_token": "</s>", "eos_token": "</s>", "unk_token": "</s>", "add_bos_token": True}
CHAT = {"additional_special_tokens": ["<|im_start|>"]}


@pytest.mark.parametrize(
    ("family", "config", "start"),
    [
        ("gpt2", {}, []),
        ("gpt2", {"add_prefix_space": True}, []),
        ("opt", OPT, [1]),
        ("qwen2", {"tokenizer_class": "Qwen2Tokenizer"}, []),
        ("llama", {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}, [1]),
        ("llama", {"tokenizer_class": "LlamaTokenizer", "add_bos_token": False}, []),
    ],
)
def test_conversions_match_transformers(tmp_path, family, config, start):
    files = pair_files("<|endoftext|>", "</s>")
    if family == "llama":
        files = {"tokenizer.model": sentencepiece_model()}
    files["config.json"] = {"model_type": family}
    files["tokenizer_config.json"] = config | CHAT
    files["added_tokens.json"] = {"<tool>": 641, "<|im_start|>": 640}
    ours, theirs = load(tmp_path, files), AutoTokenizer.from_pretrained(tmp_path)
    assert ours.start_tokens == start
    for text in [*TEXTS, " a space first", "one<|im_start|>two <tool> three"]:
        assert ours.encode(text) == theirs.encode(text), text
    assert ours.decode([640, 641]) == "<tool>"


def test_opt_starts_with_its_token_without_a_tokenizer_config(tmp_path):
    files = pair_files("<|endoftext|>", "</s>") | {"config.json": {"model_type": "opt"}}
    assert load(tmp_path, files).start_tokens == [1]


def test_a_tokenizer_json_is_taken_as_it_is(tmp_path):
    (tmp_path / "tokenizer.json").write_text("mine")
    present = {"tokenizer.json", "tokenizer.model", "added_tokens.json"}
    assert vocabulary.read(tmp_path, present) == {"tokenizer.json": b"mine"}
    assert tokenizer_files(present) == ["tokenizer.json"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"merges.txt": None}, "has no tokenizer.json, tekken.json, tokenizer.model, or"),
        ({"merges.txt": b"a nonsense"}, "merges.txt is damaged: the merge 'a nonsense'"),
        ({"vocab.json": {"a": 7}}, "vocab.json is damaged"),
        ({"added_tokens.json": {"<x>": 900}}, "added_tokens.json is damaged.*id 900"),
        ({"tokenizer_config.json": {"tokenizer_class": "QWenTokenizer"}}, "'QWenTokenizer'"),
        ({"tokenizer.model": b"IQ== 0\nIg== 1\n"}, "tokenizer.model is damaged"),
        ({"tokenizer.model": b""}, "tokenizer.model is damaged: it is cut off"),
    ],
)
def test_bad_files_are_named(tmp_path, changes, message):
    files = {name: data for name, data in (pair_files() | changes).items() if data is not None}
    with pytest.raises(ModelError, match=message):
        load(tmp_path, files)
