"""llama.cpp on a whole model. LLAMA_CPP_DIR names the source that GGML_LIB_DIR was built from."""

import ctypes
import os
import subprocess
import sys
import tempfile
import weakref
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.cpu.case import Case, Unavailable
from benchmarks.cpu.models import Generation, checkpoint

_P, _I = ctypes.c_void_p, ctypes.c_int


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


def _folder(variable: str) -> Path:
    if not (name := os.environ.get(variable)):
        raise Unavailable("set LLAMA_CPP_DIR to llama.cpp's source, and GGML_LIB_DIR to its build")
    return Path(name).resolve()


@cache
def _driver() -> ctypes.CDLL:
    source, build = _folder("LLAMA_CPP_DIR"), _folder("GGML_LIB_DIR")
    path = Path(_scratch().name, "driver.so")
    flags = ["-w", "-shared", "-fPIC", f"-I{source}/include", f"-I{source}/ggml/include"]
    libraries = [f"-L{build}", f"-Wl,-rpath,{build}", "-lllama"]
    subprocess.run(
        ["cc", *flags, Path(__file__).with_suffix(".c"), *libraries, "-o", path], check=True
    )
    driver = ctypes.CDLL(str(path))
    driver.open_model.restype = driver.run.restype = _P
    driver.close_model.argtypes, driver.run.argtypes = [_P], [_P, _P, _I, _I]
    return driver


@cache
def _gguf(bits: int) -> Path:
    """The model as llama.cpp's own converter and quantizer write it."""
    path = Path(_scratch().name, f"{bits}.gguf")
    if bits == 16:
        script = _folder("LLAMA_CPP_DIR") / "convert_hf_to_gguf.py"
        command = [sys.executable, script, checkpoint(), "--outtype", "bf16", "--outfile", path]
        subprocess.run(command, check=True, capture_output=True)
    elif _driver().quantize(bytes(_gguf(16)), bytes(path), bits):
        raise RuntimeError("llama.cpp could not quantize the model")
    return path


def generation(work: Generation, flash_attention: bool) -> Case:
    driver, tokens, threads = _driver(), work.tokens.int(), torch.get_num_threads()
    if not (
        context := driver.open_model(bytes(_gguf(work.bits)), len(tokens), threads, flash_attention)
    ):
        raise RuntimeError("llama.cpp could not load the model")

    def run() -> int:
        return driver.run(context, tokens.data_ptr(), len(tokens), work.step)

    def result(logits: int) -> Tensor:
        memory = (ctypes.c_float * work.vocabulary).from_address(logits)
        return work.centered(torch.frombuffer(memory, dtype=torch.float32))

    weakref.finalize(run, driver.close_model, context)
    return Case(run, result=result)
