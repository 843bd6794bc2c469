"""The routers and experts of a GGUF file."""

import numpy as np

from hotcold.checkpoint.experts import SourceExperts, plain_router
from hotcold.checkpoint.gguf.file import GgufFile
from hotcold.checkpoint.gguf.tensors import Tensor, stack
from hotcold.formats.weights import Experts
from hotcold.layer_spec import ExpertsSpec


class RoutedBlock:
    """Making one checks the names and shapes of one layer's tensors."""

    def __init__(self, file: GgufFile, layer: str, spec: ExpertsSpec) -> None:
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

    @property
    def matrices(self) -> list[Tensor]:
        return [*self._down, *(half for halves in self._gate_up for half in halves)]

    def read(self, output_scale: float) -> Experts:
        def expert(number: int) -> tuple[np.ndarray, np.ndarray]:
            down = stack([self._down[number]])
            down *= output_scale
            return stack(self._gate_up[number]), down

        gate = plain_router(np.array(self._shared_gate[:])) if self._shared_gate else None
        router = plain_router(stack([self._router]), self._preference)
        return Experts(router, SourceExperts(self._count, expert), gate)

    def _each(self, part: str, outputs: int, inputs: int) -> list[Tensor]:
        file, name, numbers = self._file, f"{self._layer}.ffn_{part}", range(self._count)
        if any(f"{name}.{number}.weight" in file for number in numbers):  # early files of Mixtral
            return [file.tensor(f"{name}.{number}.weight", outputs, inputs) for number in numbers]
        stacked = file.tensor(f"{name}_exps.weight", self._count, outputs, inputs)
        return [stacked.take(slice(n * outputs, (n + 1) * outputs)) for n in numbers]
