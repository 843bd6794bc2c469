"""A mixture of experts at f16 against transformers in float32.

Rounding can turn a near tie in a router, after which two sound engines differ by a whole expert.
So transformers runs twice: freely, and following our picks while noting how near each tie was.
"""

import argparse
import json
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM

import hotcold
from hotcold.backends.cpu import CpuBackend
from hotcold.formats.packed import PackedFile
from hotcold.model.transformer import Chunk, Transformer
from hotcold.offline.text.corpus import built_in
from hotcold.parts.common.operators import Picks
from hotcold.text.tokenizer import Tokenizer


class FollowedPicks(TorchFunctionMode):
    """Inside it, transformers' routers pick the given experts, one layer after another."""

    def __init__(self, layers: Iterable[np.ndarray]) -> None:
        """Each of `layers` is (tokens, picks)."""
        super().__init__()
        self._layers = list(layers)
        # By layer, (tokens,): by how much the router preferred an expert that was not picked.
        self.gaps: list[np.ndarray] = []

    def __torch_function__(
        self, function: Callable, types: Any, args: Sequence = (), kwargs: dict | None = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if function.__name__ != "topk" or len(self.gaps) == len(self._layers):
            return result
        picks = torch.tensor(self._layers[len(self.gaps)]).long()
        if result.indices.shape != picks.shape:  # some routers first rank groups of experts
            return result
        values = args[0].gather(1, picks)
        self.gaps.append((result.values.amin(1) - values.amin(1)).numpy())
        return values, picks


class NotingPicks:
    """A mixin for a backend, which keeps each router's picks."""

    noted: tuple[np.ndarray, ...] = ()

    def route(self, router: Any, x: np.ndarray) -> Picks:
        picks = super().route(router, x)
        if picks.experts.shape[1] > 1:  # and so not a shared expert's gate
            self.noted += (picks.experts,)
        return picks


class NotingCpu(NotingPicks, CpuBackend):
    pass


def all_logits(model: Transformer, tokens: Sequence[int]) -> np.ndarray:
    return model.step([Chunk(model.new_state(len(tokens)), tokens, len(tokens), len(tokens))])


def differences(ours: np.ndarray, theirs: torch.Tensor) -> dict[str, float]:
    logs, truth = torch.tensor(ours).log_softmax(1), theirs.log_softmax(1)
    errors = np.abs(ours - theirs.numpy()).max(axis=1)
    return {
        "kl": float((truth.exp() * (truth - logs)).sum(1).mean()),
        "median_of_largest_errors": float(np.median(errors)),
        "largest_error": float(errors.max()),
    }


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--source", help="what we read, such as a GGUF file; by default, the model")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder) / "calibration.txt"  # f16 rows at sparsity 0 need next to none
        text.write_text(" ".join(map(str, range(200))))
        path = hotcold.prepare(
            options.source or options.model,
            output=Path(folder) / "f16.hotcold",
            weights="f16",
            text=text,
            threads=options.threads,
        )
        packed, cpu = PackedFile(path), NotingCpu(options.threads)
        documents = built_in("eval", Tokenizer(packed.tokenizer_files()))
        tokens = [token for document in documents for token in document][: options.tokens]
        ours = all_logits(Transformer(cpu, packed.config, packed.outer(), packed.layers()), tokens)

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    free = model(torch.tensor([tokens])).logits[0]
    with FollowedPicks(cpu.noted) as followed:
        following = model(torch.tensor([tokens])).logits[0]
    gaps = np.array(followed.gaps)
    figures = {
        "free": differences(ours, free),
        "following_our_picks": differences(ours, following),
        "routings": gaps.size,
        "routings_that_differ": int(np.count_nonzero(gaps)),
        "widest_tie_turned": float(gaps.max()),
    }
    print(json.dumps(figures, indent=2))
