"""A low-rank stand-in for the low 4 bits of the head, so that a token need not read them all."""

import numpy as np

from hotcold.backends.cpu import CpuBackend
from hotcold.parts.common.weights import OuterWeights, Sketch
from hotcold.rows.encode import exact_rows

_RANK = 16
_LEAST_TOKENS = 8192  # in a vocabulary: below this, nearly all would be rescored


def fit_sketch(
    cpu: CpuBackend, outer: OuterWeights, eps: float, hidden: np.ndarray
) -> Sketch | None:
    """`hidden`, (tokens, width), comes from the last layer. A few directions hold most of its
    energy, and so cause most of the error of a 4-bit head."""
    head = outer.head
    if head.count < _LEAST_TOKENS or not head.has_planes or head.column_scales is None:
        return None
    x = cpu.norm(hidden, outer.final_norm, eps) if outer.final_norm else hidden
    if not np.isfinite(x).all():
        return None  # the logits will say so
    sizes = np.abs(head.column_scales[: head.length])  # of each column's rounding error
    weighted = x * sizes
    # From any start, a few products converge on the leading directions.
    basis = np.random.default_rng(0).standard_normal((head.length, _RANK), np.float32)
    for _ in range(8):
        basis = np.linalg.qr(weighted.T @ (weighted @ basis)).Q
    directions = np.divide(basis.T, sizes, out=np.zeros(basis.T.shape, np.float32), where=sizes > 0)
    _, low = head.planes()
    return Sketch(exact_rows(basis.T * sizes), exact_rows(cpu.dot(cpu.load_rows(low), directions)))
