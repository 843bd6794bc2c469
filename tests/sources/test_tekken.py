"""Mistral's tokenizer, from tekken.json and from a tokenizer.json that cuts text wrongly."""

import json

import pytest
import tokenizers
from tekken_files import CONTROLS, RESERVED, tekken
from test_vocabulary import load
from tiny import CHATML
from tiny_transformers import save_pretrained_llama
from transformers.integrations.mistral.tokenizer import MistralConverter
from vocabularies import CORPUS, TEXTS

import hotcold
from hotcold.chat.formats import MISTRAL, MISTRAL_LIST, format_of
from hotcold.chat.template import ChatTemplate
from hotcold.errors import ModelError
from hotcold.sources.files import tokenizer_files
from hotcold.sources.source import locate
from hotcold.text.splitting import STYLES

SAMPLES = [*TEXTS, *CORPUS[:40], "eBay 123", "x'shop", "end.\n/usr", "\u0301AB", "a[INST]b"]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """By transformers, with the file's own pattern."""
    path = tmp_path_factory.mktemp("tekken") / "tekken.json"
    path.write_text(json.dumps(tekken()))
    return MistralConverter(str(path)).converted()


@pytest.mark.parametrize("lists_controls", [True, False])
def test_a_lone_tekken_json_matches_transformers(tmp_path, converted, lists_controls):
    file = tekken("v7") | ({} if lists_controls else {"special_tokens": None})
    ours = load(tmp_path, {"tekken.json": file})
    assert ours.vocab_size == converted.get_vocab_size()
    assert (ours.start_tokens, ours.eos_token_id) == ([1], 2)
    assert [ours.token_name(index) for index in range(20)] == CONTROLS.split()[:20]
    assert ours.token_name(RESERVED - 1) == f"<SPECIAL_{RESERVED - 1}>"
    for text in SAMPLES:
        assert ours.encode(text) == [1, *converted.encode(text).ids], text
        assert ours.decode(ours.encode_plain(text)) == text


@pytest.mark.parametrize("is_mistrals", [True, False])
def test_llama_3s_pattern_is_replaced_only_in_mistrals_vocabulary(tmp_path, converted, is_mistrals):
    spec = json.loads(converted.to_str().replace("[INST]", "[INST]" if is_mistrals else "<x>"))
    spec["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = STYLES["llama3"][0]
    as_written = tokenizers.Tokenizer.from_str(json.dumps(spec))
    right, written = ([t.encode(text).ids for text in SAMPLES] for t in (converted, as_written))
    assert sum(first != second for first, second in zip(right, written, strict=True)) >= 4
    ours = load(tmp_path, {"tokenizer.json": spec})
    assert [ours.encode(text) for text in SAMPLES] == (right if is_mistrals else written)


TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "f", "arguments": {"x": "é"}}}
MESSAGES = [
    {"role": "system", "content": "S"},
    {"role": "user", "content": "A"},
    {"role": "assistant", "content": "B "},
    {"role": "user", "content": "C"},
    {"role": "user", "content": "D"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "ok", "tool_call_id": CALL["id"]},
]
TOOLS = (
    '[AVAILABLE_TOOLS][{"type": "function", "function": {"name": "f", "description": "", '
    '"parameters": {"type": "object"}}}][/AVAILABLE_TOOLS]'
)
SYSTEM, FIRST, LAST = "<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT]", "[INST]A[/INST]B</s>", "C\n\nD[/INST]"
LISTED = '[TOOL_CALLS][{"name": "f", "arguments": {"x": "é"}, "id": "a1b2c3d4e"}]</s>'
RESULT = "[TOOL_RESULTS]a1b2c3d4e[TOOL_CONTENT]ok[/TOOL_RESULTS]"
# As mistral-common 1.13 writes that conversation.
PROMPTS = {
    "v3": f"<s>{FIRST}{TOOLS}[INST]S\n\n{LAST}{LISTED}"
    '[TOOL_RESULTS]{"content": "ok", "call_id": "a1b2c3d4e"}[/TOOL_RESULTS]',
    "v7": f"{SYSTEM}{FIRST}{TOOLS}[INST]{LAST}{LISTED}{RESULT}",
    "v11": f"{SYSTEM}{FIRST}{TOOLS}[INST]{LAST}"
    '[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"x": "é"}</s>' + RESULT,
    "v13": f"{SYSTEM}{TOOLS}{FIRST}[INST]{LAST}"
    '[TOOL_CALLS]f[ARGS]{"x": "é"}</s>[TOOL_RESULTS]ok[/TOOL_RESULTS]',
}


def template_of(folder, file):
    settings = load(folder, {"tekken.json": file}).settings
    return ChatTemplate(settings.template, settings.template_file, settings.tokens)


@pytest.mark.parametrize("version", PROMPTS)
def test_each_version_has_mistrals_prompt(tmp_path, version):
    template = template_of(tmp_path, tekken(version))
    assert template.render(MESSAGES, {"tools": [TOOL]}) == PROMPTS[version]
    listed = version in ("v3", "v7")
    assert format_of(template.source) is (MISTRAL_LIST if listed else MISTRAL)


def test_thinking_goes_back_to_a_model_that_has_its_tokens(tmp_path):
    template = template_of(tmp_path, tekken("v13", ["[THINK]", "[/THINK]"]))
    parts = [{"type": "thinking", "thinking": "T"}, {"type": "text", "text": "B"}]
    messages = [MESSAGES[1], {"role": "assistant", "content": parts}]
    assert template.render(messages, {}) == "<s>[INST]A[/INST][THINK]T[/THINK]B</s>"


@pytest.mark.parametrize(
    "own",
    [
        {"chat_template.jinja": CHATML.encode()},
        {"chat_template.json": {"chat_template": CHATML}},
        {"tokenizer_config.json": {"chat_template": CHATML}},
    ],
)
def test_a_checkpoints_own_template_wins(tmp_path, own):
    settings = load(tmp_path, {"tekken.json": tekken()} | own).settings
    assert settings.template in (CHATML, CHATML.encode()) and settings.tokens["bos_token"] == "<s>"


def test_an_unknown_version_completes_text_but_does_not_chat(tmp_path):
    tokenizer = load(tmp_path, {"tekken.json": tekken("v99")})
    assert tokenizer.encode("a") == [1, RESERVED + ord("a")] and not tokenizer.has_chat_template


def test_tokenizer_json_is_preferred_if_it_has_its_config():
    present = {"tokenizer.json", "tekken.json", "tokenizer.model"}
    assert tokenizer_files(present) == ["tekken.json"]
    assert "tekken.json" not in tokenizer_files(present | {"tokenizer_config.json"})


def test_a_folder_as_mistral_publishes_it_chats(tmp_path):
    file = tekken("v11")
    size = file["config"]["default_vocab_size"]
    folder = save_pretrained_llama(tmp_path / "model", shard=True, vocab_size=size)
    for path in [*folder.glob("*token*"), folder / "chat_template.jinja"]:
        path.unlink()
    (folder / "tekken.json").write_text(json.dumps(file))
    for name in ("consolidated.safetensors", "params.json"):
        (folder / name).write_text("never opened")
    (text := tmp_path / "calibration.txt").write_text(" ".join(map(str, range(1000, 1160))))
    path = hotcold.prepare(folder, weights="f16", text=text, threads=1, quiet=True)
    with hotcold.load(path, threads=1, context=128) as llm:
        reply = llm.chat([{"role": "user", "content": "?"}], max_tokens=2)
    assert reply.usage.prompt_tokens == len(["<s>", "[INST]", "?", "[/INST]"])

    for path in folder.glob("model*"):
        path.unlink()
    with pytest.raises(ModelError, match="only Mistral's own weights: use a copy saved by"):
        locate(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda file: file.pop("config"), "default_vocab_size is missing"),
        (lambda file: file["config"].update(default_vocab_size=10**12), "have the ranks from 0"),
        (lambda file: file["config"].update(pattern="("), "is damaged"),
        (lambda file: file["vocab"].reverse(), "have the ranks from 0"),
        (lambda file: file["vocab"][3].update(token_bytes="AA=="), "begin with the 256 bytes"),
        (lambda file: file["vocab"][300].update(token_bytes="?"), "is damaged"),
        (lambda file: file["special_tokens"][3].update(rank=99), "control tokens do not fit"),
    ],
)
def test_damage_is_named(tmp_path, change, message):
    change(file := tekken())
    with pytest.raises(ModelError, match=f"tekken.json.*{message}"):
        load(tmp_path, {"tekken.json": file})
