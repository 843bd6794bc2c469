"""RAM budgets that leave a chosen share of a small model's weights on disk."""

import numpy as np

import hotcold
from hotcold.backends.cpu import CpuBackend
from hotcold.formats.packed import PackedFile
from hotcold.loading import ram
from hotcold.loading.options import LoadOptions
from hotcold.weights import lending, slots
from hotcold.weights.budget import GIB
from hotcold.weights.contents import Contents


def count_only_the_model(patch):
    """The rest of a test's process is far larger than its model, and changes all the time."""
    patch.setattr(ram, "own_memory_bytes", lambda: 0)
    patch.setattr(ram, "promised_bytes", lambda: 0)
    patch.setattr(ram, "working_bytes", lambda config: 0)


def lend_freely(patch):
    """After `count_only_the_model`: a cache gets all the slots that it can use, a few to a shelf,
    except during a claim of a GiB."""
    patch.setattr(lending, "own_memory_bytes", lambda: -GIB // 2)
    patch.setattr(slots, "_SHELF_BYTES", 64 << 10)


def budget_for(path, share, context, gpu=None):
    """In GiB. A share of 0 is the least that runs, and 1 would hold all the weights."""
    packed = PackedFile(path, check=False)
    sizes = Contents(packed).sizes(gpu)
    layers = gpu and gpu.first_layer
    state = ram.Ram(packed, CpuBackend(1), LoadOptions()).state_bytes(context, layers)
    return (state + sizes.least + share * max(0, sizes.total - sizes.least)) / GIB


def assert_a_budget_changes_no_bit(patch, path, share, text):
    count_only_the_model(patch)
    whole = hotcold.load(path, 1, 128, device="cpu")
    tiered = hotcold.load(path, 1, 128, ram_budget=budget_for(path, share, 128), quiet=True)
    assert np.array_equal(tiered.logits(text, 30), whole.logits(text, 30))
    assert tiered.generate(text, 8).usage.disk_bytes > 0


def leave_free(patch, gib):
    """The machine seems to have so much free that this is the default budget."""
    patch.setattr(ram, "free_memory_bytes", lambda: round(gib * GIB) + (256 << 20))
