"""Small trained vocabularies, and text that tries them."""

import io
import json
from functools import cache
from pathlib import Path

import sentencepiece
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

TEXTS = [
    "Hello, world! It's 2024; we'LL pay $1234567.89 (or <= 5%).",
    "naïve café, cafe\u0301, Straße, ＦＵＬＬ width ﬁ",
    "日本語のテキストと中文，한국어",
    "Привет, мир! مرحبا ١٢٣٤ हिन्दी ½",
    "emoji 👩‍👩‍👧 🇯🇵 and 𝔘𝔫𝔦",
    "def f(x):\n\tif x:\r\n        return camelCase/x  \n\n\nend  ",
    "a\u00a0b\u200bc  d   e <0x41>",
    "",
]
# Any varied English and code serves; this is at hand wherever the tests run.
CORPUS = [*Path(json.__file__).read_text().splitlines(), *TEXTS[:4] * 3]
LLAMA = {
    "model_type": "bpe",
    "byte_fallback": True,
    "split_digits": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
}


@cache
def sentencepiece_model(**options):
    """The bytes of a tokenizer.model, by default with Llama's settings."""
    out = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=out,
        **{"vocab_size": 640, "minloglevel": 2, "num_threads": 1} | LLAMA | options,
    )
    return out.getvalue()


@cache
def byte_pairs(*controls):
    """A byte-level vocabulary of 640 and its merges, which may cross any style's cuts."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=640,
        special_tokens=list(controls),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
        max_token_length=6,
    )
    backend.train_from_iterator(CORPUS + TEXTS * 12, trainer)
    model = json.loads(backend.to_str())["model"]
    return model["vocab"], [" ".join(pair) for pair in model["merges"]]
