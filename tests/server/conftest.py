import pytest
from commands import save_scripted
from servers import LOG_LINE, ask_to_stop, process
from small_mixtures import EVERY_OPTION, small_mixture

import hotcold


@pytest.fixture(scope="session")
def server(tiny_packed):
    """One real process for every test that can share it."""
    with process(tiny_packed, "--sparsity", 0.3, "--max-body", 100_000) as client:
        yield client
        ask_to_stop(client)
        for line in client.child.communicate()[1].splitlines():
            assert LOG_LINE.fullmatch(line)  # no traceback, whatever was sent


@pytest.fixture(scope="session")
def library(tiny_packed):
    return hotcold.load(tiny_packed, threads=1, sparsity=0.3, device="cpu")


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """Answers a chat with markup and an emoji, and recites the alphabet's end after `t`."""
    folder = tmp_path_factory.mktemp("scripted")
    source = save_scripted(folder / "model", "\n<img src=q>🙂<|im_end|>", "tuvwxyz<|im_end|>")
    return hotcold.prepare(source, folder / "model.hotcold", quiet=True)


@pytest.fixture(scope="session")
def mixture(tmp_path_factory):
    """A dense layer, then two of 12 experts, of which a token picks 3."""
    return small_mixture(EVERY_OPTION).save(tmp_path_factory.mktemp("mixture") / "model.hotcold")
