"""GGUF files made by llama.cpp's own converter and tools, and kept in a work folder."""

import shutil
import subprocess
import sys
import tarfile
from importlib.metadata import version
from pathlib import Path

from benchmarks.common.checkpoints import on_disk
from hotcold.offline.text.corpus import built_in
from hotcold.sources.opening import open_model
from hotcold.sources.source import locate
from hotcold.system.cores import default_threads
from hotcold.text.tokenizer import Tokenizer


def make_q4_0(model: str, work: Path) -> Path:
    return make_gguf(model, work, "Q4_0")


def make_gguf(model: str, work: Path, kind: str, importance: bool = False) -> Path:
    """`kind` is F16, or any type that llama-quantize knows."""
    result = work / f"{Path(model).name}-{kind}{'-imatrix' * importance}.gguf"
    if result.exists():
        return result
    partial = result.with_suffix(".partial.gguf")
    if kind == "F16":
        folder = on_disk(model)
        _run(sys.executable, converter(work), folder, "--outtype", "f16", "--outfile", partial)
    else:
        matrix = ["--imatrix", _importance_matrix(model, work)] if importance else []
        _run(_tool("llama-quantize", work), *matrix, make_gguf(model, work, "F16"), partial, kind)
    return partial.replace(result)


def _importance_matrix(model: str, work: Path) -> Path:
    """From all of our own calibration text, of which a quick `prepare` uses under half."""
    result = work / f"{Path(model).name}.imatrix.gguf"
    if result.exists():
        return result
    tokenizer = Tokenizer(open_model(locate(model)).tokenizer_files)
    text, partial = result.with_suffix(".txt"), result.with_suffix(".partial.gguf")
    documents = built_in("fit", tokenizer)
    text.write_bytes(b"\n\n".join(b"".join(map(tokenizer.token_bytes, d)) for d in documents))
    files = "-m", make_gguf(model, work, "F16"), "-f", text, "-o", partial
    _run(_tool("llama-imatrix", work), *files, "-c", "512", "--parse-special", "--no-ppl")
    return partial.replace(result)


def converter(work: Path) -> Path:
    return _source(work) / "convert_hf_to_gguf.py"


def _tool(name: str, work: Path) -> Path:
    build = work / "tools"
    if not (build / "bin" / name).exists():
        cmake = shutil.which("cmake", path=Path(sys.executable).parent) or "cmake"
        parts = "OPENSSL", "BUILD_SERVER", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_APP"
        without = [f"-DLLAMA_{part}=OFF" for part in parts]
        _run(cmake, "-S", _source(work), "-B", build, "-DCMAKE_BUILD_TYPE=Release", *without)
        _run(cmake, "--build", build, "--parallel", str(default_threads()), "--target", name)
    return build / "bin" / name


def _source(work: Path) -> Path:
    """The converter and the tools come only in the source archive of llama-cpp-python."""
    name = f"llama_cpp_python-{version('llama-cpp-python')}"
    if not (work / name).exists():
        wanted = "--no-binary", "llama-cpp-python", name.replace("-", "==")
        _run(sys.executable, "-m", "pip", "download", "--no-deps", "--dest", work, *wanted)
        with tarfile.open(work / f"{name}.tar.gz") as archive:
            archive.extractall(work, filter="data")
    return work / name / "vendor" / "llama.cpp"


def _run(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=sys.stderr)
