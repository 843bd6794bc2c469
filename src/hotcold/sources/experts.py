"""A source model's experts, read one at a time."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from hotcold.parts.common.weights import Expert, LazyExperts, Router, Site
from hotcold.rows.base import Rows
from hotcold.rows.plain import Plain
from hotcold.sources.flat import Experts, ExpertsSpec
from hotcold.sources.layout import Arrays, ExpertNames, Fold, Parts
from hotcold.sources.shards import Shards

BiasedMatrix = tuple[Rows, np.ndarray]  # (outputs, inputs), and its bias


class SourceExperts(LazyExperts):
    """Keeps none of them, since a layer's experts in float32 can outgrow memory."""

    def __init__(self, count: int, read: Callable[[int], tuple[np.ndarray, np.ndarray]]) -> None:
        """`read` gives an expert's gate_up and down, each float32 (outputs, inputs)."""
        super().__init__(count, lambda number: Expert(*map(Site.unquantized, read(number))))


def plain_router(
    matrix: np.ndarray, preference: np.ndarray | None = None, bias: np.ndarray | None = None
) -> Router:
    return Router(Plain(matrix), preference, bias)


def biased_experts(
    router: Router,
    gate_up: Callable[[int], BiasedMatrix],
    down: Callable[[int], BiasedMatrix],
    is_kept: bool,
) -> Experts:
    """gpt-oss's. The two functions take an expert's number. `is_kept` needs published rows."""

    def plain(matrix: Rows, bias: np.ndarray) -> Site:
        return Site.unquantized(matrix.decode(), bias)

    def kept(matrix: Rows, bias: np.ndarray) -> Site:
        return Site.of(matrix.transposed(), bias)

    def each(site: Callable[..., Site]) -> LazyExperts:
        return LazyExperts(router.rows.count, lambda n: Expert(site(*gate_up(n)), site(*down(n))))

    return Experts(router, each(plain), stored=each(kept) if is_kept else None)


def with_scales(
    experts: Experts, of_router: np.ndarray, of_inputs: np.ndarray, of_outputs: np.ndarray
) -> Experts:
    """Folds in `ExpertNames.scales`."""

    def scaled(number: int) -> tuple[np.ndarray, np.ndarray]:
        gate_up, down = (site.rows.data.T for site in experts.each[number])
        return gate_up * of_inputs, down * of_outputs[number]

    router = experts.router.rows.data * of_router * np.float32(len(of_router) ** -0.5)
    return Experts(plain_router(router), SourceExperts(len(experts.each), scaled))


class RoutedLayer:
    """One layer's router and experts in a checkpoint's files."""

    def __init__(
        self,
        shards: Shards,
        spec: ExpertsSpec,
        spellings: Sequence[ExpertNames],
        full_name: Callable[[str], str],
    ) -> None:
        """`full_name` puts the checkpoint's prefix and the layer's number into a name."""
        self._shards, self._spec, self._full_name = shards, spec, full_name
        # The spelling that fits best, so that whatever is missing is named as the files would.
        self.names = max(spellings, key=lambda names: sum(map(self._found, self._tensors(names))))

    def check(self) -> None:
        for parts in self._tensors(self.names):
            self._shards.expect(parts)

    def read(self, folds: Sequence[Fold], layer: int) -> Experts:
        def vector(name: str) -> np.ndarray:
            return self._shards.stack(self._full_name(name))

        def expert(number: int) -> tuple[np.ndarray, np.ndarray]:
            arrays: Arrays = {
                "gate_up.weight": self._matrix(names.gate_up, number),
                "down.weight": self._matrix([names.down], number),
            }
            for fold in folds:
                fold(arrays, layer)
            return arrays["gate_up.weight"], arrays["down.weight"]

        names = self.names
        preference = vector(names.preference) if names.preference else None
        experts = Experts(
            router=plain_router(vector(names.router), preference),
            each=SourceExperts(self._spec.routing.experts, expert),
            shared_gate=plain_router(vector(names.shared_gate)) if names.shared_gate else None,
        )
        return with_scales(experts, *map(vector, names.scales)) if names.scales else experts

    def _matrix(self, parts: Sequence[str], number: int) -> np.ndarray:
        names = [self._full_name(part).replace("*", str(number)) for part in parts]
        return self._shards.stack(*names, index=number if self.names.stacked else None)

    def _found(self, parts: Parts) -> int:
        return sum(name in self._shards for name in parts)

    def _tensors(self, names: ExpertNames) -> Iterator[Parts]:
        """Under their full names. The router leads, as it shows best how many experts there are."""
        count, width = self._spec.routing.experts, self._spec.expert.width
        first, second = self._spec.expert.sites
        others = {names.router: (count, width), names.preference: (count,)}
        others[names.shared_gate] = (1, width)
        others |= zip(names.scales, [(width,), (width,), (count,)], strict=False)
        yield {self._full_name(name): shape for name, shape in others.items() if name}
        shapes = dict.fromkeys(names.gate_up, (first.outputs // len(names.gate_up), first.inputs))
        shapes[names.down] = (second.outputs, second.inputs)
        shapes = {self._full_name(name): shape for name, shape in shapes.items()}
        if names.stacked:
            yield {name: (count, *shape) for name, shape in shapes.items()}
        else:
            for number in range(count):
                yield {name.replace("*", str(number)): shape for name, shape in shapes.items()}
