"""A model's weights as plain arrays, the same for every family and backend."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hotcold.parts.common.specs import SiteSpec
from hotcold.rows.base import Rows
from hotcold.rows.plain import Plain

# One setting turns every selector of a model up or down, and each stores a threshold for these
# values of it. 0 turns them off. With input thresholds alone, it is the share of weights skipped.
SETTINGS = np.linspace(0, 0.9, 91)

# Takes the numbers of the experts that a step needs. Yields them, ready for the kernels and by
# number, in groups as they come to be in RAM.
Fetch = Callable[[np.ndarray], Iterator[dict[int, Any]]]


class Cutoff(NamedTuple):
    """Which of a site's rows a token skips."""

    threshold: float
    limit: float = 1  # a token that would skip more than this share of the rows skips none
    fine: float = 0  # below this, the CPU reads only the high 4 bits of a row


class Norm(NamedTuple):
    """LayerNorm if it has a bias, and otherwise RMSNorm."""

    weight: np.ndarray
    bias: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Site:
    """A matrix with one row per input channel, and what decides which rows a token reads.

    The output is `bias + sum((x[order] - centre) * rows)`, over the rows for which
    `abs(x[order] - centre) * norms` reaches the threshold.
    """

    rows: Rows
    order: np.ndarray  # (rows,) int32: the input channel of each row
    centre: np.ndarray  # (rows,)
    norms: np.ndarray  # (rows,)
    bias: np.ndarray  # (outputs,), with the centre's product folded in
    thresholds: np.ndarray  # one for each of SETTINGS
    # (2, SETTINGS): `Cutoff.fine`, and the share of the refined rows that reach it. None: all do.
    fine: np.ndarray | None = None
    shares: np.ndarray | None = None  # of the rows, skipped at each of SETTINGS, if not as usual

    def cutoff(self, setting: float) -> Cutoff:
        fine, _ = self.fine_at(setting)
        return Cutoff(float(np.interp(setting, SETTINGS, self.thresholds)), fine=fine)

    def share_at(self, setting: float) -> float | None:
        return None if self.shares is None else float(np.interp(setting, SETTINGS, self.shares))

    def fine_at(self, setting: float) -> tuple[float, float]:
        if self.fine is None:
            return 0, 1
        threshold, share = (float(np.interp(setting, SETTINGS, row)) for row in self.fine)
        return threshold, share

    @classmethod
    def of(cls, rows: Rows, bias: np.ndarray | None = None) -> "Site":
        """The rows as they are, with no threshold."""
        return cls(
            rows,
            order=np.arange(rows.count, dtype=np.int32),
            centre=np.zeros(rows.count, np.float32),
            norms=np.ones(rows.count, np.float32),
            bias=np.zeros(rows.length, np.float32) if bias is None else bias,
            thresholds=np.zeros(len(SETTINGS), np.float32),
        )

    @classmethod
    def unquantized(cls, weight: np.ndarray, bias: np.ndarray | None = None) -> "Site":
        """A checkpoint's (outputs, inputs) matrix."""
        return cls.of(Plain(weight.T), bias)


@dataclass(frozen=True, eq=False)
class Predictor:
    """A neuron is active when its score, `second(first(x))`, reaches the threshold."""

    first: Site  # model width -> predictor width
    second: Site  # predictor width -> neurons
    relu: bool  # between the two
    normed: bool  # whether x is the FFN's own input, or the residual before its norm
    thresholds: np.ndarray  # one for each of SETTINGS

    @property
    def width(self) -> int:
        return self.first.rows.length

    @property
    def nbytes(self) -> int:
        return self.first.rows.nbytes + self.second.rows.nbytes


class Projection(NamedTuple):
    """A matrix with one row per neuron, and a bias for each."""

    rows: Rows
    bias: np.ndarray


@dataclass(frozen=True, eq=False)
class HotRows:
    """Second copies, in f16, of the hottest neurons' rows. The GPU uses them where it can."""

    neurons: np.ndarray  # (rows,) int32, in rising order: whose each row is
    gate: Rows
    up: Rows | None
    down: Rows


@dataclass(frozen=True, eq=False)
class Neurons:
    """The first half of an FFN, stored by neuron. The `down` site's centre stands in for the
    value of a neuron that is skipped, and its rows are in the neurons' order."""

    gate: Projection  # what the activation applies to
    up: Projection | None  # what then multiplies it, in a gated FFN
    predictor: Predictor | None  # without one, every gate is computed
    hot: HotRows | None = None


class Router(NamedTuple):
    rows: Rows  # one an expert
    preference: np.ndarray | None = None  # (experts,): added to scores to pick, but not to weigh
    bias: np.ndarray | None = None  # (experts,): of the logits


class Expert(NamedTuple):
    gate_up: Site
    down: Site


class LazyExperts(Sequence[Expert]):
    """Makes an expert whenever it is indexed, and keeps none."""

    def __init__(self, count: int, read: Callable[[int], Expert]) -> None:
        self._count, self._read = count, read

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Expert:  # type: ignore[override]  # it takes no slice
        return self._read(range(self._count)[index])


class DiskExperts(LazyExperts):
    """A layer's experts when only some are in RAM. Indexing reads one into memory of its own."""

    def __init__(
        self,
        count: int,
        read: Callable[[int], Expert],
        fetch: Fetch,
        count_elsewhere: Callable[[np.ndarray], None] = lambda picks: None,
    ) -> None:
        """`count_elsewhere` is told of the picks that `fetch` is not asked for."""
        super().__init__(count, read)
        self.fetch, self.count_elsewhere = fetch, count_elsewhere


@dataclass(frozen=True, eq=False)
class Experts:
    """A layer's routed experts. They have one mix of row formats, and share their thresholds: a
    row is read if its score times the router's weight for the expert reaches them."""

    each: Sequence[Expert]  # a checkpoint's are read one at a time, whenever they are indexed
    stored: Sequence[Expert] | None = None  # a checkpoint's, in its own rows, if we can run those

    def cutoffs(self, setting: float) -> tuple[Cutoff, Cutoff]:
        """Of gate_up and of down, for an expert of weight 1."""
        gate_up, down = self.each[0]
        return gate_up.cutoff(setting), down.cutoff(setting)


@dataclass(frozen=True, eq=False, kw_only=True)
class LayerWeights:
    """The mappings have the names and shapes of its `LayerSpec`."""

    sites: Mapping[str, Site]  # without gate_up, if `neurons` takes its place
    norms: Mapping[str, Norm]
    vectors: Mapping[str, np.ndarray] = field(default_factory=dict)
    matrices: Mapping[str, Rows] = field(default_factory=dict)
    tables: Mapping[str, Rows] = field(default_factory=dict)
    ngrams: Rows | None = None
    neurons: Neurons | None = None
    experts: Experts | None = None
    # The profile, (ffn_units,) float32: how often each neuron fired, or each expert was picked.
    counts: np.ndarray | None = None

    def cutoff(self, spec: SiteSpec, setting: float) -> Cutoff:
        site = self.sites[spec.name]
        if not spec.normed:
            return site.cutoff(setting)
        # A few tokens, which others use as attention sinks, have one huge channel. The norm then
        # shrinks all the rest below the threshold, and skipping them would ruin later tokens too.
        usual = site.share_at(setting) or setting
        return site.cutoff(setting)._replace(limit=1 - (1 - usual) / 5)


class Directions(NamedTuple):
    """The main directions of what meets the head, along which its logits are kept exactly.

    With `a = x @ amounts.T`, the logits are `a @ logits + (x - a @ vectors) @ head.T`.
    """

    amounts: Rows  # (rank, width)
    vectors: Rows  # (rank, width)
    logits: Rows  # (rank, vocabulary): the unquantized head's, for each of the vectors


@dataclass(frozen=True, eq=False)
class OuterWeights:
    """What lies before and after the layers. The embedding and the head have a row per token."""

    embedding: Rows
    final_norm: Norm | None  # a post-norm model has none
    head: Rows  # the embedding itself when they are tied
    positions: Rows | None = None  # learned positions, a row for each, added to the embedding
    directions: Directions | None = None

    def place(
        self, rows: np.ndarray, positions: ArrayLike, scale: float, streams: int
    ) -> np.ndarray:
        """From the tokens' rows of the embedding, which it overwrites, to their hidden states."""
        if scale != 1:
            rows *= np.float32(scale)
        if self.positions is not None:
            rows += self.positions.decode(np.asarray(positions))
        return np.tile(rows, streams) if streams > 1 else rows
