import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from families import FAMILIES
from test_pickles import LEGACY, as_pickles
from tiny_transformers import save_pretrained_llama

VARIED = ("gpt2", "opt-350m", "turbosparse", "falcon-40b", "qwen3", "phi4-mini", "gemma3-vision")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the memory cap")
def test_any_damage_ends_in_one_line_or_a_sound_load(tiny_folder, tmp_path):
    for name in VARIED:
        FAMILIES[name](tmp_path / name)
    save_pretrained_llama(tmp_path / "sharded", dtype="bfloat16", shard=True)
    as_pickles(tiny_folder, tmp_path / "zip", shards=2)
    as_pickles(tiny_folder, tmp_path / "legacy", **LEGACY)
    folders = sorted(tmp_path.iterdir())
    command = [sys.executable, Path(__file__).with_name("damage.py"), *folders]
    # Each BLAS thread reserves memory, so on a large machine they would use up the cap.
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    child = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert child.returncode == 0, child.stderr[-3000:]
    outcomes = json.loads(child.stdout)
    assert len(outcomes) == 1 + 2 * len(folders) + 2  # loads; configs and weights; two indexes
    assert min(outcomes.values()) >= 10
