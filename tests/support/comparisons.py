"""Ways to run a model, and to compare its logits with another's."""

import numpy as np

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
