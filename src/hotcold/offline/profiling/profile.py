"""The profiler: what the source model feeds each site, and how often each neuron fires."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from hotcold.backends.reference import ReferenceBackend
from hotcold.backends.source import SourceBackend
from hotcold.model.layer import Layer
from hotcold.offline.profiling.layerwise import BATCH, States
from hotcold.parts.common.batch import Batch, LayerStates
from hotcold.parts.common.neurons import LoadedPredictor
from hotcold.parts.common.operators import Array, Handle, Picks
from hotcold.parts.common.part import LoadedPart
from hotcold.parts.common.specs import NeuronSpec
from hotcold.parts.common.tally import Tally
from hotcold.parts.common.weights import SETTINGS, Cutoff, LayerWeights, Predictor, Site
from hotcold.rows.plain import blocks, column_squares
from hotcold.sources.protocol import SourceModel
from hotcold.system.workers import in_threads

RESIDUAL = "residual"  # before the FFN's norm: recorded like a site's input
ROUTED = ("routed inputs", "picks", "weights of picks")  # what experts meet, recorded likewise
_SCORED_TOKENS = 400  # at least: enough for a quantile over all channels
ROUTED_BATCH = 4096  # tokens

StandIn = Callable[[str, np.ndarray], np.ndarray]  # a site's outputs, from its name and inputs


@dataclass(frozen=True)
class Recording:
    """One layer's pass over some windows."""

    inputs: dict[str, np.ndarray]  # (tokens, channels), by site
    counts: np.ndarray  # (ffn_units,): the tokens that fired each neuron, or picked each expert
    windows: np.ndarray  # (tokens,): the window that each is in
    # (tokens,) bool: all but a sequence's first token, which has huge activations. Its rows need
    # the most bits, but it is never generated, so it has no say in the selectors.
    later: np.ndarray


@dataclass(frozen=True)
class SiteProfile:
    centre: np.ndarray  # (inputs,): see `centres`
    norms: np.ndarray  # (inputs,): the length of each channel's row
    importance: np.ndarray  # (inputs,): mean((x - centre)^2) * norm^2


class Recorder(SourceBackend):
    """A backend that keeps a copy of what meets each of the `wanted` sites."""

    def __init__(
        self, source: LayerWeights, wanted: Collection[str], tokens: int, stand_in: StandIn | None
    ) -> None:
        super().__init__()
        self._names = {site: name for name, site in source.sites.items()}
        self._tokens, self._kept, self._stand_in = tokens, dict.fromkeys(wanted, 0), stand_in
        self.inputs: dict[str, np.ndarray] = {}  # (tokens, channels), for those that were reached

    def outputs(self, site: Site, x: np.ndarray) -> np.ndarray:
        self.keep(name := self._names[site], x)
        return self._stand_in(name, x) if self._stand_in else super().outputs(site, x)

    def mix(self, experts: Handle, x: np.ndarray, picks: Picks, *args: Any, **kwargs: Any) -> Any:
        for name, values in zip(ROUTED, (x, picks.experts, picks.weights), strict=True):
            self.keep(name, values)
        return super().mix(experts, x, picks, *args, **kwargs)

    def keep(self, name: str, x: np.ndarray) -> None:
        if (first := self._kept.get(name)) is None:
            return
        if not first:
            self.inputs[name] = np.empty((self._tokens, x.shape[1]), x.dtype)
        self.inputs[name][first : first + len(x)] = x
        self._kept[name] += len(x)


@dataclass
class _PredictedFfn(LoadedPart):
    """The source's FFN in a model with predictors. It records the residual, which some of them
    read, and applies the `mask` that the model was trained with, if any."""

    recorder: Recorder
    spec: NeuronSpec
    source: LayerWeights
    mask: Predictor | None
    tally: Tally

    def run(
        self, x: Array, residual: Array, batch: Batch, states: LayerStates, add_to: Array | None
    ) -> Array:
        ops, spec, sites = self.recorder, self.spec, self.source.sites
        ops.keep(RESIDUAL, residual)
        gate_up = ops.project(sites["gate_up"], x, Cutoff(0), batch.sparse)
        self.tally.add_firings(spec, *spec.halves(gate_up))
        values = ops.activate_halves(gate_up, spec)
        if self.mask:
            mask = LoadedPredictor(ReferenceBackend(), self.mask, float(SETTINGS[1]))
            values[mask.rules_out(x, residual, batch.sparse)] = 0
        return ops.project(sites["down"], values, Cutoff(0), batch.sparse, add_to)


def record(
    model: SourceModel,
    index: int,
    source: LayerWeights,
    states: States,
    wanted: Collection[str],
    stand_in: StandIn | None = None,
) -> Recording:
    """Advances `states` through the layer, keeping the inputs that are `wanted`.

    A `stand_in` runs all sites but the experts', and meets all tokens at once.
    """
    config, tokens, runner = model.config, len(states.hidden), None
    recorder = Recorder(source, wanted, tokens, stand_in)
    tally, neurons = Tally(of_experts=config.routed), config.layer_specs[index].neurons
    tally.count_firings(True, config.ffn_units)
    if neurons and (config.masked or RESIDUAL in wanted):
        mask = model.predictor(index) if config.masked else None
        runner = _PredictedFfn(recorder, neurons, source, mask, tally)
    layer = Layer(recorder, config, index, source, tally=tally, neurons=runner)
    # Every batch reads the source's experts again, so it is larger for them.
    batch = ROUTED_BATCH if source.experts else BATCH
    states.advance(layer, tokens=tokens if stand_in else batch)
    windows = np.repeat(np.arange(len(states.windows)), np.diff(states.offsets))
    counts = tally.firings.astype(np.float32)
    return Recording(recorder.inputs, counts, windows, states.positions > 0)


def profile_site(site: Site, x: np.ndarray, centre: np.ndarray | None = None) -> SiteProfile:
    middle = centres(x) if centre is None else centre
    norms = np.sqrt(column_squares(site.rows.decode().T)).astype(np.float32)
    parts = in_threads(lambda part: column_squares(x[part] - middle), blocks(*x.shape))
    squares = sum(parts, np.zeros(len(middle)))
    return SiteProfile(middle, norms, (squares / len(x)).astype(np.float32) * norms**2)


def sorted_scores(profile: SiteProfile, x: np.ndarray, later: np.ndarray) -> np.ndarray:
    """A sample of abs(x - centre) * norm, from the flagged tokens."""
    tokens = np.flatnonzero(later)
    scores = x[tokens[:: max(1, len(tokens) // _SCORED_TOKENS)]]
    scores -= profile.centre
    np.abs(scores, out=scores)
    scores *= profile.norms
    scores.ravel().sort()
    return np.asarray(scores.ravel())


def centres(x: np.ndarray, rectified: bool = False, step: int = 64) -> np.ndarray:
    """Each channel's median, or zero after a ReLU: a neuron that does not fire then adds nothing,
    and its row goes unread at no loss, even if it fires for most tokens."""
    if rectified:
        return np.zeros(x.shape[1], np.float32)

    def medians(first: int) -> np.ndarray:
        """Sorting narrow transposed strips is several times faster than np.median down columns."""
        strip = x[:, first : first + step].copy().T.copy()
        strip.sort()
        return strip[:, len(x) // 2].copy()

    return np.concatenate(list(in_threads(medians, range(0, x.shape[1], step))))
