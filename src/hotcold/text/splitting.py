"""How byte-level vocabularies cut text into words, and spell its bytes."""

from collections.abc import Iterable

from tokenizers import Regex, pre_tokenizers

# A visible byte is written as itself, and the others are numbered from U+0100.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(code): byte for code, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}), 0x100)
}

_ENDINGS = r"'s|'t|'re|'ve|'m|'ll|'d"
_GPT2 = _ENDINGS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_WORDS = f"(?i:{_ENDINGS})" + r"|[^\r\n\p{L}\p{N}]?\p{L}+"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_SLASHED_REST = _REST.replace(r"[\r\n]*", r"[\r\n/]*")
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = [
    rf"[^\r\n\p{{L}}\p{{N}}]?{word}" for word in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
]
# How each style of byte-level vocabulary cuts text before merging: one pattern after another.
STYLES = {
    "gpt2": (_GPT2,),
    "digits": (r"\p{N}", _GPT2),
    "falcon": (r"[\p{P}$+<=>^~|`]+", _GPT2),
    **dict.fromkeys(("llama3", "cl100k"), (_WORDS + r"|\p{N}{1,3}" + _REST,)),
    "qwen2": (_WORDS + r"|\p{N}" + _REST,),
    # Qwen2's, but combining marks count as letters.
    "qwen35": (
        _WORDS.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+")
        + r"|\p{N}"
        + _REST.replace(r"\p{L}", r"\p{L}\p{M}"),
    ),
    "tekken": ("|".join(_CASED) + r"|\p{N}" + _SLASHED_REST,),
    "o200k": (
        "|".join(f"{word}(?i:{_ENDINGS})?" for word in _CASED) + r"|\p{N}{1,3}" + _SLASHED_REST,
    ),
    "deepseek-v3": (
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u30ff]+",  # Chinese and Japanese
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
        + _REST.replace(r"[^\s\p{L}\p{N}]", r"[\p{P}\p{S}]"),
    ),
    "deepseek-coder": (
        *(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+"),
        *("[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}"),
    ),
}


def byte_splitters(patterns: Iterable[str]) -> list[pre_tokenizers.PreTokenizer]:
    """Cut text by one pattern after another, and then spell its bytes."""
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    return [*cuts, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
