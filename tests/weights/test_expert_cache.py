"""The cache of experts fills in the background, and holds the memory that nothing else needs."""

import gc
import threading
import weakref

import numpy as np
import pytest
from servers import eventually

from hotcold.errors import WeightsLost
from hotcold.system.memory import own_memory_bytes
from hotcold.weights import lending, slots
from hotcold.weights.budget import MIB
from hotcold.weights.disk import Disk
from hotcold.weights.expert_cache import ExpertCache
from hotcold.weights.filler import Filler

EXPERTS, SLOT = 64, MIB
HOTTEST_LAST = np.linspace(0.01, 0.5, EXPERTS)[None]


class Rig:
    """One layer, whose expert n is a slot of the byte n."""

    def __init__(self, folder, own):
        (path := folder / "file").write_bytes(bytes(4096))
        self.disk, self.read, self.damaged = Disk(path), [], set()
        self.gate = threading.Event()  # filling waits for it
        self.gate.set()
        self.cache = ExpertCache(self.disk, self._load, own, SLOT, (1, EXPERTS))
        self.cache.expect(HOTTEST_LAST, np.ones((1, EXPERTS), bool))
        self.filler = Filler(self.cache, self.disk)

    def _load(self, layer, number, memory):
        self.read.append(number)
        if threading.current_thread().name == "filler":
            assert self.gate.wait(30)
        if number in self.damaged:
            raise WeightsLost(f"expert {number} is damaged")
        memory[:] = number
        return memory

    def fill(self):
        self.filler.wake()
        self.filler.wait()
        return self.held()

    def held(self):
        return np.flatnonzero(self.cache.held()).tolist()

    def step(self, *numbers):
        found = []
        for group in self.cache.fetch(0, np.array([numbers])):
            assert all(memory[0] == memory[-1] == number for number, memory in group.items())
            found += group
        assert sorted(found) == sorted(numbers)


def test_filling_takes_the_hottest_first(tmp_path):
    rig = Rig(tmp_path, 6)
    while rig.cache.fill_one():
        pass
    assert rig.read == [63, 62, 61, 60, 59, 58]


def test_a_step_does_not_wait_for_filling_and_stopping_ends_it(tmp_path):
    rig = Rig(tmp_path, 32)
    rig.gate.clear()
    rig.filler.wake()
    eventually(lambda: len(rig.read) == 2)
    rig.step(1, 2, 3)
    threading.Timer(0.05, rig.gate.set).start()
    rig.filler.stop()
    assert rig.fill() == [1, 2, 3, 62, 63]


def test_a_step_shares_a_read_that_filling_has_begun(tmp_path):
    rig = Rig(tmp_path, 2)
    rig.gate.clear()
    rig.filler.wake()
    eventually(lambda: len(rig.read) == 2)
    threading.Timer(0.05, rig.gate.set).start()
    rig.step(63, 62, 5)
    assert sorted(rig.read) == [5, 62, 63]


def test_filling_gives_way_to_whatever_is_submitted(tmp_path):
    rig, finished = Rig(tmp_path, 4), threading.Event()
    rig.disk.submit(lambda: finished.wait(30))
    rig.filler.wake()
    rig.filler.wait(0.1)
    assert not rig.read
    finished.set()
    assert rig.fill() == [60, 61, 62, 63]


def test_damage_that_filling_met_is_reported_by_the_step_that_needs_it(tmp_path):
    rig = Rig(tmp_path, 3)
    rig.damaged.add(63)
    assert rig.fill() == [60, 61, 62]
    rig.step(62, 1)
    with pytest.raises(WeightsLost, match="expert 63"):
        rig.step(63)


def test_ctrl_c_while_a_read_is_submitted_costs_no_slot(tmp_path, monkeypatch):
    def interrupt(work):
        raise KeyboardInterrupt

    rig = Rig(tmp_path, 2)
    with monkeypatch.context() as patch:
        patch.setattr(rig.disk, "submit", interrupt)
        for _ in range(3):
            with pytest.raises(KeyboardInterrupt):
                rig.step(1)
    rig.step(1, 2, 3)
    assert len(rig.held()) == 2


def test_shrinking_unmaps_the_coldest_lent_slots(tmp_path, monkeypatch):
    monkeypatch.setattr(slots, "_SHELF_BYTES", 2 * SLOT)
    rig = Rig(tmp_path, 2)
    rig.cache.resize(8)
    assert rig.fill() == list(range(56, 64))
    groups = rig.cache.fetch(0, np.array([rig.held()]))
    memory = {n: weakref.ref(each.base) for group in groups for n, each in group.items()}
    rig.cache.resize(4)
    assert rig.held() == [n for n in sorted(memory) if memory[n]() is not None] == [60, 61, 62, 63]
    rig.cache.resize(0)
    assert rig.held() == [62, 63] and memory[60]() is None


def test_a_group_stays_whole_when_another_thread_takes_its_memory_back(tmp_path):
    rig = Rig(tmp_path, 2)
    rig.cache.resize(EXPERTS)
    found = []
    for group in rig.cache.fetch(0, np.arange(40)[None]):
        rig.cache.resize(2 + 30 * (len(found) % 2))
        assert all((memory[::4096] == number).all() for number, memory in group.items())
        found += group
    assert sorted(found) == list(range(40))


def lent_rig(folder, patch):
    """Shelves of two slots, with the experts 56 to 61, and weak references to their memory."""
    patch.setattr(slots, "_SHELF_BYTES", 2 * SLOT)
    rig = Rig(folder, 2)
    rig.cache.resize(8)
    while rig.cache.fill_one():
        pass
    groups = rig.cache.fetch(0, np.arange(56, 62)[None])
    return rig, {n: weakref.ref(each.base) for group in groups for n, each in group.items()}


def test_shrinking_takes_idle_shelves_before_one_that_is_computed(tmp_path, monkeypatch):
    rig, memory = lent_rig(tmp_path, monkeypatch)
    rig.cache.popularity.worth[0, 58:62] = 9
    for _ in rig.cache.fetch(0, np.array([[56]])):
        rig.cache.resize(4)
        assert [n for n in sorted(memory) if memory[n]() is not None] == [56, 57]


def test_a_claim_waits_for_the_layer_that_keeps_its_memory_mapped(tmp_path, monkeypatch):
    rig, _ = lent_rig(tmp_path, monkeypatch)
    loan = lending.Loan(rig.cache, SLOT, 0, EXPERTS)
    claimer = threading.Thread(target=lending.needed(1)(lambda: None))
    for _ in loan.cache.fetch(0, np.array([[56]])):
        claimer.start()
        eventually(lambda: rig.cache.slots == 2)
        claimer.join(0.05)
        assert claimer.is_alive()
    claimer.join()


def test_ctrl_c_while_shrinking_leaves_the_rest_to_the_next_claim(tmp_path, monkeypatch):
    def interrupt(key):
        raise KeyboardInterrupt

    rig, memory = lent_rig(tmp_path, monkeypatch)
    loan = lending.Loan(rig.cache, SLOT, 0, EXPERTS)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(rig.cache, "_empty", interrupt)
        loan.recall()
    loan.recall()
    assert rig.held() == [62, 63] and all(each() is None for each in memory.values())


def test_neither_filling_nor_steps_take_the_machine_s_margin(tmp_path, monkeypatch):
    rig, others = Rig(tmp_path, 40), 0
    monkeypatch.setattr(lending, "_LOOK_EVERY", 0)
    monkeypatch.setattr(lending, "own_memory_bytes", lambda: len(rig.held()) * SLOT)

    def machine_room():
        return (200 - others - len(rig.held())) * SLOT

    loan = lending.Loan(rig.cache, SLOT, 200 * SLOT, EXPERTS, machine_room)
    rig.filler.has_memory = loan.has_memory
    loan.extend()
    others = 180
    held = len(rig.fill())
    rig.step(*range(30))
    assert 18 <= held == len(rig.held()) <= 22
    others = 0
    assert len(rig.fill()) == EXPERTS
    others = 180
    loan.recall()
    assert len(rig.held()) == 40


def test_a_claim_gets_its_memory_back_from_the_system_and_returns_it_afterwards(tmp_path):
    gc.collect()
    rig, ceiling = Rig(tmp_path, 2), own_memory_bytes() + 64 * MIB
    loan = lending.Loan(rig.cache, SLOT, ceiling, EXPERTS)
    loan.extend()
    lent = len(rig.fill())
    assert lent >= 32 and own_memory_bytes() <= ceiling
    with lending.needed(28 * MIB):
        loan.extend()
        rig.fill()
        assert own_memory_bytes() <= ceiling - 40 * MIB
    loan.extend()
    assert len(rig.fill()) >= lent - 2
