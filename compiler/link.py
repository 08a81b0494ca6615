"""Stage 7: compiles the microkernels, then has IREE generate the rest, plan memory and link."""

import dataclasses
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from kernmill.runtime.manifest import Plan, Signature
from kernmill.runtime.workers import thread_map
from kernmill.targets import Target, host, toolchain

_SOURCE = "module.mlir"
_FOLDER = "$OBJECTS"  # Stands in the stored module for the folder of the objects.
_OBJECTS = {"cpu": "o", "cuda": "cubin", "hip": "hsaco"}
# For the devices that have launch plans: IREE's name for its code, and the suffix of its files.
_GENERATED = {"cuda": ("cuda_nvptx_fb", "ptx"), "hip": ("rocm_hsaco_fb", "hsaco")}


def object_file(kernel: str, target: Target) -> str:
    return f"{kernel}.{_OBJECTS[target.device]}"


def object_path(kernel: str, target: Target) -> str:
    return f"{_FOLDER}/{object_file(kernel, target)}"


def link(
    module: str,
    kernels: Mapping[str, str],
    signatures: Mapping[str, Signature],
    target: Target,
    emit: Callable[[str, str], None],
) -> tuple[bytes, dict[str, Signature], dict[str, bytes]]:
    """Returns the .vmfb, the signatures with their launch plans, and the members to add to it.

    The members hold IREE's input, from which a later release can rebuild for a newer IREE, and
    the kernels' source.
    """
    compile_kernel = partial(toolchain.compile_kernel, target=target)
    objects = thread_map(compile_kernel, kernels.values(), host.usable_cores())
    files = dict(zip((object_file(name, target) for name in kernels), objects, strict=True))
    texts = {_SOURCE: module, **{f"{name}.cc": source for name, source in kernels.items()}}
    members = {f"kernmill/{name}": data for name, data in files.items()}
    members |= {f"kernmill/{name}": text.encode() for name, text in texts.items()}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file, data in files.items():
            (folder / file).write_bytes(data)
        source, output = folder / _SOURCE, folder / "module.vmfb"
        source.write_text(module.replace(_FOLDER, "."), encoding="utf-8")
        if target.device not in _GENERATED:
            toolchain.iree_compile(target, source, "-o", output)
            return output.read_bytes(), dict(signatures), members
        plans, generated = _link_with_plans(source, output, signatures, target)
        for file, image in generated.items():
            members[f"kernmill/{file}"] = image
            if file.endswith(".ptx"):
                emit(f"kernels/{file}", image.decode())
        planned = {n: dataclasses.replace(s, plan=plans[n]) for n, s in signatures.items()}
        return output.read_bytes(), planned, members


def _link_with_plans(
    source: Path, output: Path, signatures: Mapping[str, Signature], target: Target
) -> tuple[dict[str, Plan], dict[str, bytes]]:
    """Stops IREE twice on its way, to read its launches and the code that it has generated."""
    from kernmill.compiler import launch_plan

    translated, hal, images = map(source.with_name, ("translated.mlir", "hal.mlir", "images"))
    toolchain.iree_compile(target, source, "--compile-to=executable-targets", "-o", translated)
    stages = "--compile-from=executable-targets", "--compile-to=hal"
    dump = f"--iree-hal-dump-executable-binaries-to={images}"
    toolchain.iree_compile(target, translated, *stages, dump, "-o", hal)
    toolchain.iree_compile(target, hal, "--compile-from=hal", "-o", output)

    variant, suffix = _GENERATED[target.device]
    generated, members = {}, {}
    for image in images.glob(f"*_{variant}.{suffix}"):
        executable = image.stem.removeprefix("module_").removesuffix(f"_{variant}")
        if executable.endswith("_executable"):
            file = object_file(executable.removesuffix("_executable"), target)
        else:
            generated[file := f"{executable}.{suffix}"] = image.read_bytes()
        members[executable] = f"kernmill/{file}"
    exports = launch_plan.read_exports(translated.read_text())
    plans = launch_plan.read_plans(hal.read_text(), signatures, exports, members, target)
    return plans, generated
