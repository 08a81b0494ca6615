"""Stage 7: compiles the microkernels, then has IREE generate the rest, plan memory and link."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from kernmill.errors import CompileError
from kernmill.runtime.artifact.manifest import Plan, Signature
from kernmill.runtime.workers import thread_map
from kernmill.targets import Target, host, toolchain
from kernmill.targets.toolchain import cpu, spirv

_SOURCE, _TRANSLATED, _OUTPUT = "module.mlir", "translated.mlir", "module.vmfb"
_HAL = "hal.mlir"
_FROM_HAL = _HAL, "--compile-from=hal"
_FOLDER = "$OBJECTS"  # Stands in the stored module for the folder of the objects.
_OBJECTS = {"cpu": "o", "cuda": "cubin", "hip": "hsaco"}
# For the devices that have launch plans: IREE's name for its code, and the suffix of its files.
_GENERATED = {"cuda": ("cuda_nvptx_fb", "ptx"), "hip": ("rocm_hsaco_fb", "hsaco")}
# What changes the code that IREE has generated, before IREE links it.
_MENDS = {"cpu": cpu.keeping_subnormals, "vulkan": spirv.without_read_only_marks}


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
    has_regions: bool = True,
    add_exports: Callable[[str], str] | None = None,
) -> tuple[bytes, dict[str, Signature], dict[str, bytes]]:
    """Returns the .vmfb, the signatures with their launch plans, and the members to add to it.

    `add_exports` changes the module's text at its HAL stage.
    The members hold IREE's input, from which a later release can rebuild for a newer IREE.
    """
    compile_kernel = partial(toolchain.compile_kernel, target=target)
    objects = thread_map(compile_kernel, kernels.values(), host.usable_cores())
    files = dict(zip((object_file(name, target) for name in kernels), objects, strict=True))
    members = {f"kernmill/{name}": data for name, data in files.items()}
    members[f"kernmill/{_SOURCE}"] = module.encode()
    files[_SOURCE] = module.replace(_FOLDER, ".").encode()
    # Launches alone are written as IREE's early passes would leave them.
    start: Sequence[str] = (_SOURCE,) if has_regions else (_SOURCE, "--compile-from=flow")
    if has_regions and target.device in _MENDS:
        stage = "--compile-to=executable-targets"
        text = toolchain.iree_compile(target, files, *start, stage, "-o", _TRANSLATED)[_TRANSLATED]
        files[_TRANSLATED] = _MENDS[target.device](text, target)
        start = _TRANSLATED, "--compile-from=executable-targets"
    if target.device in _GENERATED:
        hal, plans, generated = _hal_with_plans(files, start, signatures, target)
        for file, image in generated.items():
            members[f"kernmill/{file}"] = image
            if file.endswith(".ptx"):
                emit(f"kernels/{file}", image.decode())
        signatures = {n: dataclasses.replace(s, plan=plans[n]) for n, s in signatures.items()}
        files, start = {_HAL: hal}, _FROM_HAL
    elif add_exports:
        files = toolchain.iree_compile(target, files, *start, "--compile-to=hal", "-o", _HAL)
    if add_exports:
        files, start = {_HAL: add_exports(files[_HAL].decode()).encode()}, _FROM_HAL
    vmfb = toolchain.iree_compile(target, files, *start, "-o", _OUTPUT)[_OUTPUT]
    return vmfb, dict(signatures), members


def _hal_with_plans(
    files: dict[str, bytes],
    start: Sequence[str],
    signatures: Mapping[str, Signature],
    target: Target,
) -> tuple[bytes, dict[str, Plan], dict[str, bytes]]:
    """Stops IREE twice on its way, to read its launches and the code that it has generated."""
    from kernmill.compiler.backend import launch_plan

    run, translated = partial(toolchain.iree_compile, target), _TRANSLATED
    translate = partial(run, files, *start, "--compile-to=executable-targets", "-o", translated)
    try:  # It saves launches, but IREE cannot always distribute what it has fused.
        first = translate("--iree-dispatch-creation-enable-aggressive-fusion=true")
    except CompileError:
        first = translate()
    stages = "--compile-from=executable-targets", "--compile-to=hal"
    dump = "--iree-hal-dump-executable-binaries-to=."
    second = run(files | first, translated, *stages, dump, "-o", _HAL)

    variant, suffix = _GENERATED[target.device]
    generated, members, ending = {}, {}, f"_{variant}.{suffix}"
    for image in (name for name in second if name.endswith(ending)):
        executable = image.removeprefix("module_").removesuffix(ending)
        if executable.endswith("_executable"):
            file = object_file(executable.removesuffix("_executable"), target)
        else:
            generated[file := f"{executable}.{suffix}"] = second[image]
        members[executable] = f"kernmill/{file}"
    exports = launch_plan.read_exports(first[translated].decode())
    plans = launch_plan.read_plans(second[_HAL].decode(), signatures, exports, members, target)
    return second[_HAL], plans, generated
