import psutil
import pytest
from platforms import linux_only

from benchmarks.gpu.stand_ins import psutil as stand_in
from hotcold.system import memory


@linux_only
def test_it_gives_the_figures_that_psutil_gives(monkeypatch):
    def figures(source):
        monkeypatch.setattr(memory, "psutil", source)
        return memory.memory_bytes(), memory.free_memory_bytes(), memory.own_memory_bytes()

    assert figures(stand_in) == pytest.approx(figures(psutil), rel=0.2)
