"""KL, top-1 agreement and perplexity against the source model.

As in llama-perplexity, a window's first half is a prompt and only its second half is scored.
"""

import math
from dataclasses import dataclass

import numpy as np

from hotcold.formats.manifest import Quality
from hotcold.offline.text.corpus import Window


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted: np.ndarray = logits - logits.max(axis=-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


class Truth:
    """The source's predictions for one window, from the logits of its second half."""

    def __init__(self, window: Window, logits: np.ndarray) -> None:
        self.logits = logits
        self.targets = np.array(window[len(window) // 2 + 1 :])
        self.log_probs = log_softmax(logits[:-1])  # the last token has no successor to score
        self.probs = np.exp(self.log_probs)
        self.best = self.log_probs.argmax(axis=1)


@dataclass
class Score:
    """Totals for one model over any number of windows."""

    tokens: int = 0
    _kl: float = 0
    _agreed: float = 0
    _surprise: float = 0

    def add(self, truth: Truth, logits: np.ndarray) -> None:
        log_probs = log_softmax(logits[:-1])
        self.tokens += len(log_probs)
        self._agreed += float((log_probs.argmax(axis=1) == truth.best).sum())
        self._surprise -= float(log_probs[np.arange(len(log_probs)), truth.targets].sum())
        self._kl += float((truth.probs * (truth.log_probs - log_probs)).sum(dtype=np.float64))

    def quality(
        self, sparsity: float = 0, skipped: float = 0, setting: float = 0, neurons: float = 0
    ) -> Quality:
        perplexity = math.exp(min(self._surprise / self.tokens, 700))  # the cap keeps it a float
        kl, top1 = self._kl / self.tokens, self._agreed / self.tokens
        return Quality(sparsity, skipped, kl, top1, perplexity, setting, neurons)
