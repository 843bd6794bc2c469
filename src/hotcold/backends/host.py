"""What the backends on the host share: NumPy's arrays, and operators made of simpler ones."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence

import numpy as np

from hotcold.errors import InputError
from hotcold.parts.common.batch import Batch
from hotcold.parts.common.operators import Array, Backend, Handle
from hotcold.parts.common.snapshots import Recur, Snapshots, is_replayable
from hotcold.parts.common.specs import NeuronSpec
from hotcold.parts.common.weights import Cutoff, Norm


def checked_kv_cache(kind: str) -> str:
    if kind not in ("f16", "q8"):
        raise InputError(f"the KV cache must be f16 or q8, not {kind!r}")
    return kind


def stream_columns(x: Array, streams: int) -> list[Array]:
    """Views of each of the streams that lie side by side."""
    width = x.shape[1] // streams
    return [x[:, first : first + width] for first in range(0, x.shape[1], width)]


def stream_norms(norm: Norm, streams: int) -> list[Norm]:
    weights = norm.weight.reshape(streams, -1)
    biases = [None] * streams if norm.bias is None else list(norm.bias.reshape(streams, -1))
    return [Norm(weight, bias) for weight, bias in zip(weights, biases, strict=True)]


class HostBackend(Backend):
    def load(self, array: np.ndarray) -> np.ndarray:
        return array

    def empty(self, shape: Sequence[int]) -> np.ndarray:
        return np.empty(shape, np.float32)

    def flags(self, count: int, value: bool) -> np.ndarray:
        return np.ones(count, bool) if value else np.zeros(count, bool)

    def where(self, condition: np.ndarray, chosen: np.ndarray, other: np.ndarray) -> np.ndarray:
        return np.where(condition, chosen, other)

    def norm_in_place(self, x: np.ndarray, norm: Norm, eps: float) -> None:
        x[:] = self.norm(x.reshape(-1, len(norm.weight)), norm, eps).reshape(x.shape)

    def norm_streams(self, x: np.ndarray, norm: Norm, streams: int, eps: float) -> np.ndarray:
        pairs = zip(np.hsplit(x, streams), stream_norms(norm, streams), strict=True)
        return np.hstack([self.norm(np.ascontiguousarray(part), own, eps) for part, own in pairs])

    def mean_of_streams(self, x: np.ndarray, streams: int) -> np.ndarray:
        """This and the next spell out their order, and run on a recording's stand-ins too."""
        first, *others = stream_columns(x, streams)
        total = self.empty(first.shape)
        total[:] = first
        for stream in others:
            total += stream
        total *= 1 / streams
        return total

    def add_to_streams(self, x: np.ndarray, strengths: np.ndarray, add_to: np.ndarray) -> None:
        for number, stream in enumerate(stream_columns(add_to, strengths.shape[1])):
            stream += x * strengths[:, number : number + 1]

    def norm_for(
        self, site: Handle, cutoff: Cutoff, sparse: np.ndarray, x: Array, norm: Norm, eps: float
    ) -> Array:
        return self.norm(x, norm, eps)

    def project_activated(
        self,
        site: Handle,
        gate_up: np.ndarray,
        spec: NeuronSpec,
        cutoff: Cutoff,
        sparse: np.ndarray,
        add_to: np.ndarray | None,
    ) -> Array:
        return self.project(site, self.activate_halves(gate_up, spec), cutoff, sparse, add_to)

    def activate_halves(self, gate_up: np.ndarray, spec: NeuronSpec) -> Array:
        return self.activate(*spec.halves(gate_up), spec.activation, spec.relu_threshold)

    def exact_dot(self, rows: Handle, x: np.ndarray) -> Array:
        return self.dot(rows, x)

    @abstractmethod
    def recur_from(
        self, kernel: Handle, x: Array, rates: Array, before: Handle | None, out: np.ndarray
    ) -> Handle:
        """Runs some tokens of one sequence, and returns a snapshot of the state after them.

        `before` is an earlier result, which stays as it is, or None at the sequence's start.
        """

    def recurrence(
        self, kernel: Handle, x: np.ndarray, rates: np.ndarray, out: np.ndarray | None = None
    ) -> Recur:
        """Over any of one sequence's tokens. A replay needs no `out`."""

        def recur(before: Handle | None, part: slice) -> Handle:
            shape = part.stop - part.start, kernel.spec.values
            target = self.empty(shape) if out is None else out[part]
            return self.recur_from(kernel, x[part], rates[part], before, target)

        return recur

    def recur(
        self,
        kernel: Handle,
        x: np.ndarray,
        rates: np.ndarray,
        batch: Batch,
        states: Iterable[Snapshots],
    ) -> np.ndarray:
        mixed = self.empty((len(x), kernel.spec.values))
        for (rows, start), state in zip(batch.spans, states, strict=True):
            count, replay = rows.stop - rows.start, None
            if is_replayable(count):  # with copies, which let the rest of the batch go
                replay = self.recurrence(kernel, x[rows].copy(), rates[rows].copy())
            recur = self.recurrence(kernel, x[rows], rates[rows], mixed[rows])
            state.advance(start, count, recur, replay)
        return mixed
