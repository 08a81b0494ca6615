"""Turns a launch into one self-contained C++ source file, and says how to call it."""

import hashlib
import re
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any, NamedTuple

import jinja2

from kernmill.errors import CompileError
from kernmill.targets import Target
from kernmill.templates.kernel import Launch
from kernmill.templates.operands import Real, Storage, View, Wide, temporary
from kernmill.templates.symbolic import Size, ceil_div, least, most, plain, round_up, symbol

MAX_WORDS = 960  # A GPU kernel's 4 KiB of parameters, less the 256 bytes that HIP may add.
PLUGIN_TEMPLATES: dict[str, str] = {}  # Their text, by "module:file".
_NAME = "KERNEL_NAME"


class _Environment(jinja2.Environment):
    def join_path(self, template: str, parent: str) -> str:
        """A plug-in's template includes its own neighbours before ours."""
        neighbour = f"{parent.partition(':')[0]}:{template}"
        return neighbour if neighbour in PLUGIN_TEMPLATES else template


@cache
def environment() -> jinja2.Environment:
    own = jinja2.PackageLoader("kernmill.templates", "")
    found = _Environment(
        loader=jinja2.ChoiceLoader([jinja2.DictLoader(PLUGIN_TEMPLATES), own]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    found.globals["round_up"] = round_up
    return found


class Word(NamedTuple):
    """One of a kernel's 32-bit parameters: a value's low half, or its high half."""

    name: str
    value: Size
    high: bool = False
    moves: bool = False  # It is an address or a float, and so is one of the call's inputs as given.


class Field(NamedTuple):
    """A member of `Args`, with the C++ expressions that fill it."""

    name: str
    type: str
    value: str


@dataclass
class Site:
    """A rendered launch. The kernel takes the status block, the temporaries, then the words."""

    launch: Launch
    device: str
    name: str = ""
    source: str = ""
    variables: dict[str, Any] = field(default_factory=dict)  # Those that it was rendered from.
    workers: Size = 1  # CPU threads that get work.
    temporaries: dict[Storage, str] = field(default_factory=dict)
    written: set[Storage] = field(default_factory=set)
    words: list[Word] = field(default_factory=list)
    _passed: dict[Size, str] = field(default_factory=dict)

    def narrow(self, name: str, value: Size, moves: bool = False) -> str:
        """A C++ expression for a value that fits 32 bits."""
        if isinstance(value := plain(value), int):
            return str(value)
        if value not in self._passed:
            self.words.append(Word(name, value, moves=moves))
            self._passed[value] = name
        return self._passed[value]

    def wide(self, name: str, value: Size, moves: bool = False) -> str:
        if isinstance(value := plain(value), int):
            return str(value)
        self.words += (
            Word(f"{name}_low", value, False, moves),
            Word(f"{name}_high", value, True, moves),
        )
        return f"join({name}_low, {name}_high)"

    def tensor(self, name: str, view: View, written: bool) -> Field:
        storage = view.storage
        if storage.name is None:
            base = self.temporaries.setdefault(storage, f"{name}_memory")
        else:
            base = self.wide(name, symbol(f"{storage.name}.address"), moves=True)
            base = base if self.device == "cpu" else f"in_global_memory({base})"
        if written:
            self.written.add(storage)
        element = f"{'' if written else 'const '}{view.dtype}"
        pointer = f"({element}*){base}"
        if view.offset != 0:
            pointer += f" + {self.wide(f'{name}_offset', view.offset)}"
        sizes = (self.narrow(f"{name}_size{i}", n) for i, n in enumerate(view.shape))
        strides = (self.wide(f"{name}_stride{i}", s) for i, s in enumerate(view.strides))
        value = f"{{{pointer}, {{{', '.join(sizes)}}}, {{{', '.join(strides)}}}}}"
        return Field(name, f"Tensor<{element}, {len(view.shape)}>", value)

    def member(self, name: str, value: Any) -> Field:
        if isinstance(value, View):
            return self.tensor(name, value, name in self.launch.writes)
        if isinstance(value, Word):
            self.words.append(value._replace(name=name))
            return Field(name, "u32", name)
        if isinstance(value, Real):
            bits = self.narrow(f"{name}_bits", value.bits, moves=True)
            return Field(name, "float", f"as_float({bits})")
        if isinstance(value, Wide):
            return Field(name, "i64", self.wide(name, value.value))
        return Field(name, "i64", self.narrow(name, value))

    def counts(self) -> list[Size]:
        """The units, and the sizes that the kernel takes in one word."""
        return [self.words[0].value, *self._passed]


def fault_code(message: str) -> int:
    return zlib.crc32(message.encode()) >> 1 | 1


def fault_messages(sites: Iterable[Site]) -> dict[str, str]:
    """For a manifest: what each value of the status word means."""
    return {str(fault_code(text)): text for site in sites for text in site.launch.faults.values()}


def render(launch: Launch, target: Target, spill: View | None = None) -> Site:
    """With `spill`, the kernel reads its last words from that temporary, and not as parameters."""
    site, units = Site(launch, target.device), plain(launch.units * launch.when)
    site.words.append(Word("units", units))
    args = {name: value for name, value in launch.args.items() if value is not None}
    scratch = round_up(launch.scratch, 64)
    if target.device == "cpu":
        threads = symbol("cpu.threads")
        site.workers = most(1, least(threads, ceil_div(units, launch.grain)))
        site.words += Word("threads", threads), Word("workers", site.workers)
    fields = [site.member(name, value) for name, value in args.items()]
    if target.device == "cpu" and scratch:
        fields.append(site.tensor("scratch", temporary("u8", site.workers * scratch), True))
    if (needed := 2 + 2 * len(site.temporaries) + len(site.words)) > MAX_WORDS:
        raise CompileError(
            f"{launch.template} would need {needed} words of sizes, strides and addresses,"
            f" and a launch has room for {MAX_WORDS}: pass fewer tensors, or ones with fewer axes"
        )
    spilled = []
    if spill:
        site.temporaries[spill.storage] = "spilled_words"
        site.words, spilled = site.words[: -spill.size], site.words[-spill.size :]
    views = {name: value for name, value in args.items() if isinstance(value, View)}
    site.variables = {
        **launch.constants,
        "body": launch.template,
        "has": tuple(args),
        "dtypes": tuple((name, view.dtype) for name, view in views.items()),
        "fields": tuple(fields),
        "temporaries": tuple(site.temporaries.values()),
        "words": tuple(word.name for word in site.words),
        "spilled": tuple(word.name for word in spilled),
        "moving": tuple(word.name for word in site.words if word.moves),
        "faults": tuple((name, fault_code(text)) for name, text in launch.faults.items()),
        "grain": launch.grain,
        "team": launch.team,
        "cluster": launch.cluster,
        "brief": launch.brief,
        "scratch": scratch,
    }
    site.name, site.source = _source(target, tuple(site.variables.items()))
    return site


def text_of(
    jinja: jinja2.Environment, variables: Mapping[str, Any], target: Target, name: str
) -> str:
    template = jinja.get_template("cpu.cc.j2" if target.device == "cpu" else "cuda.cc.j2")
    try:
        return template.render(
            variables, dtypes=dict(variables["dtypes"]), target=target, name=name
        )
    except jinja2.TemplateError as why:
        raise CompileError(f"{variables['body']}: {type(why).__name__}: {why}") from why


@lru_cache(maxsize=256)
def _source(target: Target, items: tuple[tuple[str, Any], ...]) -> tuple[str, str]:
    """The name holds a digest of the text, so equal kernels share one name and one object."""
    variables = dict(items)
    text = text_of(environment(), variables, target, _NAME)
    stem = re.sub(r"\W", "_", variables["body"].removesuffix(".cc.j2"), flags=re.ASCII)
    name = f"{stem}_{hashlib.sha256(text.encode()).hexdigest()[:10]}"
    return name, text.replace(_NAME, name)
