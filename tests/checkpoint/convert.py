"""Runs llama.cpp's converter on several checkpoints, for the price of one start.

python convert.py LLAMA_CPP FOLDER...

Each folder gets plain.gguf, and fused.gguf with every option that can fuse its tensors.
"""

import runpy
import sys
from pathlib import Path

source, *folders = map(Path, sys.argv[1:])
sys.path[:0] = [str(source), str(source / "gguf-py")]
main = runpy.run_path(str(source / "convert_hf_to_gguf.py"))["main"]
# It knows byte-level tokenizers by a hash of their output, and the tests' own are not in its list.
sys.modules["conversion.base"].TextModel.get_vocab_base_pre = lambda *_: "gpt-2"


def convert(folder, name, *flags):
    output = ["--outtype", "f32", "--outfile", str(folder / f"{name}.gguf")]
    sys.argv[1:] = [str(folder), *output, *flags]
    main()


for folder in folders:
    convert(folder, "plain")
    try:
        convert(folder, "fused", "--fuse-qkv", "--fuse-gate-up-exps")
    except ValueError:  # llama.cpp has fused experts for some architectures only
        convert(folder, "fused", "--fuse-qkv")
