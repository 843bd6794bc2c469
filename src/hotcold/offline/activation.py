"""Finds which activation a source model was trained with, from its loss on calibration text.

Some ReLU models keep the config of their SiLU parent, and GGUF has no key for an activation. Such a
model loads without an error, and writes poor text.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from hotcold.backends.cpu import CpuBackend
from hotcold.backends.reference import ReferenceBackend
from hotcold.config import ModelConfig
from hotcold.errors import ModelError
from hotcold.formats.packed import PackedFile
from hotcold.model.layer import Layer
from hotcold.offline.profiling.layerwise import States
from hotcold.offline.quality import sliced
from hotcold.offline.spill import in_groups
from hotcold.offline.text.corpus import Window
from hotcold.parts.common.operators import Picks
from hotcold.parts.common.specs import NeuronSpec
from hotcold.parts.common.weights import Cutoff, Expert, Experts, OuterWeights
from hotcold.sources.protocol import SourceModel
from hotcold.system.mapping import drop_pages
from hotcold.system.workers import in_threads

Losses = dict[str, np.ndarray]  # by activation, each scored token's loss in nats

# Each trial's tokens in all, and of each window. The first settles almost every model. A later one
# runs only for the activations that are still in doubt.
_TRIALS = ((80, 20), (384, 128), (1536, 256))
# The share of the loss that another activation must save to replace the named one. The more foreign
# a text is to a model, the higher its loss, and the more a wrong activation can gain by chance.
_LEAST_GAIN = 0.01
# An activation counts only if its loss is below this share of a uniform guess's. Weights that
# predict nothing come a few percent below that by chance, if the text repeats its tokens.
_MOST_OF_GUESSING = 0.9
# On text unlike its own, a small model is overconfident, and any damage that flattens its logits
# lowers its loss. So each activation is scored at the best of these factors on the logits.
_LOGIT_SCALES = (1, 0.75, 0.5, 0.3, 0.15, 0)


class _Gain(NamedTuple):
    """How much one activation lowers another's loss, in nats a token."""

    mean: float
    standard_error: float

    @property
    def at_most(self) -> float:
        return self.mean + 3 * self.standard_error

    @property
    def is_proven(self) -> bool:
        return self.mean > 4 * self.standard_error


def fitting_activation(
    model: SourceModel,
    windows: Sequence[Window],
    packed: PackedFile | None = None,
    threads: int = 1,
) -> str:
    """The one that the source names, unless another plainly gives a lower loss.

    With `packed`, which was made from it, the source's weights are not read.
    """
    measure = partial(packed_losses, packed, threads) if packed else partial(measure_losses, model)
    neurons = model.config.first_neurons
    assert neurons, "only neurons have an activation"
    named, rivals = neurons.activation, _rivals(neurons)
    highest = _MOST_OF_GUESSING * np.log(model.config.vocab_size)
    for total, each in _TRIALS:
        losses = measure([named, *rivals], _beginnings(windows, total, each))
        least = _LEAST_GAIN * losses[named].mean()
        rivals = [rival for rival in rivals if _gain(losses, rival, named).at_most > least]
        if not rivals:
            return named
        best = min(rivals, key=lambda rival: losses[rival].mean())
        unbeaten = [kind for kind in (named, *rivals) if not _gain(losses, best, kind).is_proven]
        predicts = losses[best].mean() < highest
        if predicts and unbeaten == [best] and _gain(losses, best, named).mean > least:
            return best
    # The longest trial has left several in doubt, or one whose gain is too small to trust.
    if not predicts or named in unbeaten or unbeaten == [best]:
        return named
    raise ModelError(
        f"{model.source.name} names or implies the activation {named}, but its weights fit "
        f"{' or '.join(unbeaten)} better: give the right one to `hotcold prepare --activation`, "
        "and run the file that it makes"
    )


def measure_losses(
    model: SourceModel, activations: Sequence[str], windows: Sequence[Window]
) -> Losses:
    """Runs the windows under every activation in one batch, so that each weight is read once."""
    config = model.config
    states = States(config, model.outer(), [*windows] * len(activations))
    backend = _ActivationByToken(config.activation, np.repeat(activations, sum(map(len, windows))))
    for index in range(config.layers):
        layer = Layer(backend, config, index, model.weights(index))
        states.advance(layer, tokens=len(states.hidden))
        del layer  # before the next is read
    hidden = np.split(states.last, len(activations))
    return _losses(config, model.outer(), dict(zip(activations, hidden, strict=True)), windows)


def packed_losses(
    packed: PackedFile, threads: int, activations: Sequence[str], windows: Sequence[Window]
) -> Losses:
    """As `measure_losses`. Rounding was fitted to the named activation, so it favours that one."""
    config, outer, cpu = packed.config, packed.outer(), CpuBackend(threads)
    runs = {
        kind: (config if kind == config.activation else config.with_activation(kind))
        for kind in activations
    }
    states = {kind: States(config, outer, windows) for kind in activations}
    let_go = partial(drop_pages, packed.file.mapping)  # or all of the file would be resident
    for index, weights in enumerate(packed.layers()):
        if weights.experts:
            weights = replace(weights, experts=Experts(in_groups(weights.experts.each, let_go)))
        for kind, own in runs.items():
            states[kind].advance(Layer(cpu, own, index, weights))
        let_go()
    hidden = {kind: own.last for kind, own in states.items()}
    return _losses(config, outer, hidden, windows, after_slice=let_go)


def _losses(
    config: ModelConfig,
    outer: OuterWeights,
    hidden: dict[str, np.ndarray],
    windows: Sequence[Window],
    after_slice: Callable[[], None] = lambda: None,
) -> Losses:
    """From each activation's states after the last layer, at the best of _LOGIT_SCALES."""
    has_successor = np.concatenate([np.arange(len(w)) < len(w) - 1 for w in windows])
    x = np.concatenate([states[has_successor] for states in hidden.values()])
    targets = np.tile(np.concatenate([window[1:] for window in windows]), len(hidden)).astype(int)

    def of_slice(rows: slice) -> tuple[np.ndarray, np.ndarray]:
        head = sliced.head_of(config, sliced.with_head_rows(outer, rows))
        # A wrong activation may overflow. It then predicts nothing, as logits of 0 do.
        logits = head.capped(np.nan_to_num(head.scores(x), posinf=0, neginf=0))
        totals = [sliced.log_totals(logits * scale) for scale in _LOGIT_SCALES]
        return np.array(totals), sliced.target_logits(logits, targets, rows)

    totals, own = np.full((len(_LOGIT_SCALES), len(x)), -np.inf), np.zeros(len(x))
    for more, logits in in_threads(of_slice, sliced.vocabulary_slices(config, len(x))):
        totals, own = np.logaddexp(totals, more), own + logits
        after_slice()
    by_kind = np.split(totals - np.outer(_LOGIT_SCALES, own), len(hidden), axis=1)
    best = (by_scale[by_scale.mean(axis=1).argmin()] for by_scale in by_kind)
    return dict(zip(hidden, best, strict=True))


def _beginnings(windows: Sequence[Window], total: int, each: int) -> list[Window]:
    """The first `each` tokens of as many windows as give `total`."""
    beginnings = [window[:each] for window in windows]
    return beginnings[: np.searchsorted(np.cumsum([*map(len, beginnings)]), total) + 1]


def _rivals(spec: NeuronSpec) -> list[str]:
    """The two forms of GELU differ by under 0.001, so they count as one."""
    kinds = ["silu", "gelu_tanh", "relu", "relu2", *(["drelu"] if spec.gated else [])]
    named = "gelu_tanh" if spec.activation == "gelu" else spec.activation
    return [kind for kind in kinds if kind != named]


def _gain(losses: Losses, of: str, over: str) -> _Gain:
    falls = losses[over] - losses[of]
    return _Gain(float(falls.mean()), float(falls.std() / len(falls) ** 0.5))


class _ActivationByToken(ReferenceBackend):
    """Wherever the model applies the `named` activation, each token of a batch gets its own."""

    def __init__(self, named: str | None, activations: np.ndarray) -> None:
        super().__init__()
        self._named, self._activations = named, activations

    def activate(
        self, gate: np.ndarray, up: np.ndarray | None, activation: str, threshold: float = 0
    ) -> np.ndarray:
        if activation != self._named:  # the sigmoid of a gate
            return super().activate(gate, up, activation, threshold)
        values = np.empty_like(gate)
        for own in np.unique(self._activations).tolist():
            tokens = self._activations == own
            own_up = None if up is None else up[tokens]
            own_threshold = threshold if own == self._named else 0
            values[tokens] = super().activate(gate[tokens], own_up, own, own_threshold)
        return values

    def mix(
        self,
        experts: tuple[Sequence[Expert], NeuronSpec],
        x: np.ndarray,
        picks: Picks,
        cutoffs: tuple[Cutoff, Cutoff],
        sparse: np.ndarray,
        add_to: np.ndarray | None = None,
    ) -> np.ndarray:
        """An expert sees only the tokens that picked it, so it needs their activations alone."""
        out = np.zeros_like(x) if add_to is None else add_to
        for number in np.unique(picks.experts):
            tokens, places = np.nonzero(picks.experts == number)
            backend = _ActivationByToken(self._named, self._activations[tokens])
            one = Picks(picks.experts[tokens, places, None], picks.weights[tokens, places, None])
            out[tokens] += ReferenceBackend.mix(
                backend, experts, x[tokens], one, cutoffs, sparse[tokens]
            )
        return out
