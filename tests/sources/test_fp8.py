"""Checkpoints in FP8 give the weights that transformers decodes from them."""

import shutil

import numpy as np
import pytest
import torch
from families import create, edit_json, edit_tensors, truth_of
from mixture_families import create_mixture
from newer_families import create_newer
from safetensors.torch import load_file, save_file
from test_mixture_families import TOKENS, logits_of
from tiny_transformers import save_model
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import hotcold
from hotcold.errors import ModelError
from hotcold.sources import fp8
from hotcold.sources.reader import Checkpoint
from hotcold.sources.source import locate

WEIGHTS, KEYS = "model.safetensors", "model.layers.1.self_attn.k_proj.weight"
E4M3 = torch.float8_e4m3fn
MINISTRAL = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 64]}


def compressed(**weights):
    group = {"weights": {"type": "float", "num_bits": 8} | weights, "targets": ["Linear"]}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


def quantized(weight, block, dtype=E4M3):
    """The codes, a scale for each block, and their product. A block's side of None is whole."""
    rows, columns = (side or whole for side, whole in zip(block, weight.shape[-2:], strict=True))
    grid = (*weight.shape[:-2], -(-weight.shape[-2] // rows), -(-weight.shape[-1] // columns))
    uneven = 1 + 3 * torch.rand(grid, generator=torch.Generator().manual_seed(0))
    scales = (uneven * weight.abs().max() / 400).bfloat16()
    spread = scales.float().repeat_interleave(rows, -2).repeat_interleave(columns, -1)
    spread = spread[..., : weight.shape[-2], : weight.shape[-1]]
    codes = (weight / spread).to(dtype)
    return codes, scales, codes.float() * spread


def is_projection(name):
    return ".layers." in name and name.endswith(("_proj.weight", "_proj")) and "vision" not in name


def in_fp8(folder, method, block, suffix, shape=None, dtype=E4M3, chosen=is_projection):
    """Quantizes a checkpoint, and returns a copy of it in which the same values are float32."""
    plain = shutil.copytree(folder, folder.with_name("plain"))
    stored, decoded = {}, {}
    for name, weight in load_file(folder / WEIGHTS).items():
        if chosen(name):
            stored[name], scales, decoded[name] = quantized(weight, block, dtype)
            stored[name + suffix] = scales if shape is None else scales.reshape(shape)
            for extra in ("activation_scale", "input_scale"):
                stored[
                    name.removesuffix("weight") + extra
                    if name.endswith("weight")
                    else f"{name}_{extra}"
                ] = torch.tensor(0.5)
    edit_tensors(folder / WEIGHTS, stored)
    edit_tensors(plain / WEIGHTS, decoded)
    edit_json(folder / "config.json", quantization_config=method)
    return plain


def assert_same_logits(*folders):
    assert np.array_equal(*(logits_of(Checkpoint(locate(folder))) for folder in folders))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_model(create("llama"), tmp_path_factory.mktemp("llama"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def test_ministral_prepares_and_matches_transformers(tmp_path):
    model = create_newer("ministral3-vision")
    folder = save_model(model, tmp_path / "model")
    plain = in_fp8(folder, MINISTRAL, (None, None), "_scale_inv", shape=())
    (text := tmp_path / "calibration.txt").write_text(" ".join(map(str, TOKENS * 2)))
    path = hotcold.prepare(folder, weights="f16", text=text, threads=1, quiet=True)
    with hotcold.load(path, threads=1, sparsity=0, context=128) as llm:
        logits = llm.logits(TOKENS, 10)
    assert np.abs(logits - truth_of(type(model).from_pretrained(plain))(TOKENS)).max() < 0.05


@pytest.mark.parametrize("block", [(None, None), (1, None), (100, 32)])
def test_decoding_is_that_of_transformers(block):
    weight = torch.randn(300, 96, generator=torch.Generator().manual_seed(0))
    codes, scales, _ = quantized(weight, block)
    found, grid = np.empty(weight.shape, np.float32), scales.float().numpy()
    stored = codes.view(torch.uint8).numpy().view(fp8.TYPES[0])
    block = fp8.fitting_block(found.shape, grid.shape, None)
    for rows in np.split(np.arange(300), [130]):  # across a block
        fp8.decode(stored[rows], rows, grid, block, out=found[rows[0] : rows[-1] + 1])
    assert np.array_equal(found, Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32))


@pytest.mark.parametrize(
    ("method", "block", "suffix", "options"),
    [
        (BLOCKS, (32, 64), "_scale_inv", {}),  # the last blocks overhang each matrix
        ({"quant_method": "fp8"}, (None, None), "_scale", {"shape": (1,)}),
        ({"quant_method": "fbgemm_fp8"}, (1, None), "_scale", {"shape": (-1,)}),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, (None, None), "_scale", {"shape": ()}),
        (compressed(strategy="channel"), (1, None), "_scale", {"dtype": torch.float8_e5m2}),
        (compressed(strategy="block", block_structure=[64, 64]), (64, 64), "_scale", {}),
        (
            BLOCKS,
            (32, 64),
            "_scale_inv",
            {"chosen": lambda name: "layers" not in name and "norm" not in name},
        ),
    ],
)
def test_each_kind_of_scale(folder, method, block, suffix, options):
    plain = in_fp8(folder, method, block, suffix, **options)
    edit_tensors(folder / WEIGHTS, {"model.layers.0.self_attn.k_scale": torch.tensor(0.5)})
    assert_same_logits(folder, plain)


@pytest.mark.parametrize(
    ("stacked", "block", "shape"),
    [(False, (32, 64), None), (True, (32, 64), None), (True, (None, None), (-1,))],
)
def test_experts(tmp_path, stacked, block, shape):
    model = create_mixture("qwen3_moe")
    folder = save_model(model, tmp_path / "model")
    if stacked:
        save_file(model.state_dict(), folder / WEIGHTS)
    assert_same_logits(folder, in_fp8(folder, BLOCKS, block, "_scale_inv", shape))


def test_weights_are_decoded_only_when_they_are_read(folder, monkeypatch):
    in_fp8(folder, BLOCKS, (32, 64), "_scale_inv")
    decode, shapes = fp8.decode, []

    def noted(weights, *rest, out):
        shapes.append(weights.shape)
        decode(weights, *rest, out=out)

    monkeypatch.setattr(fp8, "decode", noted)
    sites = Checkpoint(locate(folder)).weights(1).sites
    assert not shapes
    sites["down"].rows.decode()
    assert shapes == [(96, 200)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{KEYS}_scale_inv": None}, f"missing the tensor '{KEYS}_scale_inv'"),
        ({f"{KEYS}_scale_inv": torch.ones(5, 2)}, r"shape \(5, 2\), which does not fit \(48, 96\)"),
        ({f"{KEYS}_scale_inv": torch.ones(0, 2)}, r"shape \(0, 2\), which does not fit"),
        ({f"{KEYS}_scale_inv": torch.ones(2, 2).byte()}, "scale_inv' is uint8"),
        ({f"{KEYS}_scale_inv": torch.full((2, 2), torch.inf)}, "holds NaN or infinity"),
        ({KEYS: torch.full((48, 96), torch.nan).to(E4M3)}, "holds NaN or infinity"),
        ({KEYS: torch.ones(48, 96)}, f"does not account for: '{KEYS}_scale_inv'"),
        ({KEYS: torch.ones(48, 96).char()}, "is quantized to int8: use the original model"),
        ({"model.norm.weight": torch.ones(96).to(E4M3)}, "only a matrix"),
    ],
)
def test_bad_tensors_are_named(folder, changes, message):
    in_fp8(folder, BLOCKS, (32, 64), "_scale_inv")
    edit_tensors(folder / WEIGHTS, changes)
    with pytest.raises(ModelError, match=message):
        Checkpoint(locate(folder)).weights(1).sites["qkv"].rows.decode()


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (compressed(type="int"), "already quantized"),
        (compressed(num_bits=4), "already quantized"),
        (compressed(strategy="group"), "already quantized"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "already quantized"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "already quantized"),
        (BLOCKS | {"expert_dtype": "fp4"}, "already quantized"),
        (BLOCKS | {"weight_block_size": [128, 0]}, r"weight_block_size = \[128, 0\]"),
    ],
)
def test_other_quantization_is_refused_by_the_config(folder, method, message):
    edit_json(folder / "config.json", quantization_config=method)
    with pytest.raises(ModelError, match=f"config.json.*{message}"):
        Checkpoint(locate(folder))
