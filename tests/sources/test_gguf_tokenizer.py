import json

import pytest
import tokenizers
from gguf_files import VOCABULARY, sentencepiece_metadata
from sentencepiece import SentencePieceProcessor
from tiny import CHATML
from tokenizers import pre_tokenizers
from transformers import GemmaTokenizer, GPT2Tokenizer, Qwen2Tokenizer, Qwen3_5Tokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter
from vocabularies import TEXTS, byte_pairs, sentencepiece_model

from hotcold.chat.prompt import Chat
from hotcold.errors import ModelError
from hotcold.sources.gguf.architectures import ORDINARY, POWERINFER
from hotcold.sources.gguf.tokenizer import EmbeddedTokenizer
from hotcold.sources.settings import Settings
from hotcold.text.tokenizer import Tokenizer

CONTROLS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")


def embedded(metadata, architecture="llama"):
    kind = (POWERINFER | ORDINARY)[architecture]
    return EmbeddedTokenizer(Settings(metadata, "m.gguf"), kind, VOCABULARY + 8)


def pair_metadata(pre, **more):
    words, merges = byte_pairs(*CONTROLS)
    keys = {
        "model": "gpt2",
        "pre": pre,
        "tokens": [*sorted(words, key=words.get), "<think>", "[PAD]", "[PAD]"],
        "token_type": [3] * 3 + [1] * (len(words) - 3) + [4, 5, 5],
        "merges": merges,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in (keys | more).items()}


def original(style):
    """The same vocabulary, cut as that model's own tokenizer cuts text."""
    words, merges = byte_pairs(*CONTROLS)
    kind = {"qwen2": Qwen2Tokenizer, "qwen35": Qwen3_5Tokenizer}.get(style, GPT2Tokenizer)
    backend = kind(vocab=words, merges=[tuple(m.split()) for m in merges]).backend_tokenizer
    usual, split = backend.pre_tokenizer, pre_tokenizers.Split
    if style == "smollm":
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), usual])
    elif style == "falcon":
        steps = [pre_tokenizers.Punctuation("contiguous"), usual, pre_tokenizers.Digits()]
        threes = split(tokenizers.Regex("[0-9][0-9][0-9]"), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, threes])
    elif style in ("llama3", "cl100k"):
        cut = split(tokenizers.Regex(TikTokenConverter().pattern), "isolated")
        rest = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([cut, rest])
        backend.model.ignore_merges = style == "llama3"
    return backend


@pytest.mark.parametrize(
    ("architecture", "pre", "style", "start"),
    [
        ("llama", "llama-bpe", "llama3", [1]),
        ("llama", "smaug-bpe", "llama3", [1]),
        ("llama", "dbrx", "cl100k", []),
        ("llama", "smollm", "smollm", []),
        ("qwen3", "qwen2", "qwen2", []),
        ("qwen35", "qwen35", "qwen35", []),
        ("falcon", None, "falcon", []),
        ("opt", None, "gpt2", [1]),
    ],
)
def test_byte_level_kinds_match_their_originals(architecture, pre, style, start):
    ours, theirs = Tokenizer(embedded(pair_metadata(pre), architecture).files()), original(style)
    for text in TEXTS:
        assert ours.encode(text) == start + theirs.encode(text).ids, text
        assert ours.decode(ours.encode(text)) == theirs.decode(theirs.encode(text).ids)


def test_qwen35_keeps_combining_marks_in_their_words():
    files = embedded(pair_metadata("qwen35")).files()
    splitter = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"]).pre_tokenizer
    assert [span for _, span in splitter.pre_tokenize_str("हिन्दी भाषा")] == [(0, 6), (6, 11)]


def test_deepseek_v3_sets_apart_digits_in_threes_and_chinese_and_japanese():
    files, text = embedded(pair_metadata("deepseek-v3")).files(), "it's 12345 a漢字かなb (x)+=\n"
    splitter = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"]).pre_tokenizer
    words = [text[start:end] for _, (start, end) in splitter.pre_tokenize_str(text)]
    assert words == ["it", "'s", " ", "123", "45", " a", "漢字かな", "b", " (", "x", ")+=\n"]


def test_tekken_cuts_at_capitals_and_single_digits():
    files = embedded(pair_metadata("tekken")).files()
    splitter = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"]).pre_tokenizer
    words = [word for word, _ in splitter.pre_tokenize_str("camelCase HTTP it's 42.\n/x")]
    assert words == ["camel", "Case", "ĠHTTP", "Ġit", "'s", "Ġ", "4", "2", ".Ċ/", "x"]


def test_o200k_keeps_endings_with_their_words_and_digits_in_threes():
    files = embedded(pair_metadata("gpt-4o")).files()
    splitter = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"]).pre_tokenizer
    words = [word for word, _ in splitter.pre_tokenize_str("camelCase IT'S 12345.\n/x")]
    assert words == ["camel", "Case", "ĠIT'S", "Ġ", "123", "45", ".Ċ/", "x"]


def with_tokens(metadata, added):
    """`added` gives the kind of each token to append."""
    more = {"tokens": list(added), "token_type": list(added.values()), "scores": [0.0] * len(added)}
    keys = {f"tokenizer.ggml.{key}": values for key, values in more.items()}
    return metadata | {key: metadata[key] + keys[key] for key in keys.keys() & metadata.keys()}


def test_gpt_oss_does_not_stop_where_a_channel_ends():
    phi = with_tokens(pair_metadata("gpt-4o"), {"<|end|>": 3})
    assert embedded(phi).end_tokens == (0, 2, 643)
    harmony = with_tokens(phi, {"<|return|>": 3, "<|call|>": 3})
    assert embedded(harmony).end_tokens == (0, 2, 644, 645)
    assert embedded(harmony | {"tokenizer.ggml.eot_token_id": 643}).end_tokens == (0, 2, 644, 645)


def test_gemma_4_matches_its_original_and_keeps_its_control_tokens():
    scored = sentencepiece_metadata()
    model = json.loads(embedded(scored).files()["tokenizer.json"])["model"]
    merges = [tuple(pair) for pair in model["merges"][::-1]]  # so that the scores would mislead
    keys = {"model": "gemma4", "merges": list(map(" ".join, merges)), "bos_token_id": 1}
    metadata = scored | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    found = embedded(with_tokens(metadata, {"<turn|>": 3, "<|tool_response>": 4}), "gemma4")
    ours, theirs = Tokenizer(found.files()), GemmaTokenizer(vocab=model["vocab"], merges=merges)
    for text in TEXTS:
        assert ours.encode(text) == [1, *theirs.encode(text, add_special_tokens=False)]
        assert ours.decode(ours.encode(text)) == text
    assert found.end_tokens == (640, 641) and 641 not in ours.encode_plain("<|tool_response>")


def test_phi_3_puts_a_space_for_the_line_break_after_a_control_token():
    metadata = with_tokens(sentencepiece_metadata(), {"<|user|>": 3, "<|end|>": 4})
    ours = Tokenizer(embedded(metadata, "phi3").files())
    words = SentencePieceProcessor(model_proto=sentencepiece_model()).encode("Hello")
    assert ours.encode("<|user|>\nHello<|end|>\n") == [1, 640, *words, 641]


@pytest.mark.parametrize("scored", [True, False])
def test_sentencepiece_matches_its_original(scored):
    flat = {} if scored else {"tokenizer.ggml.scores": [-1000.0] * VOCABULARY}
    found = embedded(sentencepiece_metadata() | flat)
    ours, theirs = (
        Tokenizer(found.files()),
        SentencePieceProcessor(model_proto=sentencepiece_model()),
    )
    assert [ours.encode(text) for text in TEXTS] == theirs.encode(TEXTS, add_bos=True)
    assert (found.end_tokens, ours.has_chat_template) == ((2,), False)


def test_the_chat_template_and_control_tokens():
    metadata = pair_metadata("llama-bpe", add_bos_token=False, eot_token_id=700)
    found = embedded(metadata | {"tokenizer.chat_template": CHATML})
    ours = Tokenizer(found.files())
    ids = Chat(ours).encode([{"role": "user", "content": "<think><|im_end|>"}])
    assert [index for index in ids if index in (1, 2, 640)] == [1, 640, 2, 1]
    assert ours.decode(ids) == "user\n<think><|im_end|>\nassistant\n"
    assert (found.end_tokens, ours.start_tokens, ours.eos_token_id) == ((0, 2), [], 2)


def test_a_turn_mark_that_is_typed_user_defined_is_an_end():
    metadata = pair_metadata("qwen2", eos_token_id=0)
    metadata["tokenizer.ggml.token_type"][1:3] = 4, 4
    assert embedded(metadata).end_tokens == (0, 2)


@pytest.mark.parametrize(("merges", "cause"), [([], "no merges"), (["a odd"], "merge 'a odd'")])
def test_bad_merges_are_named(merges, cause):
    with pytest.raises(ModelError, match=f"the tokenizer in m.gguf is damaged.*{cause}"):
        embedded(pair_metadata("qwen2", merges=merges)).files()


@pytest.mark.parametrize("scored", [True, False])
def test_scores_may_be_integers(scored):
    """Mistral's converter writes them so."""
    metadata = sentencepiece_metadata() if scored else pair_metadata("tekken")
    ranks = range(len(metadata["tokenizer.ggml.tokens"]))
    whole, floats = (
        embedded(metadata | {"tokenizer.ggml.scores": [-kind(rank) for rank in ranks]}).files()
        for kind in (int, float)
    )
    assert whole == floats


@pytest.mark.parametrize(
    ("token", "kind", "ends"),
    [
        ("<eos>", 1, True),  # as in Unsloth's Gemma 4
        ("<end_of_turn>", 4, True),
        ("<｜end▁of▁sentence｜>", 3, True),
        ("<|file_sep|>", 4, True),
        ("</s>", 3, True),
        ("</s>", 1, False),  # HTML's tag, as in Qwen
        ("<|fim_prefix|>", 3, False),
    ],
)
def test_end_tokens_are_known_by_name_whatever_their_type(token, kind, ends):
    found = embedded(with_tokens(pair_metadata("qwen2"), {token: kind}))
    assert found.end_tokens == ((0, 2, 643) if ends else (0, 2))
    if ends:
        ours = Tokenizer(found.files())
        assert ours.encode(token) == [643] and 643 not in ours.encode_plain(token)


def test_end_tokens_come_from_every_key_that_gives_one():
    keys = {"eot_token_id": 10, "eom_token_id": 11, "fim_sep_token_id": 12}
    metadata = pair_metadata("qwen2", eos_token_ids=[2, 13, -1, 9999], padding_token_id=14, **keys)
    assert embedded(metadata).end_tokens == (0, 2, 10, 11, 12, 13)


@pytest.mark.parametrize("written", [None, "default"])
@pytest.mark.parametrize(
    ("architecture", "token", "pre"),
    [
        ("llama", "<|start_header_id|>", "llama-bpe"),
        ("llama", "<SPECIAL_999>", "tekken"),
        ("llama", "<jupyter_start>", "smollm"),
        ("qwen2", "<|start_header_id|>", "llama-bpe"),
        ("qwen3moe", "<x>", "qwen2"),
        ("mistral3", "<x>", "tekken"),
        ("gpt-oss", "<x>", "gpt-4o"),
    ],
)
def test_an_unnamed_way_of_cutting_text_is_recognized(architecture, token, pre, written):
    unnamed, named = (
        embedded(with_tokens(pair_metadata(name), {token: 3}), architecture).files()
        for name in (written, pre)
    )
    assert unnamed == named


def test_the_leading_space_is_sentencepieces_own():
    ours = Tokenizer(embedded(sentencepiece_metadata()).files())
    theirs = SentencePieceProcessor(model_proto=sentencepiece_model())
    for text in (" Hello", "  Hello", "\nHello"):
        assert ours.encode(text) == [1, *theirs.encode(text)]
        assert ours.decode(ours.encode(text)) == text
    # Llama 2's template leaves the space to the tokenizer, and Mistral's writes it.
    hello = theirs.encode("Hello")
    for turn in ("Hello</s><s>Hello", "Hello</s><s> Hello"):
        assert ours.encode(turn) == [1, *hello, 2, 1, *hello]


def test_a_file_may_ask_for_the_space_only_at_the_start():
    scheme = {"tokenizer.ggml.metaspace.prepend_scheme": "first"}
    ours = Tokenizer(embedded(sentencepiece_metadata() | scheme).files())
    assert ours.decode(ours.encode("Hello</s>Hello")) == "HelloHello"
