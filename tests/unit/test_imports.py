"""Which part may import which, and what is public."""

import ast
import re
from pathlib import Path

import processes
import pytest

import kernmill as km
from kernmill.compiler.specs import OPS

ROOT = Path(__file__).parents[2]
LAYERS = ["kernmill", "compiler", "templates", "runtime", "targets"]  # Imports point rightwards.
COMPILERS = ["torch_mlir", "iree.compiler", "ziglang", "cuda.bindings"]
ADAPTERS = ("compat", "vllm", "sglang")


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_imports_point_down_only(layer):
    allowed = {*LAYERS[LAYERS.index(layer) :], "errors"}
    upward = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in (ROOT / layer).rglob("*.py")
        for name in imported_names(path)
        if (parts := [*name.split("."), ""])[0] == "kernmill" and parts[1] not in allowed
    ]
    assert not upward


def test_errors_is_a_leaf():
    assert not [n for n in imported_names(ROOT / "kernmill/errors.py") if "kernmill" in n]


@pytest.mark.parametrize(
    ("package", "absent"),
    [
        ("kernmill.targets", ["torch", *COMPILERS]),
        ("kernmill.runtime", ["torch", "jinja2", "sympy", *COMPILERS]),
        ("kernmill.templates", COMPILERS),
        ("kernmill.compiler.specs", COMPILERS),
    ],
)
def test_a_part_imports_without_what_it_must_not_need(package, absent):
    program = """
        import importlib, pkgutil, sys
        sys.modules.update(dict.fromkeys(sys.argv[2:]))  # Importing one of these now fails.
        package = importlib.import_module(sys.argv[1])
        for module in pkgutil.walk_packages(package.__path__, f"{sys.argv[1]}."):
            if module.name != "kernmill.runtime.call.gradients":  # Only torch brings it in.
                print(importlib.import_module(module.name).__name__)
    """
    assert processes.python(program, package, *absent).split()


def test_importing_the_package_loads_nothing_heavy():
    loaded = processes.python("import sys, kernmill; print(*sys.modules)").split()
    assert "kernmill" in loaded and not {"torch", "numpy", "iree"} & set(loaded)


def test_the_public_names_stay():
    """A release may add to these, but never remove one."""
    public = {
        km: "ArgumentError ArtifactError CompileError Error Library SlowPathWarning SpecError"
        " UnsupportedError Weight check_errors compile get_num_threads jit load ops precompile"
        " quantize set_num_threads distributed extend formats",
        km.ops: "fused_experts linear paged_attention rms_norm rotary_embedding silu_and_mul"
        " topk_softmax write_kv activation batched_linear causal_conv1d gated_activation"
        " gated_delta_rule grouped_linear hadamard_transform layer_norm merge_attention"
        " quantize_rows select_experts selective_scan sum_experts",
        km.formats: "Checkpoint cat from_awq from_compressed_tensors from_fp8 from_gguf from_gptq"
        " from_int8 from_mxfp4 from_mxfp8 from_nvfp4 from_sparse load stack",
        km.distributed: "Communicator all_gather all_reduce",
        km.extend: "Launch ceil_div kernel op temporary",
        km.Library: "entries pack target",
        km.Weight: "buffers dequantize descriptor device format group layout nbytes shape symmetric"
        " to",
    }
    for owner, names in public.items():
        assert set(names.split()) <= set(dir(owner))
    assert all(hasattr(km, name) for name in km.__all__)
    assert sorted(n for n in dir(km.ops) if not n.startswith("_")) == sorted(km.ops.__all__)


def test_the_ops_that_only_adapters_call_lie_apart():
    sources = (
        path for path in (ROOT / "kernmill").rglob("*.py") if path.parent.name not in ADAPTERS
    )
    others = "".join(path.read_text() for path in sources)
    for name, op in OPS.items():
        if op.definition.__module__.startswith("kernmill.") and not op.is_public:
            # `_attention` holds the definition of `paged_attention` too, and `_add_branch` is the
            # manual's example of an op.
            is_shared = name in ("_attention", "_add_branch") or bool(
                re.search(rf"\bops\.{name}\b", others)
            )
            assert is_shared != (".compat." in op.definition.__module__), name
