"""The tokens that end a reply. A GGUF file has room for few, so the others are known by name."""

from collections.abc import Sequence

from hotcold.sources.pieces import Kind
from hotcold.sources.settings import Settings

# Each has a key tokenizer.ggml.NAME_token_id. The last three end the middle of a file of code.
_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_NAMES = {
    *("<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>", "<eos>", "[EOS]", "</s>"),
    *("<|im_end|>", "<|ifm|im_end|>", "<|eot_id|>", "<|eot|>", "<|eom_id|>", "<|end|>", "[e~["),
    *("<end_of_turn>", "<turn|>", "<end_of_utterance>", "<EOT>", "▁<EOT>", "[EOT]"),
    *("<|tool_response>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<|file_sep|>"),
    *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
}


def named_ends(tokens: Sequence[str], kinds: Sequence[int]) -> set[int]:
    """Whatever their types, which converters get wrong: Unsloth's Gemma 4 calls <eos> text."""
    found = {
        text: index
        for index, text in enumerate(tokens)
        if text in _NAMES and kinds[index] != Kind.UNUSED
    }
    # In Gemma's and Qwen's vocabularies it is HTML's tag, at which a reply must not be cut off.
    if "</s>" in found and (kinds[found["</s>"]] != Kind.CONTROL or "<|tool_response>" in found):
        del found["</s>"]
    return set(found.values())


def declared(metadata: Settings, roles: Sequence[str], size: int) -> dict[str, int]:
    """The ids that keys give these roles, in a vocabulary of this size. Some files give -1."""
    ids = {role: metadata.values.get(f"tokenizer.ggml.{role}_token_id") for role in roles}
    return {role: index for role, index in ids.items() if type(index) is int and 0 <= index < size}


def reply_ends(metadata: Settings, tokens: Sequence[str], named: set[int]) -> tuple[int, ...]:
    """The `named` ones, and those that the keys give."""
    listed = metadata.several("tokenizer.ggml.eos_token_ids", int)  # only Ollama writes it
    ends = {*named, *declared(metadata, _ROLES, len(tokens)).values()}
    ends.update(index for index in listed if 0 <= index < len(tokens))
    # Beside gpt-oss's ends, "<|end|>" closes only one channel, even if a key calls it an end.
    if any(tokens[index] in ("<|return|>", "<|flush|>") for index in ends):
        ends = {index for index in ends if tokens[index] != "<|end|>"}
    return tuple(sorted(ends))
