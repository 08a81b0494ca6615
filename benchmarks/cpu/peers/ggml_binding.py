"""ggml through ctypes. GGML_LIB_DIR names the folder of a build with -DGGML_NATIVE=ON."""

import ctypes
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.cpu.case import Unavailable
from benchmarks.cpu.weights import Grid

_P, _I, _L, _R = ctypes.c_void_p, ctypes.c_int, ctypes.c_int64, ctypes.c_float
_TYPES: dict[object, int] = {
    torch.float32: 0,
    torch.float16: 1,
    torch.bfloat16: 30,
    "Q4_0": 2,
    "Q8_0": 8,
    "Q3_K": 11,
    "Q4_K": 12,
    "Q5_K": 13,
    "Q6_K": 14,
}


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", ctypes.c_size_t), ("mem_buffer", _P), ("no_alloc", ctypes.c_bool))


@ctypes.CFUNCTYPE(None, _I, ctypes.c_char_p, _P)
def _log(level: int, text: bytes, _: object) -> None:
    if level in (3, 4):  # Warnings and errors.
        sys.stderr.write(text.decode(errors="replace"))


_SIGNATURES: dict[str, tuple[Any, ...]] = {  # Result type, then argument types.
    "init": (_P, _InitParams),
    "free": (None, _P),
    "log_set": (None, _P, _P),
    "new_tensor": (_P, _P, _I, _I, _P),
    "new_graph": (_P, _P),
    "build_forward_expand": (None, _P, _P),
    "get_data": (_P, _P),
    "nbytes": (_L, _P),
    "row_size": (_L, _I, _L),
    "quantize_chunk": (_L, _I, _P, _P, _L, _L, _L, _P),
    "cpu_has_avx2": (_I,),
    "cpu_has_neon": (_I,),
    "threadpool_params_init": (None, _P, _I),
    "threadpool_new": (_P, _P),
    "backend_cpu_init": (_P,),
    "backend_cpu_reg": (_P,),
    "backend_cpu_set_n_threads": (None, _P, _I),
    "backend_cpu_set_threadpool": (None, _P, _P),
    "backend_cpu_buffer_type": (_P,),
    "backend_cpu_buffer_from_ptr": (_P, _P, _L),
    "backend_get_device": (_P, _P),
    "backend_reg_get_proc_address": (_P, _P, ctypes.c_char_p),
    "backend_buft_name": (ctypes.c_char_p, _P),
    "backend_buffer_free": (None, _P),
    "backend_alloc_ctx_tensors_from_buft": (_P, _P, _P),
    "backend_tensor_alloc": (_I, _P, _P, _P),
    "backend_tensor_set": (None, _P, _P, _L, _L),
    "backend_graph_compute": (_I, _P, _P),
    "add": (_P, _P, _P, _P),
    "mul": (_P, _P, _P, _P),
    "mul_mat": (_P, _P, _P, _P),
    "mul_mat_id": (_P, _P, _P, _P, _P),
    "flash_attn_ext": (_P, _P, _P, _P, _P, _P, _R, _R, _R),
    "argsort_top_k": (_P, _P, _P, _I),
    "get_rows": (_P, _P, _P, _P),
    "soft_max": (_P, _P, _P),
    "swiglu": (_P, _P, _P),
    "reshape_3d": (_P, _P, _P, _L, _L, _L),
    "view_2d": (_P, _P, _P, _L, _L, _L, _L),
}


class Library:
    """The functions above, without their `ggml_` prefix, and one CPU backend."""

    def __init__(self) -> None:
        if not (folder := os.environ.get("GGML_LIB_DIR")):
            raise Unavailable("set GGML_LIB_DIR to the folder that holds libggml-cpu")
        paths = [Path(folder, f"libggml-cpu.{suffix}") for suffix in ("so", "dylib")]
        if not (path := next(filter(Path.exists, paths), None)):
            raise Unavailable("GGML_LIB_DIR holds no libggml-cpu")
        self._library = ctypes.CDLL(str(path.resolve()))
        self.log_set(_log, None)
        if not (self.cpu_has_avx2() or self.cpu_has_neon()):
            raise Unavailable("this ggml has no AVX2 or NEON: build it with -DGGML_NATIVE=ON")
        self.backend, threads = self.backend_cpu_init(), torch.get_num_threads()
        params = ctypes.create_string_buffer(4096)  # An opaque ggml_threadpool_params.
        self.threadpool_params_init(params, threads)
        self.backend_cpu_set_n_threads(self.backend, threads)
        self.backend_cpu_set_threadpool(self.backend, self.threadpool_new(params))

    def __getattr__(self, name: str) -> Any:
        function = getattr(self._library, f"ggml_{name}")
        function.restype, *arguments = _SIGNATURES[name]
        function.argtypes = arguments
        setattr(self, name, function)
        return function

    def repack_buffer_type(self) -> int:
        """The buffer type that interleaves rows on upload, as llama.cpp does by default."""
        name = b"ggml_backend_dev_get_extra_bufts"
        address = self.backend_reg_get_proc_address(self.backend_cpu_reg(), name)
        kinds = ctypes.CFUNCTYPE(ctypes.POINTER(_P), _P)(address)
        for kind in itertools.takewhile(bool, kinds(self.backend_get_device(self.backend))):
            if self.backend_buft_name(kind) == b"CPU_REPACK":
                return int(kind)
        raise Unavailable("this ggml cannot repack weights")

    def quantize(self, weight: Tensor, kind: str) -> Tensor:
        code, k, threads = _TYPES[kind], weight.shape[-1], torch.get_num_threads()
        rows = weight.view(-1, k)
        blocks = torch.empty(len(rows), self.row_size(code, k), dtype=torch.uint8)

        def convert(source: Tensor, target: Tensor) -> None:
            self.quantize_chunk(code, source.data_ptr(), target.data_ptr(), 0, len(source), k, None)

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(convert, rows.chunk(threads), blocks.chunk(threads)))
        return blocks


_library = cache(Library)


class Graph:
    """Owns the memory of one graph. Shapes are in torch's order; ggml's own are reversed."""

    def __init__(self) -> None:
        self.lib, self.weight_bytes = _library(), 0
        self._borrowed: list[Tensor] = []
        self._context = self._new_context()

    def op(self, name: str, *args: object) -> int:
        return int(getattr(self.lib, name)(self._context, *args))

    def borrow(self, source: Tensor) -> int:
        """A ggml tensor over a contiguous torch tensor's memory."""
        self._borrowed.append(source)
        tensor = self._new_tensor(self._context, source.dtype, source.shape)
        buffer = self._own(self.lib.backend_cpu_buffer_from_ptr(source.data_ptr(), source.nbytes))
        self.lib.backend_tensor_alloc(buffer, tensor, source.data_ptr())
        return tensor

    def weight(self, grid: Grid, kind: str, repack: bool) -> int:
        blocks = grid.converted(kind, lambda: self.lib.quantize(grid.dense, kind))
        return self.upload(blocks, kind, grid.shape, repack)

    def upload(self, blocks: Tensor, kind: str, shape: Sequence[int], repack: bool) -> int:
        """A weight from its bytes, as a GGUF file has them."""
        lib = self.lib
        place = lib.repack_buffer_type() if repack else lib.backend_cpu_buffer_type()
        context = self._new_context()
        tensor = self._new_tensor(context, kind, shape)
        self._own(lib.backend_alloc_ctx_tensors_from_buft(context, place))
        lib.backend_tensor_set(tensor, blocks.data_ptr(), 0, blocks.nbytes)
        self.weight_bytes += blocks.nbytes
        return tensor

    def finish(self, result: int) -> Callable[[], Tensor]:
        """A function that computes `result` and returns it flat."""
        lib, graph = self.lib, self.op("new_graph")
        lib.build_forward_expand(graph, result)
        self._own(self.op("backend_alloc_ctx_tensors_from_buft", lib.backend_cpu_buffer_type()))
        memory = (ctypes.c_char * lib.nbytes(result)).from_address(lib.get_data(result))
        out = torch.frombuffer(memory, dtype=torch.float32)

        def run() -> Tensor:
            if status := self.lib.backend_graph_compute(lib.backend, graph):  # Keeps `self` alive.
                raise RuntimeError(f"ggml status {status}")
            return out

        return run

    def _new_context(self) -> int:
        context = self.lib.init(_InitParams(1 << 20, None, True))
        weakref.finalize(self, self.lib.free, context)
        return int(context)

    def _new_tensor(self, context: int, kind: object, shape: Sequence[int]) -> int:
        extents = (_L * len(shape))(*reversed(shape))
        return int(self.lib.new_tensor(context, _TYPES[kind], len(shape), extents))

    def _own(self, buffer: int) -> int:
        weakref.finalize(self, self.lib.backend_buffer_free, buffer)
        return buffer
