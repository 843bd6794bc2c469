"""A GPU that runs out of memory, in each of the ways that its libraries say so. All are mocks."""

from unittest.mock import Mock

import pytest
import torch
from budgets import budget_for, count_only_the_model
from gpu_parts import KIND, error, new_device
from test_gpu_devices import TOKENS, budget, free_waits, hot, load, relu  # noqa: F401
from test_gpu_families import placement_of
from test_gpu_model import ALL, emulated, one_layer
from triton.runtime.errors import OutOfResources

import hotcold
from hotcold.backends import gpu
from hotcold.backends.cpu import CpuBackend
from hotcold.backends.gpu import cuda
from hotcold.loading import ram
from hotcold.loading.devices import vram_room
from hotcold.model.transformer import Chunk

# As Triton's driver.c, and PyTorch's CUDAException.cpp and Exceptions.h, word them.
TRITON = "Triton Error [CUDA]: out of memory"
RUNTIME = "CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported"
FAILURES = [
    RuntimeError(TRITON),
    torch.AcceleratorError(RUNTIME),
    RuntimeError("CUDA driver error: out of memory"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    OutOfResources(131072, 65536, "shared memory"),
]


@pytest.fixture
def device(monkeypatch):
    """The one that `auto` and `cuda` will find. Its first-use check is tested elsewhere."""
    found = new_device()
    monkeypatch.setattr(gpu, "has_driver", lambda: True)
    monkeypatch.setattr(gpu, "open_device", lambda kind: found)
    monkeypatch.setattr("hotcold.model.gpu.check.check_kinds", lambda *_: 0)
    return found


@pytest.mark.parametrize("failure", FAILURES, ids=lambda failure: str(failure)[:24])
def test_each_librarys_error_moves_auto_to_the_cpu_and_is_one_line_under_cuda(
    relu,  # noqa: F811
    device,
    failure,
):
    expected = load(relu, device="cpu").generate(TOKENS[:3], 3).token_ids
    auto, strict = (load(relu, 0.3, device=name, quiet=True) for name in ("auto", "cuda"))
    device.launch = Mock(side_effect=failure)
    assert auto.device == KIND
    assert auto.generate(TOKENS[:3], 3).token_ids == expected and auto.device == "cpu"
    with pytest.raises(gpu.OutOfMemory, match=r"^the GPU [^\n]*: (lower --vram|use --device)"):
        strict.generate(TOKENS[:3], 3)


def test_auto_does_not_move_to_a_cpu_whose_budget_lacks_the_room(relu, device, monkeypatch):  # noqa: F811
    count_only_the_model(monkeypatch)
    gib = budget_for(relu, 0.5, 64)
    llm = hotcold.load(relu, 1, 64, device="auto", ram_budget=gib, quiet=True)
    assert llm.device == KIND
    device.launch = Mock(side_effect=RuntimeError(TRITON))
    with pytest.raises(gpu.OutOfMemory):
        llm.generate(TOKENS[:3], 3)


@pytest.mark.parametrize("usable", [True, False])
def test_the_ram_budget_counts_the_gpus_libraries(relu, device, usable, monkeypatch):  # noqa: F811
    def open_device(kind):
        monkeypatch.setattr(ram, "own_memory_bytes", lambda: 1 << 30)
        if not usable:
            raise RuntimeError("old driver")
        return device

    count_only_the_model(monkeypatch)
    monkeypatch.setattr(gpu, "open_device", open_device)
    with pytest.raises(hotcold.Error, match=r"0.5 GiB is too small: .* at least 1.0"):
        hotcold.load(relu, 1, 64, device="auto", ram_budget=0.5)


def test_other_errors_are_not_taken_for_a_lack_of_memory():
    with pytest.raises(RuntimeError, match="illegal"), new_device().working():
        raise RuntimeError("Triton Error [CUDA]: an illegal memory access was encountered")


@pytest.mark.parametrize("name", ["auto", "cuda"])
def test_a_load_that_runs_out_places_less(relu, device, name, monkeypatch, capsys):  # noqa: F811
    monkeypatch.setattr("hotcold.loading.devices._SHRINK", 0.98)  # the scratch dwarfs this model
    gib, allocate, sizes = budget(relu, 1), device.arena, []

    def fails_once(size):
        sizes.append(size)
        if len(sizes) == 1:
            raise torch.AcceleratorError(RUNTIME)
        return allocate(size)

    device.arena = fails_once
    llm = load(relu, gib, device=name, quiet=True)
    assert llm.device == KIND and len(hot(llm)) < 256 and sizes[1] < sizes[0]
    assert "less of the model was placed" in capsys.readouterr().err
    assert error(llm.logits([1], 1), load(relu, device="cpu").logits([1], 1)) < 0.03


def test_too_little_pinned_memory_is_not_blamed_on_the_vram_budget(relu, device, capsys):  # noqa: F811
    device._pin = Mock(side_effect=torch.AcceleratorError(RUNTIME))
    assert load(relu, device="auto").device == "cpu"
    assert "too little RAM to pin" in capsys.readouterr().err
    with pytest.raises(hotcold.Error, match="too little RAM to pin"):
        load(relu, device="cuda")


def test_a_fork_that_runs_out_is_read_again_and_fails_no_request(relu, device):  # noqa: F811
    model = load(relu, device="auto", quiet=True).loaded.transformer
    source = model.new_state(9)
    model.step([Chunk(source, [1, 2], outputs=0)])
    device.upload = Mock(side_effect=torch.OutOfMemoryError)
    assert source.fork(2).tokens == [] and source.tokens == [1, 2]


def test_a_recurrent_state_that_cannot_be_settled_is_forgotten():
    from synthetic_layers import synthetic

    from hotcold.model.gpu.placed import PlacedTransformer

    config, *weights = synthetic("recurrent")
    placement = placement_of(config, "all")
    model = PlacedTransformer(CpuBackend(1), new_device(), config, *weights, 0, placement, 64)
    model.device.launch = Mock()  # only the bookkeeping matters
    state = model.new_state(9)
    model.step([Chunk(state, [1, 2, 3], outputs=0)])
    assert state.rewind(2) == 2, "as after a rejected draft"
    model.device.launch.side_effect = RuntimeError(TRITON)
    state.settle()
    assert state.tokens == []


def step(model, batch=1):
    return model.step([Chunk(model.new_state(1), [1]) for _ in range(batch)])


def test_graphs_give_way_to_a_step_that_lacks_memory(capsys):
    model = one_layer(ALL, head=False)
    step(model)
    expected, graphs = step(model), model.gpu.graphs
    [program] = graphs._programs.values()
    program[0] = Mock(side_effect=torch.AcceleratorError(RUNTIME))
    assert (step(model) == expected).all() and graphs.nbytes == 0
    assert "without CUDA graphs" in capsys.readouterr().err


def without_kernels(head=False):
    model = one_layer(ALL, head=head)
    model.device.launch = lambda *_, **__: None
    (model.gpu.head or model.head).capped = lambda scores: scores  # which are garbage
    return model


def replayed(model, batch):
    before = model.device.replays
    step(model, batch)
    return model.device.replays > before


@emulated
def test_graphs_keep_to_their_room_by_what_they_take(monkeypatch):
    monkeypatch.setattr("hotcold.model.gpu.graphs.RUNS_WITHOUT_ROOM", 4)
    model = without_kernels()
    device = model.device
    assert [replayed(model, 1) for _ in range(3)] == [False, False, True]
    assert model.gpu.graphs.nbytes == device.driver_bytes() > 0
    device.graph_room = device.driver_bytes() * 3 // 2
    assert [replayed(model, batch) for batch in (2, 2, 2, 1)] == [False, False, False, True]
    # A shape that keeps coming takes the place of the old ones.
    assert [replayed(model, batch) for batch in (2, 2, 1)] == [False, True, False]
    assert 0 < device.driver_bytes() <= device.graph_room


@emulated
def test_the_heads_small_graphs_do_not_make_a_step_seem_to_fit():
    """It would overrun the room, and then all graphs would be dropped."""
    model = without_kernels(head=True)
    assert [replayed(model, 1) for _ in range(3)] == [False, False, True]
    model.device.graph_room = model.device.driver_bytes() * 3 // 2
    step(model, 2)
    step(model, 2)
    assert replayed(model, 1)


@emulated
def test_a_graph_that_is_larger_than_the_room_is_not_kept():
    model = without_kernels()
    model.device.graph_room = 1000
    assert not any(replayed(model, 1) for _ in range(5))
    assert model.device.driver_bytes() == 0


def test_a_cuda_budget_sets_the_graphs_room_aside(monkeypatch):
    card = Mock(mem_get_info=lambda _: (7 << 30, 8 << 30), memory_reserved=lambda _: 1 << 20)
    card.current_device.return_value, card.get_device_capability.return_value = 0, (8, 6)
    card.get_device_properties.return_value.multi_processor_count = 24
    monkeypatch.setattr(cuda, "_cuda", card)
    monkeypatch.setattr(cuda, "_torch", Mock())
    found = cuda.CudaDevice()
    assert vram_room(found, 4) == (4096 - 128 - 128) << 20
    assert found.driver_bytes() == 1023 << 20
