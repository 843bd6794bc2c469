"""The routers and experts of a GGUF file."""

from collections.abc import Sequence

import numpy as np

from hotcold.rows.plain import Plain
from hotcold.sources.experts import (
    BiasedMatrix,
    SourceExperts,
    biased_experts,
    plain_router,
    with_scales,
)
from hotcold.sources.flat import Experts, ExpertsSpec
from hotcold.sources.gguf.architectures import Architecture
from hotcold.sources.gguf.file import GgufFile
from hotcold.sources.gguf.tensors import Tensor, stack, stack_kept


class RoutedBlock:
    """Making one checks the names and shapes of one layer's tensors."""

    def __init__(self, file: GgufFile, layer: str, spec: ExpertsSpec, kind: Architecture) -> None:
        self._file, self._layer, self._count = file, layer, spec.routing.experts
        width, neurons = spec.expert.width, spec.expert.neurons
        self._router = file.tensor(f"{layer}.ffn_gate_inp.weight", self._count, width)
        self._preference = None
        if spec.routing.scoring == "sigmoid":
            self._preference = file.tensor(f"{layer}.exp_probs_b.bias", self._count).vector()
        self._shared_gate = None
        if spec.shared_gate:
            name = f"{layer}.ffn_gate_inp_shexp.weight"  # a vector, or a matrix of one row
            self._shared_gate = file.tensor(name, *[1] * (file.dimensions(name) - 1), width)
        if f"{layer}.ffn_gate_up_exps.weight" in file:
            halves = [self._each("gate_up", 2 * neurons, width)]
        else:
            halves = [self._each(half, neurons, width) for half in ("gate", "up")]
        self._gate_up = list(zip(*halves, strict=True))
        self._down = self._each("down", width, neurons)
        self._biases: list[Tensor] = []
        self._scales: list[np.ndarray] = []
        if kind.sinks:
            shapes: dict[str, tuple[int, ...]] = {"gate_inp": (), "down_exps": (width,)}
            fused = len(halves) == 1
            for half in ("gate_up",) if fused else ("gate", "up"):
                shapes[f"{half}_exps"] = ((1 + fused) * neurons,)
            self._biases = [
                file.tensor(f"{layer}.ffn_{name}.bias", self._count, *shape)
                for name, shape in shapes.items()
            ]
        if kind.gemma4:
            sizes = {"ffn_gate_inp.scale": width, "pre_ffw_norm_2.weight": width}
            sizes["ffn_down_exps.scale"] = self._count
            self._scales = [file.tensor(f"{layer}.{n}", size).vector() for n, size in sizes.items()]

    @property
    def is_kept(self) -> bool:
        """Whether its experts run in the type that they have."""
        return bool(self._biases) and {matrix.kind.name for matrix in self.matrices} == {"MXFP4"}

    @property
    def matrices(self) -> list[Tensor]:
        return [*self._down, *(half for halves in self._gate_up for half in halves)]

    def read(self, output_scale: float) -> Experts:
        if self._biases:
            return self._biased()

        def expert(number: int) -> tuple[np.ndarray, np.ndarray]:
            down = stack([self._down[number]])
            down *= output_scale
            return stack(self._gate_up[number]), down

        gate = plain_router(np.array(self._shared_gate[:])) if self._shared_gate else None
        router = plain_router(stack([self._router]), self._preference)
        experts = Experts(router, SourceExperts(self._count, expert), gate)
        return with_scales(experts, *self._scales) if self._scales else experts

    def _biased(self) -> Experts:
        of_router, of_down, *of_halves = self._biases
        is_kept = self.is_kept

        def site(parts: Sequence[Tensor], biases: Sequence[Tensor], number: int) -> BiasedMatrix:
            matrix = stack_kept(parts) if is_kept else Plain(stack(parts))
            return matrix, np.concatenate([bias[number : number + 1][0] for bias in biases])

        return biased_experts(
            plain_router(stack([self._router]), bias=of_router.vector()),
            lambda number: site(self._gate_up[number], of_halves, number),
            lambda number: site([self._down[number]], [of_down], number),
            is_kept=is_kept,
        )

    def _each(self, part: str, outputs: int, inputs: int) -> list[Tensor]:
        file, name, numbers = self._file, f"{self._layer}.ffn_{part}", range(self._count)
        if any(f"{name}.{number}.weight" in file for number in numbers):  # early files of Mixtral
            return [file.tensor(f"{name}.{number}.weight", outputs, inputs) for number in numbers]
        stacked = file.tensor(f"{name}_exps.weight", self._count, outputs, inputs)
        return [stacked.take(slice(n * outputs, (n + 1) * outputs)) for n in numbers]
