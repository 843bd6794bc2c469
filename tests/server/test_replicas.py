"""Two replicas on Ray Serve, and the loss of one.

Ray opens many ports, so it runs in a network namespace that has only loopback. The process
namespace ends all of Ray's processes with the test.
"""

import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from hotcold.loading.options import LoadOptions

ISOLATED = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
ISOLATED += [] if getattr(os, "geteuid", int)() == 0 else ["--map-root-user"]
ISOLATED += ["sh", "-c", 'ip link set lo up && "$@"', "sh"]


def can_isolate():
    try:
        return subprocess.run([*ISOLATED, "true"], capture_output=True).returncode == 0
    except OSError:
        return False


@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
def test_the_arguments_are_the_load_options_and_the_settings_even_as_text():
    pytest.importorskip("ray")
    from hotcold.server.replicas import Deployment, read_arguments

    words = (
        "gpus=0.5 sparsity=0.4 profile=p sparse_prefill=true alias=7 allow_origin=http://A.test/"
    )
    wanted, options, settings = read_arguments(dict(word.split("=") for word in words.split()))
    assert wanted == Deployment(gpus=0.5)
    assert options == LoadOptions(sparsity=0.4, profile="p", sparse_prefill=True)
    assert (settings.alias, settings.origins) == ("7", ["http://a.test"])
    for name in ("api_key", "live_profile", "serving", "typo"):
        with pytest.raises(TypeError, match=f"has no option '{name}'"):
            read_arguments({name: "1"})
    with pytest.raises(ValueError, match="parallel must be"):
        read_arguments({"parallel": "0"})


def test_two_replicas_answer_and_outlive_the_loss_of_one(tiny_packed):
    if not find_spec("ray"):
        pytest.skip("Ray is not installed")
    if not can_isolate():
        pytest.skip("`unshare` and `ip` cannot make a network namespace here")
    with tempfile.TemporaryDirectory() as home:  # a short path, for Ray's Unix sockets
        # Without this file Ray asks cloud metadata addresses where it runs, statistics or none.
        (Path(home) / "ray_bootstrap_config.yaml").write_text("cluster_name: test\n")
        environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        environment |= {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # one node, on 127.0.0.1
            "HOTCOLD_API_KEY": "secret",
        }
        script = Path(__file__).with_name("two_replicas.py")
        command = [*ISOLATED, sys.executable, script, tiny_packed]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-5000:]
    assert "replaced" in done.stdout
