"""Divides a RAM budget: what stays in memory, and what is read from disk. Only sizes, in bytes."""

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from hotcold.config import ModelConfig
from hotcold.weights.layer_stream import BUFFERS

GIB, MIB = 1 << 30, 1 << 20
# In a step while weights are on disk. Each step reads them anew, so longer ones share the cost.
PROMPT_TOKENS = 528
MOST_OUTPUTS = 32  # rows of logits in a step under a tight budget
REQUEST_BYTES = 32 * MIB  # that every budget has for requests: their texts, tokens and answers
TOKENIZING = 500  # for each token of a text, while it is tokenized
_LEAST_SLOTS = 2  # for experts: one is read while the other is computed
LATER = 64 * MIB  # modules that load after the model, threads, and the allocator's slack
_VIEWS = 16 << 10
_TOKEN = 1024  # of the tokenizer and the grammars' trie, for each token of the vocabulary


@dataclass(frozen=True)
class Sizes:
    """Of a model's weights."""

    resident: int  # those that never leave RAM
    layers: Mapping[int, int] = field(default_factory=dict)  # those that can be streamed
    experts: int = 0  # how many, in all layers
    expert: int = 0  # each, on disk
    slot: int = 0  # each, in the cache
    tables: Mapping[int, int] = field(default_factory=dict)  # layers' own embeddings

    @property
    def total(self) -> int:
        by_layer = sum(self.layers.values()) + sum(self.tables.values())
        return self.resident + by_layer + self.experts * self.expert

    @property
    def least(self) -> int:
        """The room that they need, with as much as possible on disk."""
        return self.resident + self.buffers + min(self.experts, _LEAST_SLOTS) * self.slot

    @property
    def buffers(self) -> int:
        return min(BUFFERS, len(self.layers)) * max(self.layers.values(), default=0)


@dataclass(frozen=True)
class Tiers:
    """Where the weights of a model that does not fit lie."""

    sizes: Sizes
    slots: int = 0  # experts that the cache always has room for
    streamed: tuple[int, ...] = ()  # the layers that every step reads
    tables: tuple[int, ...] = ()  # the layers of whose own embeddings a token reads its row

    @property
    def on_disk(self) -> int:
        layers = sum(self.sizes.layers[index] for index in self.streamed)
        tables = sum(self.sizes.tables[index] for index in self.tables)
        return layers + tables + (self.sizes.experts - self.slots) * self.sizes.expert

    @property
    def in_ram(self) -> int:
        return self.sizes.total - self.on_disk

    def __str__(self) -> str:
        sizes = self.sizes
        if sizes.experts:
            held = f"{self.slots:,} of {sizes.experts:,} experts and all other weights"
        else:
            held = f"{len(sizes.layers) - len(self.streamed)} of {len(sizes.layers)} layers"
        if self.tables:
            held += f", but for {len(self.tables)} per-layer embeddings,"
        return (
            f"{held} are in RAM ({self.in_ram / GIB:.2f} GiB), "
            f"and the rest ({self.on_disk / GIB:.2f} GiB) is read from disk"
        )


def divide(sizes: Sizes, room: int) -> Tiers:
    """`room` is for weights alone. Below `sizes.least`, it counts as that much."""
    # A token needs only one row of a table, so those get what all other weights leave.
    left = room - sizes.resident - sum(sizes.layers.values()) - sizes.experts * sizes.slot
    on_disk = []
    for layer, size in sizes.tables.items():
        left -= size
        if left < 0:
            on_disk.append(layer)
    spare = max(room, sizes.least) - sizes.resident
    if sizes.slot:
        return Tiers(sizes, slots=min(sizes.experts, spare // sizes.slot), tables=tuple(on_disk))
    layers = sorted(sizes.layers)
    for count in range(len(layers) + 1):
        # Evenly spaced, so that the disk works while the layers in between are computed.
        streamed = tuple(layers[k * len(layers) // count] for k in range(count))
        pinned = sum(size for index, size in sizes.layers.items() if index not in streamed)
        if pinned + (sizes.buffers if streamed else 0) <= spare:
            break
    return Tiers(sizes, streamed=streamed, tables=tuple(on_disk))


def slot_bytes(config: ModelConfig, unit: int) -> int:
    """Beside an expert's unit, the kernels keep a copy of its rows' order, and Python its views."""
    each = (layer.experts.expert for layer in config.layer_specs if layer.experts)
    return unit + 4 * max(expert.width + expert.count for expert in each) + _VIEWS


def working_bytes(config: ModelConfig) -> int:
    """What the process will take beside its weights, its KV cache and what it has already."""
    step = step_bytes(config, PROMPT_TOKENS) + logits_bytes(config, MOST_OUTPUTS)
    return LATER + REQUEST_BYTES + vocabulary_bytes(config) + step


def vocabulary_bytes(config: ModelConfig) -> int:
    return _TOKEN * config.vocab_size


def step_bytes(config: ModelConfig, tokens: int) -> int:
    """The working memory of a step, without its logits."""
    floats = 0  # alive at once for each token of a step, in the widest layer
    for layer in config.layer_specs:
        # The kernels keep scratch of their own, about as large as their inputs and outputs.
        own = 3 * max(site.inputs + site.outputs for site in layer.sites) if layer.sites else 0
        if layer.experts:  # each pick's input, and three copies of its output
            own += 4 * layer.experts.routing.picks * layer.experts.expert.width
        floats = max(floats, own + 4 * config.hidden_size)
    # A step looks up its rows of all layers' tables at its start.
    floats += sum(size for layer in config.layer_specs for _, size in layer.tables.values())
    return 4 * tokens * floats


def logits_bytes(config: ModelConfig, rows: int) -> int:
    """With the two copies that capping or scoring them makes."""
    return 3 * 4 * rows * config.vocab_size


def most_tokens(kv_bytes: Callable[[int], int], room: int) -> int:
    """How many tokens' keys and values fit in `room`."""
    return bisect_right(range(1, 2**31), room, key=kv_bytes)


def gib_above(size: float) -> float:
    """Rounded up for a message, with room for the next start to take a little more."""
    return math.ceil(100 * (size + 8 * MIB) / GIB) / 100
