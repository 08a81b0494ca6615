"""The route from functions to an artifact, stage by stage."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from kernmill.compiler.backend import entry, exports, signature, spill
from kernmill.compiler.backend.link import link, object_path
from kernmill.compiler.backend.lower import Lowered, lower
from kernmill.compiler.backend.spirv import entry as spirv_entry
from kernmill.compiler.frontend.function import Function
from kernmill.compiler.frontend.read import read
from kernmill.compiler.frontend.trace import trace
from kernmill.compiler.graph import Region
from kernmill.compiler.passes.place import place
from kernmill.compiler.passes.select import Selection, select
from kernmill.errors import CompileError, SpecError, UnsupportedError
from kernmill.runtime.artifact import manifest
from kernmill.runtime.artifact.archive import Artifact
from kernmill.runtime.artifact.manifest import SMS, Manifest, Signature
from kernmill.runtime.executors.vm import function_name
from kernmill.targets import Target, spirv, toolchain
from kernmill.templates import listing
from kernmill.templates.kernel import Call
from kernmill.templates.render import Site, environment, fault_code, fault_messages

Emit = Callable[[str, str], None]  # Takes a file name and a stage's text.
# What the tools print where the program is at fault, and not the machine or the installation.
_CODEGEN_FAILURE = re.compile(r"torch-mlir cannot lower|\.mlir:.* error: |Stack dump")


def discard(name: str, text: str) -> None:
    """Stands for an `Emit` where nobody will read."""


def front_end(
    function: Function, target: Target, emit: Emit = discard, *, for_library: bool = False
) -> Selection:
    traced = trace(function, target)
    emit(f"{function.name}/1-export.py", traced.program.graph_module.print_readable(False))
    graph = read(function, traced)
    if graph.captured:  # Only `jit` has the closure at hand when the artifact is called.
        captured: Any = graph.parameters[-1]
        raise SpecError(
            f"the function uses a tensor {captured.type} that is not an argument: make it one,"
            " since a library holds no tensors"
        )
    emit(f"{function.name}/2-graph.txt", str(graph))
    selection = select(graph, target)
    emit(f"{function.name}/3-selection.txt", "".join(f"{c}\n" for c in selection.choices))
    return replace(selection, meaning=graph.meaning()) if for_library else selection


def back_end(
    selections: Sequence[Selection],
    target: Target,
    emit: Emit = discard,
    *,
    for_library: bool = False,
) -> Artifact:
    """A library also exports its entries to stock IREE."""
    try:
        return _build(selections, target, emit, for_library)
    except CompileError as why:
        choices = (choice.call for selection in selections for choice in selection.choices)
        plain = ", ".join(call for call in choices if call.startswith("torch("))
        if not plain or not _CODEGEN_FAILURE.search(str(why)):
            raise
        raise UnsupportedError(f"no code can be generated for {plain} on {target.name}") from why


def _build(
    selections: Sequence[Selection], target: Target, emit: Emit, for_library: bool
) -> Artifact:
    tools = {"kernmill": toolchain.version("kernmill") or "unknown", **toolchain.require(target)}
    module = _Module(target, emit)
    for selection in selections:
        module.add(selection)
    add_exports = module.export() if for_library else None
    emit("module.mlir", text := module.text())
    kernels, calls = module.sites | module.direct, module.calls
    for name, site in kernels.items() if emit is not discard else ():
        for file, source in listing.files(site, calls[name], target) if calls[name] else ():
            emit(f"kernels/{file}", source)
    sources = {name: site.source for name, site in kernels.items()}
    has_regions = bool(module.regions)
    vmfb, signatures, members = link(
        text, sources, module.signatures, target, emit, has_regions, add_exports
    )
    for name, site in kernels.items():
        members[f"kernmill/{name}.cc"] = (listing.head(site, calls[name]) + site.source).encode()
    for name, described in signatures.items():
        if described.plan and module.direct:
            plan = spill.made_direct(described.plan, module.direct.values(), target)
            signatures[name] = replace(described, plan=plan)
    faults = module.all_faults()
    meanings = "".join(sorted(selection.meaning for selection in selections))
    program = meanings and hashlib.sha256(meanings.encode()).hexdigest()
    whole = Manifest(
        target.name, target.device, target.features, tools, faults, signatures, program
    )
    emit("manifest.json", json.dumps(json.loads(manifest.dumps(whole)), indent=1))
    return Artifact.assemble(vmfb, whole, members)


@dataclass
class _Module:
    """Entry points, and the kernels and regions that they share."""

    target: Target
    emit: Emit
    sites: dict[str, Site] = field(default_factory=dict)
    direct: dict[str, Site] = field(default_factory=dict)  # Those that only launch plans run.
    calls: dict[str, list[Call]] = field(default_factory=dict)  # Those that each kernel serves.
    regions: dict[str, Lowered] = field(default_factory=dict)
    signatures: dict[str, Signature] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)  # Those of generated code.
    functions: list[dict[str, object]] = field(default_factory=list)
    raw: dict[str, exports.RawFunction] = field(default_factory=dict)
    locator: Site | None = None

    def add(self, selection: Selection) -> None:
        is_spirv = self.target.device in spirv.DEVICES
        written, described = (self._generated if is_spirv else self._with_kernels)(selection)
        self.signatures[selection.graph.name] = described
        last = signature.thread_inputs(self.target)
        inputs = [*described.moving, *signature.fixed_inputs(selection.graph), *last, SMS]
        taken = {*described.moving, *described.fixed, *last, *[SMS] * described.takes_sms}
        integers = [(f"%input{n}", name) for n, name in enumerate(inputs) if name in taken]
        name = function_name(selection.graph.name)
        self.functions.append({"name": name, "entry": written, "integers": integers})
        meanings = [meaning for _, meaning in integers]
        self.raw[selection.graph.name] = exports.RawFunction(described, written.spans, meanings)

    def export(self) -> Callable[[str], str]:
        """Prepares for the entries' exports, and returns what adds them at the HAL stage."""
        if self.target.device not in spirv.DEVICES:
            self.locator = site = exports.locator(self.target)
            self.sites[site.name], self.calls[site.name] = site, []
        for name, described in self.signatures.items():
            self.signatures[name] = replace(described, export=exports.declaration(name, described))
        faults = self.all_faults()
        return partial(exports.added_to, functions=self.raw, faults=faults, target=self.target)

    def all_faults(self) -> dict[str, str]:
        return fault_messages(self.sites.values()) | self.faults

    def _with_kernels(self, selection: Selection) -> tuple[entry.EntryPoint, Signature]:
        graph = selection.graph
        placement = place(graph)
        launched = list(entry.instantiate(graph, placement, self.target))
        steps = list(entry.as_dispatched(launched, self.target))
        self.sites |= {site.name: site for site in entry.sites_of(steps)}
        if self.target.device != "cpu":
            self.direct |= {s.name: s for s in entry.sites_of(launched) if s.name not in self.sites}
        for call, sites in (step for step in (*launched, *steps) if not isinstance(step, Region)):
            for site in sites:
                self.calls.setdefault(site.name, []).append(call)

        last = *signature.thread_inputs(self.target), SMS
        inputs = [*signature.moving_inputs(graph, placement), *signature.fixed_inputs(graph), *last]
        written = entry.write_entry(steps, placement, inputs, self._lower, self.target)
        return written, signature.describe(graph, placement, steps, written, selection.choices)

    def _generated(self, selection: Selection) -> tuple[entry.EntryPoint, Signature]:
        written, described, faults = spirv_entry.write_entry(selection, self._define)
        self.faults |= {str(fault_code(message)): message for message in faults}
        return written, described

    def _lower(self, region: Region) -> Lowered:
        return self._define(region.body(), partial(lower, region))

    def _define(self, body: str, make: Callable[[str], Lowered]) -> Lowered:
        """Equal regions, such as those of a model's layers, are lowered once."""
        if body not in self.regions:
            lowered = self.regions[body] = make(f"region{len(self.regions)}")
            self.emit(f"regions/{lowered.name}.torch.mlir", lowered.torch_dialect)
            self.emit(f"regions/{lowered.name}.linalg.mlir", lowered.linalg)
        return self.regions[body]

    def text(self) -> str:
        template = environment().get_template("mlir/module.mlir.j2")
        counts = sorted({len(each.buffers) for each in self.signatures.values()})
        return template.render(
            vars(self), counts=counts, object_path=lambda name: object_path(name, self.target)
        )
