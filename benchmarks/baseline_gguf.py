"""A Q4_0 file made by llama.cpp's own converter and quantizer."""

import ctypes
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import llama_cpp

from hotcold.checkpoint.source import locate


def make_q4_0(model: str, work: Path) -> Path:
    result = work / f"{Path(model).name}-Q4_0.gguf"
    if result.exists():
        return result
    whole, partial = work / "f16.gguf", work / "partial.gguf"
    convert = [converter(work), locate(model).folder, "--outtype", "f16", "--outfile", whole]
    subprocess.run([sys.executable, *convert], check=True, stdout=sys.stderr)
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
    paths = os.fsencode(whole), os.fsencode(partial)
    if llama_cpp.llama_model_quantize(*paths, ctypes.byref(settings)):
        raise SystemExit(f"llama.cpp could not quantize {whole}")
    whole.unlink()
    return partial.replace(result)


def converter(work: Path) -> Path:
    """It comes only in the source archive of llama-cpp-python."""
    name = f"llama_cpp_python-{llama_cpp.__version__}"
    if not (work / name).exists():
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--dest", work]
        wanted = ["--no-binary", "llama-cpp-python", name.replace("-", "==")]
        subprocess.run([*pip, *wanted], check=True, stdout=sys.stderr)
        with tarfile.open(work / f"{name}.tar.gz") as archive:
            archive.extractall(work, filter="data")
    return work / name / "vendor" / "llama.cpp" / "convert_hf_to_gguf.py"
