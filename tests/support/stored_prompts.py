"""Tiny synthetic models of each kind of state, and engines that keep their prompts on disk."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from small_mixtures import ATTENTION, FFN, PLAIN, small_mixture

from benchmarks.common.synthetic_mixtures import with_layers
from hotcold.engine.choice import Choice
from hotcold.engine.engine import Batching, Engine
from hotcold.engine.prompt_cache.folder import root
from hotcold.engine.request import Request
from hotcold.engine.sampler import Sampling
from hotcold.formats.packed import PackedFile
from hotcold.loading.loaded import LoadedModel
from hotcold.loading.options import LoadOptions
from hotcold.parts.attention import IndexSpec
from hotcold.parts.delta import DeltaSpec
from hotcold.parts.latent_attention import LatentAttentionSpec
from hotcold.parts.mamba import MambaSpec

END = 2  # of a turn
ROOMY = 1 << 30
_DELTA = DeltaSpec(96, 2, 4, 16, 24, 4)
_MAMBA = MambaSpec(96, heads=4, head_dim=24, groups=2, state_size=16, taps=4, norm_eps=1e-5)
_LATENT = LatentAttentionSpec(96, 4, 32, 16, 16, (1, 0.3, 0.1, 0.01), norm_eps=1e-6)
_SLIDING = replace(ATTENTION, window=70)
MIXERS = {
    "attention": [ATTENTION, ATTENTION],
    "sliding": [_SLIDING, ATTENTION, replace(_SLIDING, kv_source=0), ATTENTION],
    "hybrid": [_DELTA, ATTENTION, _DELTA],
    "mamba": [_MAMBA, _MAMBA],
    "latent and indexed": [_LATENT, replace(ATTENTION, index=IndexSpec(2, 32, 60, 3))],
}


def save(kind, path, seed=0):
    config = with_layers(replace(PLAIN, end_tokens=(END,)), [(one, FFN) for one in MIXERS[kind]])
    return small_mixture(config, seed=seed).save(path)


def load(path, backend=None, **options):
    options = {"threads": 1, "sparsity": 0.3, "device": "cpu", "quiet": True} | options
    return LoadedModel(PackedFile(path), LoadOptions(**options), backend)


def words(seed, count):
    return np.random.default_rng(seed).integers(3, 250, count).tolist()


class Recorded(Choice):
    """Keeps the bits of the logits that it is given."""

    def __init__(self, model, prompt, tokens=3):
        sampling = Sampling(temperature=1, seed=0)
        request = Request(prompt, max_tokens=tokens, sampling=sampling, ignore_eos=True)
        super().__init__(request, model)
        self.logits = []

    def advance(self, logits, history, candidates=None):
        self.logits.append(logits.tobytes())
        return super().advance(logits, history, candidates)


class Answer(NamedTuple):
    cached: int
    choice: Recorded


def start(model, limit=ROOMY, **batching):
    """As after a restart: nothing is in RAM."""
    return Engine(model, Batching(prompt_cache=limit, **batching))


def run(engine, until=lambda: False):
    """Until it is idle."""
    while not until() and ((events := engine.step()) or not engine.idle):
        assert not any(piece.error for _, piece in events)


def ask(engine, prompt, tokens=3, settle=True):
    """The logits must be those of an engine without any cache, bit for bit."""
    plain = Engine(engine.model, Batching())
    found, expected = (Recorded(engine.model, prompt, tokens) for _ in range(2))
    engine.add(found)
    run(engine, lambda: not settle and len(found.tokens) == tokens)
    plain.add(expected)
    run(plain)
    assert len(found.logits) == tokens and found.logits == expected.logits
    return Answer(found.usage.cached_tokens, found)


def files(pattern="*"):
    """The least recently used last."""
    return sorted(root().glob(f"*/*/{pattern}"), key=lambda path: -path.stat().st_mtime_ns)
