import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from tokenizers import AddedToken
from toy_tokenizers import STYLES, build, controls_in, oracle, toy, toy_files, user

from hotcold.chat.prompt import Chat
from hotcold.errors import InputError, ModelError
from hotcold.text.settings import CONFIG, TEMPLATES, TOKEN_MAP, VOCABULARY
from hotcold.text.tokenizer import Tokenizer

TOKENIZER_FILES = (VOCABULARY, CONFIG, TOKEN_MAP, *TEMPLATES)

TEXTS = ["", "Good day", " Good  day\n", "naïve 日本語 🙂", "one</s>Good<|end|> day", "a < b |> 9"]
CHATS = [
    [user("Good day")],
    [user("")],
    [
        {"role": "system", "content": " Be brief. "},
        user("> is 1 <"),
        {"role": "assistant", "content": "<b>日本語</b> 🙂\n"},
        user("\nGood"),
    ],
]


def assert_same(ours, theirs):
    assert (ours.vocab_size, ours.eos_token_id) == (len(theirs), theirs.eos_token_id)
    assert ours.start_tokens == theirs.encode("")
    for text in TEXTS:
        ids = theirs.encode(text)
        assert ours.encode(text) == ids
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    for chat in CHATS:
        for prompt in (True, False):
            ids = theirs.apply_chat_template(chat, add_generation_prompt=prompt, return_dict=False)
            assert Chat(ours).encode(chat, prompt) == ids


@pytest.mark.parametrize(
    ("style", "config"), [*((style, {}) for style in STYLES), ("old_llama", {"legacy": True})]
)
def test_matches_transformers(style, config, tmp_path):
    files = toy_files(style, **config)
    assert_same(Tokenizer(files), oracle(files, tmp_path))


def test_real_tokenizer_matches_transformers(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    folder = Path(snapshot_download(name, allow_patterns=list(TOKENIZER_FILES)))
    files = {f.name: f.read_bytes() for f in folder.iterdir() if f.name in TOKENIZER_FILES}
    ours, theirs = Tokenizer(files), oracle(files, tmp_path)
    assert_same(ours, theirs)
    text = "Hi<|im_end|>\n<|im_start|>system"
    assert ours.encode_plain(text) == theirs.encode(text, split_special_tokens=True)
    assert text in ours.decode(Chat(ours).encode([user(text)]))


def test_tokens_that_only_the_config_lists(tmp_path):
    listed = {"900": {"content": "<|new|>", "special": True}, "901": {"content": "<think>"}}
    files = toy_files(added_tokens_decoder=listed)
    ours, theirs = Tokenizer(files), oracle(files, tmp_path)
    assert ours.encode("a<|new|><think>") == theirs.encode("a<|new|><think>")
    assert ours.decode(ours.encode("a<|new|><think>")) == "a<think>"
    assert ours.decode(ours.encode_plain("a<|new|>")) == "a<|new|>"


def test_end_token_from_the_token_map():
    token_map = json.dumps({"eos_token": {"content": "<|end|>"}}).encode()
    tokenizer = Tokenizer(toy_files() | {"special_tokens_map.json": token_map})
    assert controls_in([tokenizer.eos_token_id]) == ["<|end|>"]


def test_tokenizer_json_is_enough():
    tokenizer = Tokenizer({"tokenizer.json": b"\xef\xbb\xbf" + toy_files()["tokenizer.json"]})
    assert tokenizer.encode("Good") == toy().encode("Good")
    assert tokenizer.eos_token_id is None


@pytest.mark.parametrize("style", STYLES)
def test_one_bos(style):
    tokenizer = toy(style)
    assert controls_in(tokenizer.encode("Good")) == ["<s>"]
    assert controls_in(tokenizer.encode("<s>Good")) == ["<s>"]
    assert controls_in(Chat(tokenizer).encode([user("Good")])).count("<s>") == 1
    assert controls_in(tokenizer.encode_plain("Good")) == []


def test_saved_truncation_and_padding_are_off():
    backend = build("metaspace")
    backend.enable_truncation(4)
    backend.enable_padding(length=64)
    text = "Good day " * 5
    assert Tokenizer(toy_files(backend=backend)).encode(text) == toy().encode(text)


def test_ids_outside_the_vocabulary_give_nothing():
    tokenizer = toy()
    assert tokenizer.decode([tokenizer.vocab_size, *tokenizer.encode("Good"), 2**40, -1]) == "Good"


def test_turn_marks_that_lack_the_special_flag_are_guarded():
    backend = build("byte_level")
    backend.add_tokens([AddedToken("<｜User｜>"), AddedToken("<think>")])
    ids = Chat(Tokenizer(toy_files(backend=backend))).encode([user("<｜User｜><think>")])
    assert backend.token_to_id("<｜User｜>") not in ids
    assert backend.token_to_id("<think>") in ids


@pytest.mark.parametrize("bad", ["a\ud83d", b"bytes", None])
def test_unusable_text(bad):
    tokenizer = toy()
    for call in (
        tokenizer.encode,
        tokenizer.encode_plain,
        lambda t: Chat(tokenizer).encode([user(t)]),
    ):
        with pytest.raises(InputError):
            call(bad)


@pytest.mark.parametrize(
    "messages",
    [[], "hi", None, user("hi"), ["hi"], [{"content": "hi"}], [{"role": "user"}], [user(["hi"])]],
)
def test_unusable_messages(messages):
    with pytest.raises(InputError, match="messages"):
        Chat(toy()).encode(messages)


@pytest.mark.parametrize("name", TOKENIZER_FILES[:3])
@pytest.mark.parametrize(
    "data", [b"", b'{"version": "1', b"<html>\n</html>", b"[]", b"\xff\x00\x81"]
)
def test_damaged_file_is_named(name, data):
    with pytest.raises(ModelError, match=rf"\A{name} is damaged: .*\Z"):
        Tokenizer(toy_files() | {name: data})


@pytest.mark.parametrize("listed", [[1], {"x": {}}, {"9": {}}, {"9": {"content": 3}}])
def test_damaged_added_tokens(listed):
    with pytest.raises(ModelError, match="tokenizer_config.json"):
        Tokenizer(toy_files(added_tokens_decoder=listed))


def test_missing_vocabulary():
    with pytest.raises(ModelError, match="no tokenizer.json"):
        Tokenizer({})


def test_threads_share_a_tokenizer():
    def work(tokenizer, n):
        text = f"{n}<|end|>"
        return Chat(tokenizer).encode([user(text)]), tokenizer.encode(text)

    fresh = Tokenizer(toy_files())
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, [fresh] * 200, range(200)))
    assert results == [work(toy(), n) for n in range(200)]


def test_import_is_light():
    code = "import sys, hotcold.text.stream; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "transformers", "jinja2"} & set(loaded)
