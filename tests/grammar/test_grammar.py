"""JSON masks, for each style of vocabulary."""

import json

import numpy as np
import pytest
from toy_tokenizers import STYLES, toy

from hotcold.grammar.masks import Grammars

SCHEMA = {
    "type": "object",
    "properties": {"Good day": {"enum": ["one 🙂", "two three"]}, "n": {"type": "boolean"}},
    "required": ["Good day", "n"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("style", STYLES)
def test_any_path_through_the_masks_spells_the_schema_and_ends(style):
    tokenizer, random = toy(style), np.random.default_rng(0)
    end, padded = tokenizer.eos_token_id, tokenizer.vocab_size + 7
    start, texts = Grammars(tokenizer, padded, [end]).compile(SCHEMA), set()
    for _ in range(10):
        grammar, tokens = start.copy(), []
        while (token := int(random.choice(np.flatnonzero(grammar.allowed())))) != end:
            assert tokenizer.is_text(token)
            grammar.advance(token)
            tokens.append(token)
        texts.add(json.loads(tokenizer.decode(tokens))["Good day"])
    assert texts == {"one 🙂", "two three"}
