"""Runs llama.cpp's converter on several checkpoints, for the price of one start.

python convert.py LLAMA_CPP FOLDER...

Each folder gets plain.gguf, and fused.gguf with every option that can fuse its tensors.
"""

import json
import runpy
import sys
import traceback
from pathlib import Path

source, *folders = map(Path, sys.argv[1:])
sys.path[:0] = [str(source), str(source / "gguf-py")]
main = runpy.run_path(str(source / "convert_hf_to_gguf.py"))["main"]
# It knows byte-level tokenizers by a hash of their output, and the tests' own are not in its list.
text_model = sys.modules["conversion.base"].TextModel
text_model.get_vocab_base_pre = lambda *_: "gpt-2"
text_model._set_vocab_glm = text_model._set_vocab_gpt2  # nor have they GLM's control tokens
base_model = sys.modules["conversion.base"].ModelBase
with_defaults = base_model.load_hparams


def load_hparams(folder, *rest, **options):
    """The defaults that transformers adds would make a dense Nemotron-H look like a mixture."""
    config = json.loads((folder / "config.json").read_text())
    return config if is_nemotron_h(folder) else with_defaults(folder, *rest, **options)


def is_nemotron_h(folder):
    return "NemotronHForCausalLM" in (folder / "config.json").read_text()


base_model.load_hparams = staticmethod(load_hparams)


def convert(folder, name, *flags):
    output = ["--outtype", "f32", "--outfile", str(folder / f"{name}.gguf")]
    if folder.name.startswith(("qwen3_5", "qwen3_next", "qwen4")):
        output.append("--no-mtp")  # transformers saves no draft head
    sys.argv[1:] = [str(folder), *output, *flags]
    main()


def convert_both(folder):
    convert(folder, "plain")
    # Asked to fuse experts that have no gates, it leaves out their up projections.
    experts = [] if is_nemotron_h(folder) else ["--fuse-gate-up-exps"]
    try:
        convert(folder, "fused", "--fuse-qkv", *experts)
    except ValueError:  # llama.cpp has fused experts for some architectures only
        convert(folder, "fused", "--fuse-qkv")


for folder in folders:
    try:
        convert_both(folder)
    except (Exception, SystemExit):  # only this folder's test should fail
        (folder / "error.txt").write_text(traceback.format_exc())
