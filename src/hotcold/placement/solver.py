"""The paper's integer program, over groups g of neurons in layers l. An expert is such a group.

    maximise   sum of impact[g] * on_gpu[g]
    such that  sum of size[g] * on_gpu[g] + sum of fixed[l] * used[l] <= capacity
               least[l] * used[l] <= neurons of layer l on the GPU <= width[l] * used[l]

The second constraint gives the GPU either nothing of a layer or enough to pay for a
synchronisation.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

GROUP = 64  # neurons
TIME_LIMIT = 10.0  # seconds
GAP = 1e-3  # the search ends once it can save no more than this share of the CPU's work
MARGIN = 12  # groups on each side of a layer's boundary that keep variables of their own


class Groups(NamedTuple):
    """One layer's neurons."""

    impact: np.ndarray  # (groups,)
    size: np.ndarray  # (groups,) int64: bytes
    neurons: np.ndarray  # (groups,) int64
    least: int  # neurons
    fixed: int  # bytes that any share of the layer costs beside its groups


def group_neurons(impact: np.ndarray) -> np.ndarray:
    """Each neuron's group. Neurons of similar impact share one, and group 0 is the hottest."""
    group = np.empty(len(impact), np.int32)
    group[np.argsort(-impact, kind="stable")] = np.arange(len(impact)) // GROUP
    return group


def least_neurons(width: int, size: float, cpu: float, gpu: float, sync: float) -> int:
    """How many neurons of `size` bytes save `sync` seconds, at these bytes a second.

    Never more than the layer has, since a layer wholly on the GPU needs no synchronisation.
    """
    saved = size / cpu - size / gpu
    return math.ceil(min(width, sync / saved)) if saved > 0 else width


def solve(
    layers: Sequence[Groups], capacity: int, time_limit: float = TIME_LIMIT
) -> list[np.ndarray]:
    """For each layer, which groups go on the GPU: the best feasible answer found in the time."""
    first = greedy(layers, capacity)
    if _all_alike(layers):
        return first
    variables, merged = zip(*map(_merge_far_groups, layers, first), strict=True)
    total, reached = sum(layer.impact.sum() for layer in layers), total_impact(layers, first)
    gap = GAP * max(0, total - reached) / (_upper_bound(layers, capacity) or 1)
    found = _search(merged, capacity, time_limit, gap)
    if found and feasible(merged, capacity, found) and total_impact(merged, found) > reached:
        return [on[variable] for on, variable in zip(found, variables, strict=True)]
    return first


def total_impact(layers: Sequence[Groups], answer: Sequence[np.ndarray]) -> float:
    return sum(float(layer.impact[on].sum()) for layer, on in zip(layers, answer, strict=True))


def total_size(layers: Sequence[Groups], answer: Sequence[np.ndarray]) -> int:
    pairs = zip(layers, answer, strict=True)
    return sum(int(layer.size[on].sum()) + layer.fixed for layer, on in pairs if on.any())


def feasible(layers: Sequence[Groups], capacity: int, answer: Sequence[np.ndarray]) -> bool:
    """In whole numbers, where the search allows itself a tolerance."""
    pairs = zip(layers, answer, strict=True)
    worthwhile = all(layer.neurons[on].sum() >= layer.least for layer, on in pairs if on.any())
    return worthwhile and total_size(layers, answer) <= capacity


def greedy(layers: Sequence[Groups], capacity: int) -> list[np.ndarray]:
    """A feasible answer, by impact per byte. A layer's first `least` neurons go in together."""
    offers = []  # (impact per byte, layer, whether it opens the layer, groups, bytes)
    for index, layer in enumerate(layers):
        order, count = _ranked(layer)
        if count > len(order):
            continue
        first, rest = order[:count], order[count:]
        size = int(layer.size[first].sum()) + layer.fixed
        worth = layer.impact[first].sum() / size
        offers.append((worth, index, True, first, size))
        worths = np.minimum(worth, layer.impact[rest] / layer.size[rest])
        more = zip(worths.tolist(), rest.tolist(), layer.size[rest].tolist(), strict=True)
        offers += [(worth, index, False, group, size) for worth, group, size in more]
    answer, used = [np.zeros(len(layer.size), bool) for layer in layers], set()
    for _, index, opens, groups, size in sorted(offers, key=lambda offer: -offer[0]):
        if size <= capacity and (opens or index in used):
            answer[index][groups], capacity = True, capacity - size
            used.add(index)
    return answer


def _all_alike(layers: Sequence[Groups]) -> bool:
    """Whether the groups differ only in impact, as experts do. The greedy answer is then best."""
    size = layers[0].size[0]
    return all((g.size == size).all() and g.least <= 1 and not g.fixed for g in layers)


def _upper_bound(layers: Sequence[Groups], capacity: int) -> float:
    """The impact that would fit if groups could be cut, and synchronisation were free."""
    impact = np.concatenate([layer.impact for layer in layers])
    size = np.concatenate([layer.size for layer in layers])
    order = np.argsort(-impact / size)
    sizes, impacts = (np.append(0, np.cumsum(part[order])) for part in (size, impact))
    return float(np.interp(capacity, sizes, impacts))


def _ranked(layer: Groups) -> tuple[np.ndarray, int]:
    """The groups by falling impact per byte, and how many of them make up `least`."""
    order = np.argsort(-layer.impact / layer.size, kind="stable")
    return order, int(np.searchsorted(np.cumsum(layer.neurons[order]), layer.least)) + 1


def _merge_far_groups(layer: Groups, on: np.ndarray) -> tuple[np.ndarray, Groups]:
    """Each group's variable, and the variables as groups.

    Only groups near the boundary between hot and cold are in doubt. The hotter ones share one
    variable and the colder ones another, which leaves OPT-175B 2,500 of its 74,000.
    """
    order, count = _ranked(layer)
    boundary = max(count, int(on.sum()))
    places = np.clip(np.argsort(order), boundary - MARGIN - 1, boundary + MARGIN)
    variable = places - places.min()
    return variable, layer._replace(
        impact=np.bincount(variable, layer.impact),
        size=np.bincount(variable, layer.size).astype(np.int64),
        neurons=np.bincount(variable, layer.neurons).astype(np.int64),
    )


def _search(
    layers: Sequence[Groups], capacity: int, time_limit: float, gap: float
) -> list[np.ndarray] | None:
    from scipy import sparse  # half a second, which a cached placement does not pay
    from scipy.optimize import Bounds, LinearConstraint, milp

    # The variables are on_gpu for every group, then used for every layer.
    impact = np.concatenate([*(layer.impact for layer in layers), np.zeros(len(layers))])
    size = np.concatenate([*(layer.size for layer in layers), [layer.fixed for layer in layers]])
    neurons = sparse.block_diag([layer.neurons[None] for layer in layers], dtype=float)
    least = sparse.diags([float(layer.least) for layer in layers])
    width = sparse.diags([float(layer.neurons.sum()) for layer in layers])
    unit = size.mean()  # HiGHS's tolerances suit numbers near 1
    result = milp(
        -impact / (impact.mean() or 1),
        constraints=[
            LinearConstraint(size / unit, ub=capacity / unit),
            LinearConstraint(sparse.hstack([neurons, -least]), lb=0),
            LinearConstraint(sparse.hstack([neurons, -width]), ub=0),
        ],
        integrality=np.ones(len(size)),
        bounds=Bounds(0, 1),
        options={"time_limit": time_limit, "mip_rel_gap": gap, "presolve": False},
    )
    if result.x is None:
        return None
    return np.split(result.x > 0.5, np.cumsum([len(layer.size) for layer in layers]))[:-1]
