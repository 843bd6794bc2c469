"""Launches a Mamba-2 mixer's recurrence."""

from torch import Tensor

from hotcold.backends.gpu import padded_size, tiles_of
from hotcold.backends.gpu.kernels import mamba
from hotcold.backends.gpu.recurrence import GpuRecurrence
from hotcold.parts.mamba import MambaSpec

_ROWS = 16  # of a head's matrix in one program: whole heads would be too few to fill a card


class GpuMamba(GpuRecurrence[MambaSpec]):
    def run(self, x: Tensor, rates: Tensor, table: Tensor, out: Tensor | None) -> None:
        device, spec, own, tokens = self.device, self.spec, self.vectors, len(x)
        mixed = self.convolve(x, rates, table)
        device.launch(
            mamba.scan, (spec.heads, tokens, tiles_of(spec.head_dim, _ROWS)),
            mixed, rates, rates.stride(0), table, own["step_bias"], own["decay_scale"], own["skip"],
            self.states, mixed if out is None else out, tokens, float(spec.least_step),
            float(spec.most_step), SNAPSHOT=self.states.shape[1], HEADS=spec.heads,
            HEAD_DIM=spec.head_dim, GROUPS=spec.groups, STATE_SIZE=spec.state_size,
            OUTPUT=out is not None, ROWS=_ROWS, COLUMNS=padded_size(spec.state_size),
        )  # fmt: skip
        if out is not None:
            device.launch(
                mamba.gated_norm, (spec.groups, tokens),
                out, x[:, spec.channels :], x.stride(0), own["norm"], spec.norm_eps,
                GROUPS=spec.groups, SIZE=spec.values // spec.groups, BLOCK=device.tiles.vector,
            )  # fmt: skip
