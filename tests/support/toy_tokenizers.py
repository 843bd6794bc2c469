"""Small tokenizers in the styles that real models use."""

import json
from functools import cache

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from hotcold.text.tokenizer import Tokenizer

STYLES = ("byte_level", "metaspace", "old_llama", "unigram")
CONTROLS = ("<unk>", "<s>", "</s>", "<|user|>", "<|assistant|>", "<|system|>", "<|end|>")
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '<|' + m.role + '|>\n' + m.content | trim + '<|end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def _vocabulary(alphabet, space):
    """Merges that spell a few words, and also reach `</s>` from its plain text."""
    tokens, merges = [*CONTROLS, *alphabet], []
    for word in (f"{space}Good", f"{space}day", "one", f"{space}tw", f"{space}three", "</s>"):
        merges += [(word[:n], word[n]) for n in range(1, len(word))]
    tokens += ["".join(pair) for pair in merges]
    return {t: i for i, t in enumerate(dict.fromkeys(tokens))}, list(dict.fromkeys(merges))


def build(style):
    if style == "byte_level":
        vocab, merges = _vocabulary(sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġ")
        vocab["ĠðŁ"] = len(vocab)  # a space and half an emoji
        backend = tokenizers.Tokenizer(models.BPE(vocab, merges))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
    else:
        alphabet = [*(f"<0x{b:02X}>" for b in range(256)), "▁", *map(chr, range(0x21, 0x7F))]
        vocab, merges = _vocabulary(alphabet, "▁")
        if style == "unigram":
            scores = [(t, -99.0 if t.startswith("<0x") else -1.0) for t in vocab]
            model = models.Unigram(scores, unk_id=0, byte_fallback=True)
        else:
            model = models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True)
        backend = tokenizers.Tokenizer(model)
        if style == "old_llama":
            steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
            backend.normalizer = normalizers.Sequence(steps)
        else:
            backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        spaces, strip = decoders.Replace("▁", " "), decoders.Strip(" ", left=1)
        backend.decoder = decoders.Sequence(
            [spaces, decoders.ByteFallback(), decoders.Fuse(), strip]
        )
    old = style == "old_llama"
    backend.add_special_tokens([AddedToken(t, normalized=old) for t in CONTROLS])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return backend


def toy_files(style="metaspace", backend=None, **config):
    defaults = {
        "tokenizer_class": "LlamaTokenizer" if style == "old_llama" else "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": TEMPLATE,
    }
    return {
        "tokenizer.json": (backend or build(style)).to_str().encode(),
        "tokenizer_config.json": json.dumps(defaults | config).encode(),
    }


@cache
def toy(style="metaspace", **config):
    return Tokenizer(toy_files(style, **config))


def oracle(files, folder):
    from transformers import AutoTokenizer

    for name, data in files.items():
        (folder / name).write_bytes(data)
    return AutoTokenizer.from_pretrained(folder)


def controls_in(ids):
    return [CONTROLS[i] for i in ids if i < len(CONTROLS)]


def user(content):
    return {"role": "user", "content": content}
