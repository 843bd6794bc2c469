"""The paper's predictor: an MLP with one hidden layer, trained from the closed form."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch.nn.functional import linear

from hotcold.offline.selectors.predictors.judge import Judge, Verdict
from hotcold.offline.selectors.predictors.problem import Fitted, Problem

_BATCH = 256  # tokens
_EPOCHS = 4
_LEAST_STEPS, _MOST_STEPS = 100, 1000
_CHECKS = 4  # times that training stops to be judged
_RATE = 0.06  # of a matrix's RMS
_LIFT = 2.0  # deviations: hidden units start above zero, so the MLP starts as the closed form
_PROBIT = 1.7  # logits to a deviation
_MISS = 8  # a missed firing costs as much as this many neurons selected in vain
_FINE = 8  # a stake is stored in eighths, as a byte


@contextmanager
def torch_threads(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class Trainer:
    """Trains one layer's predictors. Tokens stay on the host; only a batch goes to the GPU."""

    def __init__(self, problem: Problem, start: Fitted, judge: Judge) -> None:
        self._problem, self._judge = problem, judge
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        sample = np.asarray(problem.sample(problem.train), np.float32)
        self._mean, deviations = sample.mean(axis=0), sample.std(axis=0)
        self._deviations = deviations + np.float32(0.01 * deviations.mean() + 1e-12)

        # What skipping each neuron on each token costs, in units of what selecting one does.
        unit = 1 / _MISS
        if not problem.spec.rectified:
            worth = problem.worth(sample, start.resting)
            unit = float(np.mean(worth**0.5)) ** 2 + 1e-30  # that of a score of 1
        self._stakes = np.empty((len(problem.train), problem.spec.count), np.uint8)
        for first in range(0, len(problem.train), 1024):
            worth = problem.worth(problem.train[first : first + 1024], start.resting)
            stakes = worth * np.float32(_FINE / unit) + 0.5
            self._stakes[first : first + 1024] = np.minimum(stakes, 255, out=stakes)

    def train(self, start: Fitted) -> tuple[Fitted, Verdict]:
        """The best that training passes through, on held-out tokens. It may be `start` itself."""
        best = start, self._judge(start)
        tokens, rectified = len(self._stakes), self._problem.spec.rectified
        steps = min(max(_EPOCHS * tokens // _BATCH, _LEAST_STEPS), _MOST_STEPS)
        steps -= steps % _CHECKS
        tensors, rates = self._begin(start)
        first, first_bias, second, second_bias = tensors
        optimizer = torch.optim.Adam([{"params": [tensor]} for tensor in tensors], fused=True)
        rng = np.random.default_rng(0)
        order = np.concatenate(
            [rng.permutation(tokens) for _ in range(steps * _BATCH // tokens + 1)]
        )

        for step in range(steps):
            batch = order[step * _BATCH : (step + 1) * _BATCH]
            x = self._tensor((self._problem.train[batch] - self._mean) / self._deviations)
            stakes = torch.from_numpy(self._stakes[batch]).to(self._device).float().div_(_FINE)
            with torch.enable_grad():
                logits = linear(linear(x, first, first_bias).relu() - _LIFT, second, second_bias)
            # The gradient of the cross-entropy, with a neuron skipped costing its stake and one
            # selected costing 1. Selecting a ReLU neuron that fires costs nothing.
            chance = logits.detach().sigmoid()
            costs = stakes.clamp(min=1) if rectified else stakes + 1
            optimizer.zero_grad()
            torch.autograd.backward(logits, chance.mul_(costs).sub_(stakes))
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * min((step + 1) / 20, 1 - step / steps)
            optimizer.step()

            if (step + 1) % (steps // _CHECKS) == 0:
                fitted = self._export(tensors, start.resting)
                verdict = self._judge(fitted)
                if verdict.selected < best[1].selected:
                    best = fitted, verdict
        return best

    def _begin(self, start: Fitted) -> tuple[list[torch.Tensor], list[float]]:
        """The closed form as logits of standardized inputs, and each tensor's learning rate."""
        # A smooth neuron's logit is the log of its score squared, here as the tangent at 1.
        gain, offset = (_PROBIT, np.log(_MISS)) if self._problem.spec.rectified else (2, -2)
        first, second = start.first * self._deviations, gain * start.second
        first_bias = start.first_bias + start.first @ self._mean + _LIFT
        arrays = (first, first_bias, second, gain * start.second_bias + offset)
        # Adam moves all of a row's weights at once, so longer rows need shorter steps.
        rates = [
            float(first.std()) * min(1, 512 / first.shape[1]) ** 0.5,
            1,
            float(second.std()) * min(1, 128 / second.shape[1]) ** 0.5,
            1,
        ]
        return [self._tensor(a).requires_grad_() for a in arrays], [_RATE * r for r in rates]

    def _export(self, tensors: list[torch.Tensor], resting: np.ndarray) -> Fitted:
        first, first_bias, second, bias = (tensor.detach().cpu().numpy() for tensor in tensors)
        first = first / self._deviations
        first_bias, bias = first_bias - first @ self._mean, bias - _LIFT * second.sum(axis=1)
        return Fitted(first, first_bias, second.copy(), bias, True, resting)

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.array(array, np.float32)).to(self._device)
