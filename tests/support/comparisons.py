"""Ways to run a model, and to compare its logits with another's."""

import numpy as np

from hotcold.backends.cpu import CpuBackend
from hotcold.model.transformer import Chunk, Transformer
from hotcold.offline.quality.score import log_softmax

TOKENS = np.random.default_rng(0).integers(3, 290, 1100).tolist()


def transformers_logits(source, tokens):
    import torch  # here, so that the other comparisons run without it
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def kl(truth, logits):
    truth = log_softmax(truth)
    return (np.exp(truth) * (truth - log_softmax(logits))).sum(axis=1)


def transformer(packed, backend, sparsity=0.4):
    return Transformer(backend, packed.config, packed.outer(), packed.layers(), sparsity)


def in_chunks(model, tokens, cuts, sparse_from):
    cache = model.new_state(len(tokens))
    parts = [part.tolist() for part in np.split(np.array(tokens), cuts)]
    return np.concatenate([model.step([Chunk(cache, p, sparse_from, len(p))]) for p in parts])


def assert_any_steps_give_the_same_bits(packed, text, setting):
    """Token by token, in chunks on another number of threads, and in a batch with a fork."""
    model, count = transformer(packed, CpuBackend(2), setting), len(text)
    whole = in_chunks(model, text, [], 20)
    assert np.array_equal(in_chunks(model, text, range(1, count), 20), whole)
    alone = transformer(packed, CpuBackend(1), setting)
    assert np.array_equal(in_chunks(alone, text, [3, 4, 41], 20), whole)
    first, other = model.new_state(count), model.new_state(count)
    model.step([Chunk(other, TOKENS[100:130], 9), Chunk(first, text[:25], 20)])
    fork = first.fork(22)
    chunks = (
        Chunk(first, text[25:], 20, count - 25),
        Chunk(other, [5], 9, 0),
        Chunk(fork, text[22:], 20, count - 22),
    )
    assert np.array_equal(model.step(chunks), np.concatenate([whole[25:], whole[22:]]))
