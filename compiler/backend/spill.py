"""Kernels with more arguments than one of IREE's dispatches can carry.

IREE runs such a kernel *indirectly*: small launches first store the words that do not fit in a
temporary, from which a variant of the kernel reads them. A launch plan is not bound by IREE's
limit, so it launches the kernel itself, with every word as a parameter.
"""

from collections.abc import Iterable
from dataclasses import replace

from kernmill.compiler.backend.link import object_file
from kernmill.errors import CompileError
from kernmill.runtime.artifact.manifest import KernelLaunch, Plan
from kernmill.runtime.expr import Expr
from kernmill.targets import Target
from kernmill.templates.kernel import Launch
from kernmill.templates.operands import temporary
from kernmill.templates.render import Site, render
from kernmill.templates.symbolic import least

_DISPATCH_WORDS = 64  # IREE's limit on a dispatch's constants. It takes two for each temporary.
_COUNTS = 3  # Units, and on a CPU threads and workers, which are never spilled.
_STORED = _DISPATCH_WORDS - 2 - _COUNTS  # By one launch.


def dispatches(site: Site, target: Target) -> list[Site]:
    """What IREE runs for a site, in order."""
    room = _DISPATCH_WORDS - 2 * len(site.temporaries)
    if len(site.words) <= room:
        return [site]
    if (room := room - 2) < _COUNTS:
        raise CompileError(
            f"{site.launch.template} takes {len(site.temporaries)} temporaries, and a launch has"
            f" room for {_STORED // 2}: make several of them one tensor"
        )
    spilled, units = site.words[room:], least(site.words[0].value, 1)
    memory, stores = temporary("i32", len(spilled)), []
    for first in range(0, len(spilled), _STORED):
        words = {f"word{n}": word for n, word in enumerate(spilled[first : first + _STORED])}
        args = {"to": replace(memory, offset=first), **words}
        stores.append(render(Launch("spill.cc.j2", units, args, ("to",)), target))
    return [*stores, render(site.launch, target, spill=memory)]


def made_direct(plan: Plan, sites: Iterable[Site], target: Target) -> Plan:
    """IREE's launches, with each indirect kernel and its stores replaced by one of `sites`."""
    split = [(site, dispatches(site, target)) for site in sites]
    stores = {store.name for _, (*earlier, _) in split for store in earlier}
    direct = {last.name: site for site, (*earlier, last) in split if earlier}
    steps, spilled = [], list[Expr]()
    for step in plan.steps:
        if isinstance(step, KernelLaunch) and step.kernel in stores:
            spilled += step.arguments[3:]  # After the status block, the temporary and the units.
            continue
        if isinstance(step, KernelLaunch) and (site := direct.get(step.kernel)):
            at, image = 1 + len(site.temporaries), f"kernmill/{object_file(site.name, target)}"
            arguments = (*step.arguments[:at], *step.arguments[at + 1 :], *spilled)
            step, spilled = replace(step, image=image, kernel=site.name, arguments=arguments), []
        steps.append(step)
    return replace(plan, steps=tuple(steps))
