"""Compares the machine code of every conformance kernel between two commits.

    python tools/compare_code.py BASE [OTHER] [--target NAMES] [--case TEXT]

Without OTHER, BASE is compared with the working tree. The status is 1 if any code differs.
"""

import argparse
import io
import os
import pickle
import re
import struct
import subprocess
import sys
import tempfile
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kernmill import Error, UnsupportedError
from kernmill.targets import host

ROOT = Path(__file__).parents[1]
Kernels = dict[str, bytes]  # Their objects by name, in the order of their first launches.
Build = dict[tuple[str, str], Kernels]  # By target and case.

_SUBPACKAGES = ("compiler", "runtime", "targets", "templates")
_SECTION, _SYMBOL = struct.Struct("<II QQQQ I 4x Q 8x"), struct.Struct("<I BB H QQ")
# The sections that hold names, or whose size follows from theirs.
_OF_NAMES = re.compile(rb"\.(\w*strtab|dyn\w+|(gnu\.)?hash|note.*|relro_padding)")
_NO_BITS = 8


class Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    alignment: int


def without_names(elf: bytes) -> list[object]:
    """An object's sections, relocations and symbols, but for what a rename changes."""
    start, count, section_names = struct.unpack_from("<40x Q 12x HH", elf)
    sections = [*map(Section._make, _SECTION.iter_unpack(elf[start:][: count * _SECTION.size]))]
    contents = [bytearray(elf[each.offset :][: each.size]) for each in sections]

    def string(table: int, at: int) -> bytearray:
        return contents[table][at:].partition(b"\0")[0]

    kept: list[object] = []
    for section, content in zip(sections, contents, strict=True):
        title = string(section_names, section.name)
        if title.endswith(b".symtab"):
            for at, info, other, home, value, size in _SYMBOL.iter_unpack(content):
                name = string(section.link, at)
                value -= sections[home].address if home < count else 0
                kept.append((info, other, home, value, size, None if home else name))
                if name.endswith(b".kd"):  # AMD's descriptor holds the distance to the code.
                    contents[home][value + 16 : value + 24] = bytes(8)
        elif not _OF_NAMES.fullmatch(title):
            held = section.size if section.type == _NO_BITS else content
            kept.append((section.type, section.flags, section.alignment, held))
    return kept


def verdict(before: Kernels | None, after: Kernels | None) -> str:
    if before is None or after is None:
        return "added" if before is None else "removed"
    if [*before.values()] == [*after.values()]:
        return "identical"
    old, new = ([*map(without_names, side.values())] for side in (before, after))
    return "symbols only" if old == new else "different"


def report(before: Build, after: Build) -> Iterator[str]:
    """Each case that has changed, with the kernels that only one side has, and then the totals."""
    totals: dict[str, Counter[str]] = {}
    for target, case in before | after:
        old, new = before.get((target, case)), after.get((target, case))
        totals.setdefault(target, Counter())[found := verdict(old, new)] += 1
        if found not in ("identical", "symbols only"):
            yield f"{found}: {target} {case}"
        if old is not None and new is not None and found == "different":
            for sign, own, other in (("-", old, new), ("+", new, old)):
                others = [*map(without_names, other.values())]
                yield from (f"  {sign} {n}" for n in own if without_names(own[n]) not in others)
    for target, counts in totals.items():
        yield f"{target}: {', '.join(f'{count} {name}' for name, count in counts.items())}"


def build(commit: str | None, targets: list[str], case: str) -> Build:
    """In a process that imports the commit's package, with the user's objects but no tuning."""
    from kernmill.targets.toolchain import object_cache

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if commit:
            archive = _run("git", "-C", ROOT, "archive", "--format=zip", "--end-of-options", commit)
            zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)
            for package in _SUBPACKAGES:
                (folder / package).rename(folder / "kernmill" / package)
        settings = {
            "PYTHONPATH": os.pathsep.join([str(folder if commit else ROOT), str(ROOT / "tools")]),
            "KERNMILL_CACHE": str(folder / "cache"),
            "KERNMILL_OBJECT_CACHE": str(object_cache.home()),
            "KERNMILL_JIT": "1",
        }
        program = "import sys, compare_code; compare_code.dump(*sys.argv[1:])"
        command = sys.executable, "-P", "-c", program, folder / "built", case, *targets
        _run(*command, settings=settings)
        return pickle.loads((folder / "built").read_bytes())


def dump(file: str, wanted: str, *targets: str) -> None:
    """Runs on the package of either commit, so it uses as little of it as it can."""
    from tqdm import tqdm

    from kernmill._conformance import cases, prepare

    built: Build = {}
    cells = [(target, name) for target in targets for name in cases.BY_NAME if wanted in name]
    for target, name in tqdm(cells, unit="case", leave=False, disable=None):
        case = cases.BY_NAME[name]
        for args in case.calls():
            given = args | prepare.awkward_outputs(case, args)
            try:
                artifact = prepare.artifact_for(case.op, given, host.resolve(target))
            except UnsupportedError:
                continue
            archive = zipfile.ZipFile(io.BytesIO(artifact.data))
            objects = (n for n in archive.namelist() if n.endswith((".o", ".cubin", ".hsaco")))
            kernels = {Path(member).stem: archive.read(member) for member in objects}
            built.setdefault((target, name), {}).update(kernels)
    Path(file).write_bytes(pickle.dumps(built))


def _run(*command: str | Path, settings: dict[str, str] | None = None) -> bytes:
    environment = os.environ | (settings or {})
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("base", help="a commit")
    parser.add_argument("other", nargs="?", help="another (default: the working tree)")
    parser.add_argument("--target", default="host", help="names, separated by commas")
    parser.add_argument("--case", default="", help="only the cases with this text in their names")
    args = parser.parse_args()
    try:
        targets = [host.resolve(name) for name in args.target.split(",")]
        if generated := [t.name for t in targets if t.device not in ("cpu", "cuda", "hip")]:
            parser.error(f"{generated[0]} has no microkernels")
        names = [target.name for target in targets]
        before, after = (build(commit, names, args.case) for commit in (args.base, args.other))
    except Error as why:
        parser.error(str(why))
    except subprocess.CalledProcessError:
        return 2  # The program has said why.
    if not before and not after:
        parser.error(f"no case that these targets serve has {args.case!r} in its name")
    lines = [*report(before, after)]
    print(*lines, sep="\n")
    return any(line.startswith(("different", "removed")) for line in lines)


if __name__ == "__main__":
    raise SystemExit(main())
