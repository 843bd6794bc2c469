"""What the small files beside tokenizer.json say."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from hotcold.errors import ModelError

VOCABULARY = "tokenizer.json"
CONFIG = "tokenizer_config.json"
TOKEN_MAP = "special_tokens_map.json"
TEMPLATE = "chat_template.jinja"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
PROCESSOR_TEMPLATE = "chat_template.json"  # of models that also read images
SUPPRESSED = "suppressed_tokens.json"  # our own, from whichever file lists them
TEMPLATES = (TEMPLATE, TOOL_TEMPLATE, PROCESSOR_TEMPLATE)
_LONGEST_MESSAGE = 500  # characters


def one_line(message: object) -> str:
    """Also cut short, since it may quote a file."""
    return " ".join(str(message)[:_LONGEST_MESSAGE].split())


def suppressing(token_ids: Sequence[int]) -> dict[str, bytes]:
    """The file, if any, that names the tokens which the model's makers forbid it to write."""
    return {SUPPRESSED: json.dumps({"ids": token_ids}).encode()} if token_ids else {}


class Settings:
    """A tokenizer's configuration, its named control tokens and its chat template's source."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.config = _read_object(files, CONFIG)
        own, mapped = _token_names(self.config), _token_names(_read_object(files, TOKEN_MAP))
        # The map is the older file, and rules only where the config is of the same age.
        self.tokens = mapped | own if "added_tokens_decoder" in self.config else own | mapped
        self.template_file, named = _templates(files, self.config)
        self.template = named.get("default")
        self.tool_template = named.get("tool_use")
        self.suppressed: list[int] = _read_object(files, SUPPRESSED).get("ids", [])
        if type(self.suppressed) is not list or any(type(i) is not int for i in self.suppressed):
            raise ModelError(f"{SUPPRESSED} is damaged: it does not list token ids")


def _templates(files: Mapping[str, bytes], config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The file that has the chat template, and the templates by name.

    The first two places are those of transformers' tokenizers, in its order. Only its processors
    read the last.
    """
    if TEMPLATE in files:
        return TEMPLATE, {"default": files[TEMPLATE], "tool_use": files.get(TOOL_TEMPLATE)}
    if config.get("chat_template") or PROCESSOR_TEMPLATE not in files:
        return CONFIG, _named_templates(config.get("chat_template"))
    entry = _read_object(files, PROCESSOR_TEMPLATE).get("chat_template")
    return PROCESSOR_TEMPLATE, _named_templates(entry)


def _read_object(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    try:
        value = json.loads(files.get(name, b"{}"))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{name} is damaged: {one_line(error)}") from None
    if not isinstance(value, dict):
        raise ModelError(f"{name} is damaged: it is not a JSON object")
    return value


def _token_names(config: Mapping[str, Any]) -> dict[str, str]:
    """Entries such as `bos_token`, each saved either as text or as an object with `content`."""
    texts = {k: v.get("content") if isinstance(v, dict) else v for k, v in config.items()}
    return {k: v for k, v in texts.items() if k.endswith("_token") and isinstance(v, str)}


def _named_templates(entry: Any) -> dict[str, Any]:
    """Whatever stands as a template. It is checked on first use, as completion needs none."""
    if isinstance(entry, list):
        entry = {str(e.get("name")): e.get("template") for e in entry if isinstance(e, dict)}
    return entry if isinstance(entry, dict) else {"default": entry}
