"""One layer: a mixer and an FFN, with the norms and residual sums around them."""

from collections.abc import Iterable
from dataclasses import replace

from hotcold.backends.cpu import CpuBackend, FusedLayer
from hotcold.backends.protocol import Array, Backend, Handle, load_norm
from hotcold.config import ModelConfig
from hotcold.formats.weights import OUTPUT_NORMS, LayerWeights, Norm
from hotcold.layer_spec import AttentionSpec, DeltaSpec, ExpertsSpec
from hotcold.model.batch import Batch
from hotcold.model.ffns import Ffn
from hotcold.model.ffns.experts import ExpertFfn, RoutedExperts
from hotcold.model.ffns.neuron import NeuronFfn
from hotcold.model.ffns.threshold import ThresholdFfn
from hotcold.model.layer_input import LayerInput
from hotcold.model.mixers import Mixer
from hotcold.model.mixers.attention import Attention
from hotcold.model.mixers.delta import DeltaNet
from hotcold.model.tally import Tally


class Layer:
    def __init__(
        self,
        backend: Backend,
        config: ModelConfig,
        index: int,
        weights: LayerWeights,
        setting: float = 0,
        ffn: Ffn | None = None,
    ) -> None:
        """`ffn` takes the place of the one that the weights imply, as when devices share it."""
        self.backend, self.config, self.spec = backend, config, config.layer(index)
        self.index = index
        if weights.sinks is not None and isinstance(mixer := self.spec.mixer, AttentionSpec):
            self.spec = replace(
                self.spec, mixer=replace(mixer, sinks=tuple(weights.sinks.tolist()))
            )
        self.tally = Tally(of_experts=config.mixture is not None)
        self.norms = [load_norm(backend, n) for n in (weights.attention_norm, weights.ffn_norm)]
        after = (weights.more_norms.get(name) for name in OUTPUT_NORMS)
        self._after_mixer, self._after_ffn = (n and load_norm(backend, n) for n in after)
        self.mixer = self._load_mixer(weights, setting)
        self.ffn = ffn or self._load_ffn(weights, setting)
        own, scale = weights.layer_input, weights.output_scale
        self.input = LayerInput(backend, config, own) if own else None
        self._output_scale = 1.0 if scale is None else float(scale[0])
        self.fused = self._fuse()

    def run(self, hidden: Array, batch: Batch, states: Iterable[Handle]) -> None:
        """Updates hidden, (tokens, width), in place, and the state of each sequence."""
        self.tally.tokens += len(hidden)
        norm, eps, block = self.backend.norm, self.config.norm_eps, self.config.block
        first, second = self.norms
        skipped = self.backend.weights_skipped
        if block == "serial":
            self._mix(self.normed(hidden, first, self.mixer, batch), batch, states, hidden)
            self._feed(self.normed(hidden, second, self.ffn, batch), batch, hidden)
        elif block == "parallel":
            x = norm(hidden, first, eps)
            self._feed(norm(hidden, second, eps), batch, hidden)
            self._mix(x, batch, states, hidden)
        else:
            self._mix(hidden, batch, states, hidden)
            hidden[:] = norm(hidden, first, eps)
            self._feed(hidden, batch, hidden)
            hidden[:] = norm(hidden, second, eps)
        if self.input:
            self.input.run(hidden, batch)
        if self._output_scale != 1:
            hidden *= self._output_scale
        self.tally.skipped += self.backend.weights_skipped - skipped

    def normed(self, hidden: Array, norm: Norm, part: Mixer | Ffn, batch: Batch) -> Array:
        """The input of one of its parts. A GPU does some of that part's work along with it."""
        return self.backend.norm(hidden, norm, self.config.norm_eps)

    def fused_for(self, tokens: int) -> FusedLayer | None:
        """What can take the place of `run` for a few tokens of one sequence, with the same bits."""
        # A fused layer shows no neuron's firing, and the experts of only one token.
        if self.tally.counting and not (tokens == 1 and isinstance(self.ffn, ExpertFfn)):
            return None
        return self.fused

    def count_fused(self, tokens: int, skipped: int) -> None:
        """Adds a fused run to the tally."""
        self.tally.tokens += tokens
        self.tally.skipped += skipped
        if self.tally.counting and isinstance(self.ffn, ExpertFfn):
            self.tally.add_picks(self.ffn.fused_picks)

    def _load_mixer(self, weights: LayerWeights, setting: float) -> Mixer:
        spec = self.spec.mixer
        if isinstance(spec, DeltaSpec):
            return DeltaNet(self.backend, spec, weights, setting)
        return Attention(self.backend, spec, weights, setting)

    def _load_ffn(self, weights: LayerWeights, setting: float) -> Ffn:
        spec = self.spec.ffn
        if isinstance(spec, ExpertsSpec):
            return ExpertFfn(self.backend, spec, weights, setting, self.tally, self.config.norm_eps)
        kind = NeuronFfn if weights.neurons else ThresholdFfn
        return kind(self.backend, spec, weights, setting, self.tally)

    def _mix(self, x: Array, batch: Batch, states: Iterable[Handle], hidden: Array) -> None:
        x = self.mixer.run(x, batch, states, None if self._after_mixer else hidden)
        if self._after_mixer:
            hidden += self.backend.norm(x, self._after_mixer, self.config.norm_eps)

    def _feed(self, x: Array, batch: Batch, hidden: Array) -> None:
        x = self.ffn.run(x, hidden, batch, None if self._after_ffn else hidden)
        if self._after_ffn:
            hidden += self.backend.norm(x, self._after_ffn, self.config.norm_eps)

    def _fuse(self) -> FusedLayer | None:
        """The usual kinds of layer, as the CPU's `decode` takes them."""
        cpu, mixer, ffn = self.backend, self.mixer, self.ffn
        if not isinstance(cpu, CpuBackend) or self.config.block != "serial":
            return None
        if self._after_mixer or self._after_ffn or self.input or self._output_scale != 1:
            return None
        if not isinstance(mixer, Attention) or not mixer.spec.plain_qkv:
            return None
        norms, eps = [*self.norms, *mixer.head_norms], self.config.norm_eps
        if isinstance(ffn, ThresholdFfn):
            sites, cutoffs = mixer.sites + ffn.sites, mixer.cutoffs + ffn.cutoffs
            return cpu.fuse(self.spec, norms, eps, sites, cutoffs)
        if not isinstance(ffn, ExpertFfn) or ffn.shared:
            return None
        if not isinstance(routed := ffn.routed, RoutedExperts) or routed.on_disk:
            return None
        experts = ffn.router, routed.experts, ffn.fused_picks
        return cpu.fuse(
            self.spec, norms, eps, mixer.sites, [*mixer.cutoffs, *routed.cutoffs], *experts
        )
