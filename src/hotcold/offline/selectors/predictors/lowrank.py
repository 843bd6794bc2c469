"""Predictors in closed form: the gate's best approximation of low rank, on its real inputs."""

import numpy as np
from scipy.linalg import cholesky, eigh

from hotcold.offline.selectors.predictors.problem import Fitted, Problem, spread

_SURE = 1e3  # deviations: the score of a neuron whose gate never changes stays within float16


class LowRank:
    """One decomposition, from which a predictor of any width up to `most_width` is cut."""

    def __init__(self, problem: Problem, most_width: int) -> None:
        self._problem, spec = problem, problem.spec
        self._sample = problem.sample(problem.train)
        self.counts = problem.fires(self._sample).sum(axis=0)
        self._values = None if spec.rectified else problem.values(self._sample)

        self._mean, root = _moments(problem.train)
        gate = np.asarray(problem.weight[: spec.count], np.float32)
        self._centres = gate @ self._mean + problem.bias[: len(gate)] - spec.relu_threshold
        white = gate @ root  # the gates as functions of uncorrelated inputs
        self._variances = np.einsum("nc,nc->n", white, white) + np.float32(1e-12)
        # Each gate counts at unit variance, and for more the more often it crosses zero.
        rarer = np.minimum(self.counts, len(self._sample) - self.counts)
        scales = (((rarer + 0.5) / len(self._sample)) ** 0.25 / self._variances**0.5)[:, None]
        scales = scales.astype(np.float32)
        white *= scales
        span = (spec.width - most_width, spec.width - 1)
        energies, axes = eigh(white.T @ white, subset_by_index=span, overwrite_a=True)
        energies, mix = energies[::-1], white @ axes[:, ::-1].copy()
        self._loadings = mix / scales  # (neurons, most_width)
        # Hidden units have unit variance. They are sums of gate rows, so no inverse is needed.
        mix *= scales / np.maximum(energies, 1e-5 * energies[0] + 1e-12)
        self._first = mix.T @ gate

    def cut(self, width: int) -> Fitted:
        """Scores a ReLU neuron by how many deviations of the fit its gate lies above zero."""
        first, loadings = self._first[:width], self._loadings[:, :width]
        left = self._variances - np.einsum("nr,nr->n", loadings, loadings)
        deviations = np.sqrt(np.maximum(left, 0) + 0.01 * self._variances)  # 1% for quantizing
        bias = np.clip(self._centres / deviations, -_SURE, _SURE).astype(np.float32)
        second = loadings / deviations[:, None]
        fitted = Fitted(first, -first @ self._mean, second, bias, False, np.zeros_like(bias))
        return fitted if self._values is None else self._by_error(fitted, self._values)

    def _by_error(self, fitted: Fitted, values: np.ndarray) -> Fitted:
        """Scores a smooth neuron by the error that skipping it would cause, as a line in its
        fitted gate, and rests it at its mean over the tokens that skip it when half are skipped."""
        gates = fitted.scores(self._sample)
        resting = _resting(values, gates)
        means = gates.mean(axis=0)
        gates -= means
        squares = np.einsum("tn,tn->n", gates, gates) + np.float32(1e-6 * len(gates))
        for _ in range(2):
            errors = self._problem.errors(values, resting)
            slopes, levels = np.einsum("tn,tn->n", gates, errors) / squares, errors.mean(axis=0)
            resting = _resting(values, gates * slopes + levels)
        unit = levels.mean() + np.float32(1e-30)  # scores then average 1 in every layer
        return fitted._replace(
            second=fitted.second * (slopes / unit)[:, None],
            second_bias=((fitted.second_bias - means) * slopes + levels) / unit,
            resting=resting,
        )


def _resting(values: np.ndarray, scores: np.ndarray) -> np.ndarray:
    skipped = scores < np.median(spread(scores, 256))
    # One more token, at the neuron's usual value, serves those that are never skipped.
    sums = np.einsum("tn,tn->n", values, skipped) + np.median(spread(values, 64), axis=0)
    return np.asarray(sums / (skipped.sum(axis=0) + 1), np.float32)


def _moments(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean, and a root of the covariance, shrunk the more the fewer tokens there are."""
    tokens, width = x.shape
    mean = x.mean(axis=0, dtype=np.float64).astype(np.float32)
    covariance = np.zeros((width, width), np.float32)
    for first in range(0, tokens, 4096):
        part = x[first : first + 4096] - mean
        covariance += part.T @ part
    variances = np.diag(covariance) + 1e-4 * np.trace(covariance) / width + 1e-12
    shrink = max(0.01, width / (width + tokens))
    covariance *= (1 - shrink) / tokens
    covariance[np.diag_indices(width)] += shrink / tokens * variances
    return mean, cholesky(covariance, lower=True, overwrite_a=True)
