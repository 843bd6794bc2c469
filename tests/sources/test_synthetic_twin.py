"""The GGUF twin of a synthetic mixture, which llama.cpp is timed on."""

import numpy as np
from gguf_files import open_gguf
from small_mixtures import small_mixture

from benchmarks.common.synthetic_gguf import write_twin
from benchmarks.common.synthetic_mixtures import mixture_config
from benchmarks.quality.mixture_fidelity import NotingPicks, all_logits
from hotcold.backends.reference import ReferenceBackend
from hotcold.model.transformer import Transformer


class NotingReference(NotingPicks, ReferenceBackend):
    pass


def test_the_twin_picks_the_same_experts(tmp_path):
    config = mixture_config(
        width=256, layers=3, experts=8, picks=2, neurons=256, head_dim=64, vocab_size=5000
    )
    model = small_mixture(config, head_norms=True)
    twin = open_gguf(write_twin(model, tmp_path / "twin.gguf"))
    tokens, picks = np.random.default_rng(0).integers(5000, size=60).tolist(), []
    for outer, layer in ((model.outer(), model.layer), (twin.outer(), twin.weights)):
        backend = NotingReference()
        all_logits(Transformer(backend, model.config, outer, map(layer, range(3))), tokens)
        picks.append(np.array(backend.noted))
    ours, theirs = picks
    assert (ours[..., None] == theirs[..., None, :]).any(axis=-1).mean() > 0.85
    for index in (0, 1):  # Q4_K, then Q6_K in the last layer
        down = twin.weights(2 * index).experts.each[0].down.rows.decode()
        assert abs(down.std() / model.output_size(256) - 1) < 0.02 and abs(down.mean()) < 2e-4
