"""A mixture of experts: each token runs the few that a router picks, and any shared one."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from hotcold.errors import ModelError
from hotcold.parts.common.batch import Batch
from hotcold.parts.common.experts import HostExperts
from hotcold.parts.common.neurons import ThresholdNeurons
from hotcold.parts.common.operators import Array, Handle, Picks, load_norm
from hotcold.parts.common.part import LoadedPart, Loading, Part
from hotcold.parts.common.specs import ExpertsSpec, NeuronSpec, Routing, SiteSpec, check_fields
from hotcold.parts.common.tally import Tally
from hotcold.parts.common.weights import Router

# The shared expert's gate is a router with nothing to choose from.
_GATE = Routing(experts=1, picks=1, scoring="sigmoid", renormalize=False)


@dataclass(frozen=True)
class MixtureSpec(Part):
    width: int
    experts: ExpertsSpec = field()
    shared: NeuronSpec | None = None  # an expert that every token runs as well
    shared_gate: bool = False  # whether a sigmoid of the token's input weighs that one
    preference: bool = False  # these two: whether its `Router` has them
    router_bias: bool = False
    normed_experts: bool = False  # whether the shared output and the others' sum each have a norm
    normed_output: bool = False

    kind = "mixture"
    input_norm = "ffn_norm"
    on_gpu = True

    def __post_init__(self) -> None:
        check_fields(self)
        if (latent := self.experts.expert.width) > self.width:
            raise ModelError(f"experts of width {latent} are wider than their model")
        if self.shared and self.shared.width != self.width:
            raise ModelError(f"a shared expert must have its model's width, {self.width}")

    @cached_property
    def output_norm(self) -> str | None:
        return "ffn_output_norm" if self.normed_output else None

    @cached_property
    def sites(self) -> tuple[SiteSpec, ...]:
        return (*(self.shared.sites if self.shared else ()), *self.latent_sites)

    @property
    def latent_sites(self) -> tuple[SiteSpec, ...]:
        """To and from the space of its routed experts, if that is not the residual's."""
        if (latent := self.experts.expert.width) == self.width:
            return ()
        return (
            SiteSpec("latent_in", self.width, latent, normed=True),
            SiteSpec("latent_out", latent, self.width, normed=False),
        )

    @cached_property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """A small error in a router can change the picks."""
        gate = {"shared_gate": (1, self.width)} if self.shared_gate else {}
        return {"router": (self.experts.routing.experts, self.width)} | gate

    @cached_property
    def vectors(self) -> dict[str, tuple[int, ...]]:
        present = {"router.preference": self.preference, "router.bias": self.router_bias}
        return {name: (self.experts.routing.experts,) for name in present if present[name]}

    @cached_property
    def norms(self) -> dict[str, int]:
        names = ("shared_output_norm", "experts_output_norm") if self.normed_experts else ()
        return dict.fromkeys(names, self.width)

    @cached_property
    def gpu_launches(self) -> int:
        """Each router's logits and picks, and applying the shared expert's gate and output."""
        applied = [name for name in (self.shared, self.shared_gate) if name]
        return 2 * len(self.matrices) + len(self.norms) + len(applied)

    def load(self, loading: Loading) -> "Mixture":
        return Mixture(self, loading)

    def with_activation(self, name: str) -> Self:
        experts = replace(self.experts, expert=self.experts.expert.with_activation(name))
        shared = self.shared and self.shared.with_activation(name)
        return replace(self, experts=experts, shared=shared)


class Mixture(LoadedPart):
    def __init__(self, spec: MixtureSpec, loading: Loading) -> None:
        backend, weights, setting = loading.backend, loading.weights, loading.setting
        self._backend, self._tally, self._eps = backend, loading.tally, loading.norm_eps
        router = Router(
            weights.matrices["router"],
            preference=weights.vectors.get("router.preference"),
            bias=weights.vectors.get("router.bias"),
        )
        self.router = backend.load_router(router, spec.experts.routing)
        self.routed = loading.experts or HostExperts(backend, spec.experts, weights, setting)
        self._latent = loading.sites(spec.latent_sites)
        self._shared = self._shared_gate = None
        if spec.shared:  # the profile has no place for its neurons
            self._shared = ThresholdNeurons(backend, spec.shared, weights, setting, Tally())
            self.first_site = self._shared.first_site
        if spec.shared_gate:
            self._shared_gate = backend.load_router(Router(weights.matrices["shared_gate"]), _GATE)
        self._norms = [load_norm(backend, weights.norms[name]) for name in spec.norms]

    def run(
        self,
        x: Array,
        residual: Array,
        batch: Batch,
        states: Iterable[Handle],
        add_to: Array | None,
    ) -> Array:
        picks = self._backend.route(self.router, x)
        self._tally.add_picks(picks.experts)
        if not self._shared:
            return self._mix(x, picks, batch, add_to)
        # First, since x can be the residual that the experts add to.
        shared = self._shared.run(x, residual, batch, (), None)
        if self._shared_gate:
            shared *= self._backend.route(self._shared_gate, x).weights
        out = self._mix(x, picks, batch, None if self._norms else add_to)
        if self._norms:
            pairs = zip((shared, out), self._norms, strict=True)
            shared, out = (self._backend.norm(part, norm, self._eps) for part, norm in pairs)
            if add_to is not None:
                add_to += out
                out = add_to
        out += shared
        return out

    def _mix(self, x: Array, picks: Picks, batch: Batch, add_to: Array | None) -> Array:
        if not self._latent:
            return self.routed.mix(x, picks, batch, add_to)
        inward, outward = self._latent
        mixed = self.routed.mix(inward.project(x, batch), picks, batch, None)
        return outward.project(mixed, batch, add_to)
