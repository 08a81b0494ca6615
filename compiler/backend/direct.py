"""A GPU function made of microkernels alone, linked without IREE.

`kernmill tune` measures with this, so that it needs only the microkernels' compiler. The result
has a launch plan and no IREE module, and is never stored.
"""

import dataclasses

from kernmill.compiler.backend import entry, signature
from kernmill.compiler.graph import Region
from kernmill.compiler.passes.place import place
from kernmill.compiler.passes.select import Selection
from kernmill.runtime.artifact.archive import Artifact
from kernmill.runtime.artifact.manifest import KernelLaunch, Manifest, Plan
from kernmill.runtime.dtypes import DTYPES
from kernmill.runtime.expr import Expr
from kernmill.targets import Target, toolchain
from kernmill.templates.operands import Storage, View
from kernmill.templates.render import Site, fault_messages
from kernmill.templates.symbolic import Size, round_up, to_expr


def link(selection: Selection, target: Target) -> Artifact:
    graph = selection.graph
    placement = place(graph)
    steps = list(entry.instantiate(graph, placement, target))
    assert not any(isinstance(step, Region) for step in steps)
    sites = entry.sites_of(steps)

    offsets: dict[Storage, Size] = {}
    scratch_bytes = 0
    for storage in dict.fromkeys(storage for site in sites for storage in site.temporaries):
        offsets[storage] = scratch_bytes
        element = 8 if storage.dtype == "f64" else DTYPES[storage.dtype].size  # No caller has f64.
        scratch_bytes += round_up(View.whole(storage).size * element + 1, 256)

    written = entry.EntryPoint([], (), dict.fromkeys(signature.fixed_inputs(graph), ""))
    described = signature.describe(graph, placement, steps, written, selection.choices)
    plan = Plan((), to_expr(scratch_bytes), tuple(_launch(site, offsets, target) for site in sites))
    faults = fault_messages(sites)
    entries = {graph.name: dataclasses.replace(described, plan=plan)}
    manifest = Manifest(target.name, target.device, target.features, {}, faults, entries)
    images = {site.name: toolchain.compile_kernel(site.source, target) for site in sites}
    return Artifact.assemble(b"", manifest, images)


def _launch(site: Site, offsets: dict[Storage, Size], target: Target) -> KernelLaunch:
    words: list[Expr] = [("shr", to_expr(word.value), 32 * word.high) for word in site.words]
    buffers = (("add", "scratch", to_expr(offsets[storage])) for storage in site.temporaries)
    grid, block = (words[0], 1, 1), (site.launch.team, 1, 1)
    arguments = ("status", *buffers, *words)
    overlaps = "pdl" in target.instructions
    return KernelLaunch(site.name, site.name, grid, block, site.launch.scratch, arguments, overlaps)
