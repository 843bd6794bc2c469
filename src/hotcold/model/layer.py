"""One layer on a backend: its parts, with the norms and residual sums around them."""

from typing import NamedTuple

from hotcold.config import ModelConfig
from hotcold.parts.common.batch import Batch, LayerStates
from hotcold.parts.common.experts import ExpertRunner
from hotcold.parts.common.layer import OUTPUT_SCALE
from hotcold.parts.common.operators import Array, Backend, Handle, load_norm
from hotcold.parts.common.part import LoadedPart, LoadedStreams, Loading
from hotcold.parts.common.tally import Tally
from hotcold.parts.common.weights import LayerWeights, Norm


class _Normed(NamedTuple):
    part: LoadedPart
    before: Norm | None
    after: Norm | None
    connection: str | None  # in place of both, its name in the layer's `LoadedStreams`


class Layer:
    def __init__(
        self,
        backend: Backend,
        config: ModelConfig,
        index: int,
        weights: LayerWeights,
        setting: float = 0,
        *,
        tally: Tally | None = None,
        neurons: LoadedPart | None = None,
        experts: ExpertRunner | None = None,
    ) -> None:
        """`Loading` explains the last two."""
        self.backend, self.config, self.index = backend, config, index
        self.spec = spec = config.layer_specs[index]
        self.tally = tally or Tally(of_experts=config.routed)
        loading = Loading(backend, weights, setting, config.norm_eps, self.tally, neurons, experts)
        self.parts = [part.load(loading) for part in spec.parts]

        def norm(name: str | None) -> Norm | None:
            return load_norm(backend, weights.norms[name]) if name else None

        pairs = list(zip(spec.parts, self.parts, strict=True))
        self._streams = next((p for p in self.parts if isinstance(p, LoadedStreams)), None)
        self._normed = [
            _Normed(part, None, None, s.input_norm)
            if self._streams
            else _Normed(part, norm(s.input_norm), norm(s.output_norm), None)
            for s, part in pairs
        ]
        self._with_state = next((part for s, part in pairs if s.kv or s.snapshot_bytes), None)
        self._scale = float(weights.vectors[OUTPUT_SCALE][0]) if spec.scaled else 1.0
        self.tables = list(weights.tables.values())  # of which a GPU gets the tokens' rows

    def new_state(self, capacity: int) -> Handle | None:
        return self._with_state.new_state(capacity) if self._with_state else None

    def copy_state(self, source: Handle, target: Handle, length: int) -> None:
        if self._with_state:
            self._with_state.copy_state(source, target, length)

    def run(self, hidden: Array, batch: Batch, states: LayerStates) -> None:
        """Updates hidden, (tokens, hidden_size), in place, each sequence's state, and the tally."""
        skipped = self.backend.weights_skipped
        self.compute(hidden, batch, states)
        self.tally.add_tokens(len(hidden))
        self.tally.skipped += self.backend.weights_skipped - skipped

    def compute(self, hidden: Array, batch: Batch, states: LayerStates) -> None:
        """`run` without the tally's totals, which a recorded step could not keep."""
        if self.spec.block == "serial":
            for each in self._normed:
                if self._streams and each.connection:
                    x, strengths = self._streams.read(each.connection, hidden, batch)
                    self._streams.write(each.part.run(x, x, batch, states, None), strengths, hidden)
                else:
                    self._add(each, self._input(each, hidden, batch), hidden, batch, states)
        elif self.spec.block == "parallel":
            inputs = [(each, self._norm(hidden, each.before)) for each in self._normed]
            # Backwards, since an FFN's predictor may read the residual as it was.
            for each, x in reversed(inputs):
                self._add(each, x, hidden, batch, states)
        else:
            for each in self._normed:
                self._add(each, hidden, hidden, batch, states)
                hidden[:] = self._norm(hidden, each.before)
        if self._scale != 1:
            hidden *= self._scale

    def _input(self, each: _Normed, hidden: Array, batch: Batch) -> Array:
        if each.before and (site := each.part.first_site):
            return site.normed_input(hidden, batch, each.before, self.config.norm_eps)
        return self._norm(hidden, each.before)

    def _add(
        self, each: _Normed, x: Array, hidden: Array, batch: Batch, states: LayerStates
    ) -> None:
        if each.after:
            hidden += self._norm(each.part.run(x, hidden, batch, states, None), each.after)
        else:
            each.part.run(x, hidden, batch, states, hidden)

    def _norm(self, x: Array, norm: Norm | None) -> Array:
        return self.backend.norm(x, norm, self.config.norm_eps) if norm else x
