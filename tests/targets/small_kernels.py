"""Runs a few lines of C++ on the SIMT emulator, with a target's instructions and nothing else."""

import numpy as np

from kernmill._emulator import build
from kernmill._emulator.memory import Launch, Memory
from kernmill.targets import TARGETS
from kernmill.templates.render import environment

# `Any` converts to whichever type of operand a builtin takes.
HIP = """namespace km {
using u32 = unsigned;
struct Any {
  u32* words;
  template <class T> operator T() const { T x; __builtin_memcpy(&x, words, sizeof(x)); return x; }
};"""


def run(target, body, threads=None, shared_bytes=0, **arrays):
    """The arrays as one block leaves them. `body` has `t`, and a pointer to each one's row t."""
    target, memory = TARGETS[target], Memory()
    if target.device == "cuda":
        start = environment().get_template("isa/cuda/primitives.h.j2").render(target=target)
    else:
        start = HIP
    rows = (f"u32* {name} = {name}_all + t * {x[0].nbytes // 4};" for name, x in arrays.items())
    source = f"""// A test.\n{start}
        void small_kernel({", ".join(f"u32* {name}_all" for name in arrays)}) {{
          const int t = machine::thread(); {" ".join(rows)}
          {body}
        }}}}"""
    library = build.kernel("small_kernel", build.for_host(source, target))
    places = [memory.place(x.tobytes()) for x in arrays.values()]
    memory.run(target, [Launch(library, 1, threads or target.warp, shared_bytes, places)])
    return {
        name: np.frombuffer(memory.read(place, x.nbytes), x.dtype).reshape(x.shape)
        for (name, x), place in zip(arrays.items(), places, strict=True)
    }
