"""`hotcold plan` on a model that has no packed file: a Hub id, a folder, or a config alone."""

import json
import re

import pytest
from budgets import count_only_the_model
from commands import call, save_small
from small_mixtures import small_mixture

import hotcold
from hotcold import store

LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
PARAMETERS = 8.03e9


@pytest.fixture
def plan(capsys, tmp_path, monkeypatch):
    """For a machine with so many GiB."""
    count_only_the_model(monkeypatch)

    def run(model, *flags, ram=64, vram=0):
        speeds = {"cpu_bandwidth": 50, "gpu_bandwidth": 500, "link_bandwidth": 16}
        machine = speeds | {"ram": ram, "vram": vram, "disk_bandwidth": 2}
        (path := tmp_path / "machine.json").write_text(json.dumps(machine))
        return call(capsys, "plan", model, "--hardware", path, *flags)

    return run


@pytest.fixture
def config(tmp_path):
    def write(**changes):
        (folder := tmp_path / "alone").mkdir(exist_ok=True)
        (path := folder / "config.json").write_text(json.dumps(LLAMA_8B | changes))
        return path

    return write


def marked(report, mark):
    (size,) = (size for size in report["sizes"] if size[mark])
    return size


def test_a_hub_id_costs_no_weights_and_leaves_no_model(plan, hub, home, tmp_path):
    folder = save_small(tmp_path / "source", hidden_size=256, intermediate_size=512)
    weights = (folder / "model.safetensors").stat().st_size
    hub.commit("owner/model", folder)
    report = plan("owner/model", "--json").json()
    assert hub.bytes_sent(".safetensors") < 0.05 * weights
    assert not report["prepared"] and not [path for path in home.rglob("*") if path.is_file()]
    assert report["preparing"]["download_bytes"] == pytest.approx(weights, rel=0.01)
    assert not report["preparing"]["download_is_estimated"]
    link = plan("https://huggingface.co/owner/model/blob/main/config.json", "--json").json()
    assert link["sizes"] == report["sizes"]

    (text := tmp_path / "text").write_text(" ".join(map(str, range(200))))
    real = hotcold.prepare("owner/model", text=text, threads=1, quiet=True).stat().st_size
    assert report["file_bytes"] == pytest.approx(real, rel=0.02)
    after = plan("owner/model", "--json").json()
    assert after["prepared"] and after["file_bytes"] == real and "sizes" not in after
    assert "not prepared at this size" in plan("owner/model", "--bits", 3).out


def test_a_repositorys_packed_files_are_its_sizes(plan, hub, tiny_folder, tiny_packed, tmp_path):
    other = small_mixture(weights="q8").save(tmp_path / "other.hotcold")
    files = {"usual.hotcold": tiny_packed, "other.hotcold": other}
    hub.commit("owner/packed", files)
    report = plan("owner/packed", "--json").json()
    listed = {size["published"]: size["file_bytes"] for size in report["sizes"]}
    assert listed == {name: path.stat().st_size for name, path in files.items()}
    assert marked(report, "default")["published"] == "usual.hotcold"
    assert report["file_bytes"] == report["preparing"]["download_bytes"] == listed["usual.hotcold"]
    assert report["preparing"]["predicted_seconds"] == 0 and not store.paths()
    real = plan(tiny_packed, "--json").json()["predicted_skipped"]
    assert report["predicted_skipped"] == pytest.approx(real, abs=0.01) and real > 0
    assert "other.hotcold needs no preparing" in plan("owner/packed", "--bits", 8).out
    assert "no file that matches --bits" in plan("owner/packed", "--bits", 3).error()

    hub.commit("owner/both", files | {path.name: path for path in tiny_folder.iterdir()})
    report = plan("owner/both", "--bits", 3, "--json").json()
    assert len(report["sizes"]) == 3 and marked(report, "chosen")["published"] is None
    assert marked(report, "default")["published"] == "usual.hotcold"


def test_a_folder_is_not_prepared(plan, tiny_folder):
    text = plan(tiny_folder).out
    assert re.search(r"not prepared.*\n4\.6 .*the default\n.*download +none.*In detail", text, re.S)
    assert not store.paths()


def test_a_config_alone_gives_a_table_of_sizes(plan, config):
    report = plan(config(), "--json", ram=6).json()
    sizes, default = report["sizes"], marked(report, "default")
    assert [size["bits"] for size in sizes] == sorted({2, 3, default["bits"], 4, 4.6, 6, 8})
    assert 3 <= default["bits"] < 4.6 and default == marked(report, "chosen")
    assert report["file_bytes"] == default["file_bytes"] and not default["disk_bytes"]
    assert sizes[-1]["file_bytes"] == pytest.approx(PARAMETERS, rel=0.01)
    assert sizes[-1]["disk_bytes"] > 2e9 and all(size["runs"] for size in sizes)
    rates = [size["predicted_tokens_per_second"] for size in sizes]
    assert rates == sorted(rates, reverse=True)
    assert plan(config().parent, "--json", ram=6).json()["sizes"] == sizes

    with_gpu = marked(plan(config(), "--json", ram=6, vram=8).json(), "default")
    assert with_gpu["bits"] == 4.6 and with_gpu["gpu_bytes"] > 5 * with_gpu["ram_bytes"]
    text = plan(config(), ram=1.2).out
    assert "would not run" in text and "It would not run, since" in text


def test_a_mixtures_default_leaves_nothing_on_disk_beside_a_gpu(plan, config):
    """RAM keeps its attention too, so the GPU's copy of that makes no room."""
    experts = {"num_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
    mixture = config(model_type="qwen3_moe", max_position_embeddings=512, **experts)
    default = marked(plan(mixture, "--json", ram=6, vram=3).json(), "default")
    assert default["bits"] < 4.6 and default["gpu_bytes"] and not default["disk_bytes"]


@pytest.mark.parametrize(("flags", "bits"), [(["--bits", 5.25], 5.25), (["--weights", "f16"], 16)])
def test_the_size_that_is_asked_for_is_planned_in_detail(plan, config, flags, bits):
    report = plan(config(), *flags, "--json").json()
    chosen = marked(report, "chosen")
    assert (chosen["bits"], marked(report, "default")["bits"]) == (bits, 4.6)
    assert report["file_bytes"] == pytest.approx(PARAMETERS * bits / 8, rel=0.01)
    ours = report["strategies"][0]["predicted_tokens_per_second"]
    assert chosen["predicted_tokens_per_second"] == ours
    assert re.search(rf"\n{bits} .*asked for", plan(config(), *flags).out)


def test_the_download_follows_the_configs_types(plan, config):
    def download(**changes):
        work = plan(config(**changes), "--json").json()["preparing"]
        assert work["download_is_estimated"]
        return pytest.approx(work["download_bytes"], rel=0.01)

    assert download() == 2 * PARAMETERS and download(torch_dtype="float32") == 4 * PARAMETERS
    tables = 2 * 128256 * 4096
    assert download(quantization_config={"quant_method": "fp8"}) == PARAMETERS + tables


@pytest.mark.parametrize(
    ("changes", "flags", "cause"),
    [
        ({"model_type": None}, [], "model_type is missing"),
        ({"model_type": "t5"}, [], "'t5' is not supported"),
        ({"quantization_config": {"quant_method": "gptq"}}, [], "already quantized"),
        ({"vocab_size": 10**12}, [], "the model has a matrix with a side of 1,000,000,000,000"),
        ({"intermediate_size": 10**12}, [], "a side of 2,000,000,000,000"),
        ({}, ["-c", 8193], "from 2 to 8192"),
        ({}, ["--profile", "counts"], "needs the packed model"),
    ],
)
def test_mistakes_get_one_line(plan, config, changes, flags, cause):
    assert cause in plan(config(**changes), *flags).error()
