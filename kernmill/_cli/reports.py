"""What the reporting commands find out. Each gives data for `--json`, and the same as text."""

import dataclasses
import os
import platform
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import kernmill
from kernmill import _cache
from kernmill.errors import Error
from kernmill.runtime.artifact.archive import read_library
from kernmill.runtime.artifact.manifest import FORMAT, Choice, call_text, parameter_text
from kernmill.runtime.drivers import cuda, devices
from kernmill.targets import REFUSED, TARGETS, Target, host, spirv, toolchain


class Report(NamedTuple):
    data: Any
    lines: list[str]
    healthy: bool = True


def explain(spec: Path, chosen: Sequence[Target]) -> Report:
    for target in chosen:
        toolchain.require(target)
    from kernmill import ops  # noqa: F401  (registers what traces are made of)
    from kernmill.compiler.frontend.spec_file import Spec
    from kernmill.compiler.pipeline import front_end

    source, lines = Spec(spec), []
    data: dict[str, Any] = {target.name: {} for target in chosen}
    for target in chosen:
        lines.append(target.name)
        for function in source.functions(target):
            with source.located(function.name), _cache.tuned(target):
                choices = front_end(function, target).choices
            data[target.name][function.name] = [dataclasses.asdict(choice) for choice in choices]
            lines += [f"  {function.name}", *_choice_lines(choices)]
    return Report(data, lines)


def tune(spec: Path, chosen: Sequence[Target]) -> Report:
    from kernmill._tune import search

    data, lines = {target.name: search.tune(spec, target) for target in chosen}, []
    for name, results in data.items():
        lines.append(name if results else f"{name}: these kernels have nothing to choose")
        for problem, result in results.items():
            best, rule = (1e6 * result["seconds"][result[key]] for key in ("chosen", "rule"))
            gain = "as the rule has it" if best == rule else f"against the rule's {rule:.1f}"
            lines += f"  {problem}", f"    {result['chosen']}: {best:.1f} µs, {gain}"
    return Report(data, lines)


def bench(spec: Path, chosen: Sequence[Target], *sizes: Any) -> Report:
    from kernmill._tune.bench import bench

    data, lines = {target.name: bench(spec, target, *sizes) for target in chosen}, []
    for name, found in data.items():
        (_, bandwidth), *peaks = found["peaks"].items()
        rates = (f"{kind} {rate / 1e9:,.0f} GOP/s" for kind, rate in peaks if rate)
        machine = found.get("gpu") or f"{found['threads']} thread{'s' * (found['threads'] > 1)}"
        lines.append(f"{name}, {machine}: {', '.join([f'{bandwidth / 1e9:,.0f} GB/s', *rates])}")
        rows, notes = [("entry", "sizes", "µs", "GB/s", "GOP/s", "of the roofline")], []
        for entry, point in ((e, p) for e, points in found["entries"].items() for p in points):
            at = " ".join(f"{size}={count}" for size, count in point["sizes"].items())
            if "skipped" in point:
                notes.append(f"{entry} is not timed at {at or 'its sizes'}: {point['skipped']}")
                continue
            moved, done = (point[key] / point["seconds"] / 1e9 for key in ("bytes", "operations"))
            figures = f"{1e6 * point['seconds']:,.1f}", f"{moved:,.1f}", f"{done:,.0f}"
            rows.append((entry, at, *figures, f"{point['share']:.0%}, {point['bound']}"))
        lines += (f"  {line}" for line in (*_table(rows), *notes))
    return Report(data, lines)


def inspect(library: Path) -> Report:
    data, lines = {}, []
    for artifact in read_library(library):
        manifest = artifact.manifest
        tools = ", ".join(f"{name} {version}" for name, version in manifest.tools.items())
        lines += [
            f"{manifest.target}: format {FORMAT}, {len(artifact.data):,} bytes",
            f"  needs {', '.join(manifest.features)}",
            f"  built by {tools}",
            f"  sha256 {artifact.digest}",
        ]
        entries = {}
        for name, entry in manifest.entries.items():
            parameters = {p.name: parameter_text(p) for p in entry.parameters}
            choices = [dataclasses.asdict(choice) for choice in entry.choices]
            entries[name] = {"parameters": parameters, "export": entry.export, "kernels": choices}
            lines.append(f"  {call_text(name, entry.parameters)}")
            lines += _choice_lines(entry.choices)
            lines += [f"    for stock IREE: {entry.export}"] * bool(entry.export)
        data[manifest.target] = {
            "format": FORMAT,
            "bytes": len(artifact.data),
            "sha256": artifact.digest,
            "features": manifest.features,
            "tools": manifest.tools,
            "entries": entries,
        }
    return Report(data, lines)


def _choice_lines(choices: Iterable[Choice]) -> Iterable[str]:
    for choice in choices:
        kernel = choice.tier if choice.kernel == choice.tier else f"{choice.kernel} ({choice.tier})"
        yield f"    {choice.call} -> {kernel}{', a slow path' * choice.slow}"
        yield from (f"      runs: {form}" for form in choice.forms)
        yield from (f"      not {name}: it {reason}" for name, reason in choice.passed_over)


def targets() -> Report:
    data: dict[str, Any] = {}
    rows = []
    for name, target in TARGETS.items():
        runs, builds = _runs_here(target), _builds_here(target)
        data[name] = {
            "supported": True,
            "runs_here": runs,
            "builds_here": builds,
            "features": target.features,
        }
        state = "runs here" if runs else "builds here" if builds else "no compiler here"
        rows.append((name, state, " ".join(target.features)))
    data |= {name: {"supported": False, "reason": reason} for name, reason in REFUSED.items()}
    return Report(data, _table([*rows, *((n, "unsupported", why) for n, why in REFUSED.items())]))


def ops() -> Report:
    from kernmill.compiler.specs import public_ops
    from kernmill.templates import KERNELS

    data, lines = {}, []
    for name, op in public_ops().items():
        formals = [p.replace(annotation=p.empty) for p in op.signature.parameters.values()]
        signature = str(type(op.signature)(formals))
        summary = (op.definition.__doc__ or "").strip().splitlines()[0]
        kernels = [k.name for k in KERNELS if k.op == name] + ["generated"] * op.generated
        data[name] = {
            "signature": signature,
            "summary": summary,
            "types": dict(op.types),
            "results": dict(op.results),
            "writes": op.writes,
            "kernels": kernels,
        }
        types = [(key, text + " (written)" * (key in op.writes)) for key, text in op.types.items()]
        results = [(f"-> {key}", text) for key, text in op.results.items()]
        table = _table([*types, *results, ("kernels", ", ".join(kernels))])
        lines += [f"{name}{signature}", f"  {summary}", *(f"    {row}" for row in table), ""]
    return Report(data, lines[:-1])


def doctor() -> Report:
    """Healthy if this machine can run artifacts. Missing compilers are reported, but no fault."""
    packages = dict.fromkeys(["iree-base-runtime", "numpy", *sum(toolchain.PACKAGES.values(), ())])
    versions = {package: toolchain.version(package) for package in packages}
    folder = _cache.folder()
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    writable = nearest.is_dir() and os.access(nearest, os.W_OK)
    problems = [] if writable else [f"{folder} is not writable"]
    settings = [f"{k}={v}" for k, v in sorted(os.environ.items()) if k.startswith("KERNMILL_")]
    try:
        cpu = devices.target_of("cpu").name
    except Error as why:
        cpu, problems = "none", [*problems, str(why)]
    try:
        driver = "{}.{}".format(*cuda.version())
        problems += filter(None, [cuda.outdated(versions)])
    except Error:
        driver = "none"
    adapters = {kind: found for kind in spirv.DEVICES if (found := _adapter(kind))}
    data = {
        "kernmill": kernmill.__version__,
        "python": platform.python_version(),
        "packages": versions,
        "cpu_target": cpu,
        "cores": host.usable_cores(),
        "gpus": [f"{name} {arch}" for name, arch in _gpus()],
        "cuda_driver": driver,
        "adapters": [f"{kind} {adapter}" for kind, adapter in adapters.items()],
        "can_build": [name for name, target in TARGETS.items() if _builds_here(target)],
        "cache": str(folder),
        "settings": settings,
        "problems": problems,
    }
    rows: list[tuple[str, str]] = []
    for key, value in data.items():
        if isinstance(value, dict):
            rows += ((name, version or "not installed") for name, version in value.items())
        else:
            text = ", ".join(value) or "none" if isinstance(value, list) else str(value)
            rows.append((key.replace("_", " "), text))
    return Report(data, _table(rows), healthy=not problems)


def _builds_here(target: Target) -> bool:
    return all(map(toolchain.version, toolchain.PACKAGES[target.device]))


def _runs_here(target: Target) -> bool:
    """Whether every artifact for it does. An older chip's may need too much shared memory."""
    if target.device == "cpu":
        return host.cpu_features().issuperset(target.features)
    if target.device in spirv.DEVICES:
        return _adapter(target.device) is not None
    return any(
        devices.features(name).issuperset(target.features)
        and any(
            t.shared_bytes >= target.shared_bytes for t in TARGETS.values() if arch in t.features
        )
        for name, arch in _gpus()
    )


def _adapter(kind: str) -> str | None:
    from kernmill.runtime import resident

    try:
        return resident.open_adapter(f"{kind}:0").name
    except Error:
        return None


def _gpus() -> list[tuple[str, str]]:
    found: list[tuple[str, str]] = []
    try:
        while True:
            name = f"cuda:{len(found)}"
            found.append((name, devices.gpu(name).arch))
    except Error:
        return found


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
