"""Times the import of a synthetic Q4_0 PowerInfer file of ReluLLaMA-7B's shape. Linux only.

It needs 9 GB of disk in the temporary folder.
"""

import tempfile
from pathlib import Path

import gguf
import numpy as np
from processes import watch

WIDTH, NEURONS, LAYERS, RANK, VOCABULARY = 4096, 11008, 32, 1024, 32000
KINDS = gguf.GGMLQuantizationType


def shapes() -> dict[str, tuple[int, ...]]:
    layer = {f"attn_{name}": (WIDTH, WIDTH) for name in ("q", "k", "v", "output")}
    layer |= {f"ffn_{name}": (NEURONS, WIDTH) for name in ("gate", "up", "down_t")}
    layer |= {"fc1": (RANK, WIDTH), "fc2": (NEURONS, RANK)}
    layer |= {"attn_norm": (WIDTH,), "ffn_norm": (WIDTH,)}
    outer = dict.fromkeys(("token_embd", "output"), (VOCABULARY, WIDTH)) | {"output_norm": (WIDTH,)}
    return outer | {
        f"blk.{n}.{name}": shape for n in range(LAYERS) for name, shape in layer.items()
    }


def write(path: Path) -> None:
    writer, rng = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    writer.add_context_length(2048)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(NEURONS)
    writer.add_block_count(LAYERS)
    writer.add_head_count(32)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([chr(0x20000 + index) for index in range(VOCABULARY)])
    made = {}  # layers share their bytes, which changes nothing about the time
    for name, shape in shapes().items():
        kind = KINDS.F32 if len(shape) == 1 else KINDS.Q6_K if name == "output" else KINDS.Q4_0
        if (shape, kind) not in made:
            # Bytes below 32 make small finite floats wherever a block keeps its scales.
            size = gguf.quant_shape_to_byte_shape(shape, kind)
            made[shape, kind] = rng.integers(16, 32, size, np.uint8)
        writer.add_tensor(f"{name}.weight", made[shape, kind], raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with path.open("r+b") as file:
        file.write(b"PWRI")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder, "synthetic.powerinfer.gguf"))
        run = watch(["prepare", str(path), "-o", f"{folder}/synthetic.hotcold"])
        print(
            f"{path.stat().st_size / 1e9:.2f} GB in {run.seconds:.0f} s, "
            f"with {run.anonymous / 1e9:.2f} GB beyond the page cache"
        )


if __name__ == "__main__":
    main()
