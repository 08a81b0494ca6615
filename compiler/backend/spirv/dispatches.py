"""Decides which linalg ops share a dispatch, and how its threads divide it.

Left to itself, IREE chooses fusions and tilings by shape, and some of them need more shared memory
than there is. Here a dispatch is one op, with a thread for each element that it computes, so what
builds for one shape builds for all.
"""

from typing import Any

from torch_mlir import ir
from torch_mlir.passmanager import PassManager

_THREADS = 64
# A map that is used once goes into its user. So the rows that a product gathers are never stored.
_FUSE = (
    "builtin.module(func.func(linalg-generalize-named-ops,linalg-fold-unit-extent-dims,"
    "canonicalize,linalg-fuse-elementwise-ops,linalg-fold-unit-extent-dims,canonicalize,cse))"
)


def form(module: Any) -> None:
    module.operation.walk(_drop_assertion)
    PassManager.parse(_FUSE).run(module.operation)
    module.context.allow_unregistered_dialects = True  # torch-mlir does not know IREE's.
    for function in module.body.operations:
        for op in list(function.regions[0].blocks[0].operations):
            if op.operation.name == "linalg.generic" and not _is_fill(op):
                op.attributes["compilation_info"] = ir.Attribute.parse(_tiling(op))
                _enclose(op)


def _drop_assertion(op: Any) -> Any:
    """A GPU cannot act on them, and they would keep a map alive after it has been fused."""
    if op.name == "cf.assert":
        op.erase()
    return ir.WalkResult.ADVANCE


def _is_fill(op: Any) -> bool:
    """IREE moves one into the reduction that starts from it."""
    return len(op.operands) == 1 and len(op.regions[0].blocks[0].operations) == 1


def _tiling(op: Any) -> str:
    """A workgroup lies along the last axis of the result that is long enough to fill half of it."""
    shape, loops = op.results[0].type.shape, op.attributes["indexing_maps"][len(op.operands) - 1]
    pairs = zip(loops.value.results, shape, strict=True)
    axes = {ir.AffineDimExpr(e).position: n for e, n in pairs if isinstance(e, ir.AffineDimExpr)}
    filling = {axis: n if 0 <= n < _THREADS // 2 else _THREADS // 2 for axis, n in axes.items()}
    along = max(reversed(filling), key=filling.__getitem__, default=None)
    # IREE moves the summed loops to the end, and leaves these sizes in their order.
    order = sorted(range(loops.value.n_dims), key=lambda axis: axis not in axes)
    group = [_THREADS if axis == along else int(axis in axes) for axis in order]
    thread = [int(axis == along) for axis in order]
    return (
        "#iree_codegen.compilation_info<"
        f"lowering_config = #iree_codegen.lowering_config<tile_sizes = {[group, thread]}>,"
        " translation_info = #iree_codegen.translation_info<"
        "pipeline = #iree_gpu.spirv_pipeline<BaseDistribute>"
        f" workgroup_size = [{_THREADS if axes else 1}, 1, 1]>>"
    )


def _enclose(op: Any) -> None:
    index, results = ir.IndexType.get(), list(op.results)
    with ir.InsertionPoint(op):
        sizes = []
        for start in list(op.operands)[-len(results) :]:
            for axis in (axis for axis, size in enumerate(start.type.shape) if size < 0):
                value = {"value": ir.IntegerAttr.get(index, axis)}
                number = ir.Operation.create("arith.constant", [index], attributes=value).result
                sizes.append(ir.Operation.create("tensor.dim", [index], [start, number]).result)
        segments = {"operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(sizes), 0])}
        types = [result.type for result in results]
        region = ir.Operation.create("flow.dispatch.region", types, sizes, segments, regions=2)
    for inside, outside in zip(results, region.results, strict=True):
        inside.replace_all_uses_with(outside)
    with ir.InsertionPoint(region.regions[0].blocks.append()):
        op.move_before(ir.Operation.create("flow.return", [], results))
