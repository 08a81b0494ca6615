"""Finds the loops of one function's machine code by its control flow, however it is laid out."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

_Graph = Mapping[int, Sequence[int]]  # Between the positions of instructions.


class Instruction(NamedTuple):
    address: int
    mnemonic: str
    operands: str
    target: int | None = None  # The address that a branch goes to.
    falls_through: bool = True  # False for a return, and for a branch without a condition.


def inner_loops(
    code: Sequence[Instruction], holding: Callable[[Instruction], bool]
) -> list[list[Instruction]]:
    """The loops that hold such an instruction, and no smaller loop that holds one."""
    wanted = {at for at, instruction in enumerate(code) if holding(instruction)}
    loops = [body for body in _loops(code) if body & wanted]
    inner = (body for body in loops if not any(other < body for other in loops))
    return [[code[at] for at in sorted(body)] for body in inner]


def _loops(code: Sequence[Instruction]) -> Iterator[set[int]]:
    """For each head, all that lies on a way from it back to it."""
    position = {instruction.address: at for at, instruction in enumerate(code)}
    forward, backward = defaultdict[int, list[int]](list), defaultdict[int, list[int]](list)
    for at, instruction in enumerate(code):
        if instruction.falls_through and at + 1 < len(code):
            forward[at].append(at + 1)
        if instruction.target in position:
            forward[at].append(position[instruction.target])
        for successor in forward[at]:
            backward[successor].append(at)
    for head, tails, below in _heads(forward):
        body, pending = {head}, tails
        while pending:
            if (at := pending.pop()) not in body and at in below:
                body.add(at)
                pending += backward[at]
        yield body


def _heads(graph: _Graph) -> Iterator[tuple[int, list[int], set[int]]]:
    """Searches in depth. Gives each head, the branches back to it, and all first reached by it."""
    order, tails = [0], defaultdict[int, list[int]](list)
    path, seen = {0: (0, iter(graph[0]))}, {0}
    while path:
        at = next(reversed(path))
        rank, successors = path[at]
        if (successor := next(successors, None)) is None:
            path.popitem()
            if at in tails:
                yield at, tails[at], set(order[rank:])
        elif successor in path:
            tails[successor].append(at)
        elif successor not in seen:
            path[successor] = len(order), iter(graph[successor])
            order.append(successor)
            seen.add(successor)
