"""Launches a Gated DeltaNet's recurrence."""

from torch import Tensor

from hotcold.backends.gpu import padded_size
from hotcold.backends.gpu.kernels import delta
from hotcold.backends.gpu.recurrence import GpuRecurrence
from hotcold.parts.delta import DeltaSpec


class GpuDelta(GpuRecurrence[DeltaSpec]):
    def run(self, x: Tensor, rates: Tensor, table: Tensor, out: Tensor | None) -> None:
        spec, own, mixed = self.spec, self.vectors, self.convolve(x, rates, table)
        self.device.launch(
            delta.recur, (spec.value_heads, len(x)),
            mixed, x, x.stride(0), rates, rates.stride(0), table, own["decay_bias"],
            own["decay_scale"], own["norm"], self.states, mixed if out is None else out, len(x),
            spec.norm_eps, SNAPSHOT=self.states.shape[1], KEY_HEADS=spec.key_heads,
            HEADS=spec.value_heads, KEY_DIM=spec.key_dim, VALUE_DIM=spec.value_dim,
            OUTPUT=out is not None, SIGMOID_GATES=spec.sigmoid_gates,
            KEYS=padded_size(spec.key_dim), VALUES=padded_size(spec.value_dim), num_warps=8,
        )  # fmt: skip
