"""Processes that take one cell at a time, so that a crash or a hang costs only that cell."""

import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing import connection, get_context
from typing import Any

from kernmill._conformance.cell import Cell

Work = Callable[[Cell], Cell]


def _serve(work: Work, pipe: Any) -> None:
    if sys.platform != "win32":
        os.setpgrp()  # So that its compilers and emulators can be ended with it.
    os.dup2(2, 1)  # What a driver prints must not get into the report.
    with suppress(EOFError, BrokenPipeError):
        while True:
            pipe.send(work(pipe.recv()))


class _Worker:
    def __init__(self, work: Work) -> None:
        context = get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(work, theirs))
        self.process.start()
        theirs.close()

    def begin(self, cell: Cell, seconds: float) -> None:
        self.cell, self.deadline = cell, time.monotonic() + seconds
        self.pipe.send(cell)

    def finish(self) -> Cell:
        """Unless it has an answer, the process is ended."""
        reason = "it ran out of time"
        if self.pipe.poll():
            with suppress(EOFError, OSError):
                return self.pipe.recv()
            self.process.join()
            code = self.process.exitcode or 0
            reason = f"it crashed: {signal.strsignal(-code) if code < 0 else f'status {code}'}"
        self.end(patience=0)
        return replace(self.cell, status="failed", reason=reason)

    def end(self, patience: float) -> None:
        self.pipe.close()
        self.process.join(patience)
        if self.process.is_alive() and self.process.pid:
            with suppress(AttributeError, ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.kill()
            self.process.join()


def each(work: Work, cells: Sequence[Cell], jobs: int, seconds: float) -> Iterator[Cell]:
    """The cells after `work`, as they finish. One that takes more than `seconds` has failed."""
    waiting, idle, busy = list(reversed(cells)), list[_Worker](), list[_Worker]()
    try:
        while waiting or busy:
            while waiting and len(busy) < jobs:
                busy.append(idle.pop() if idle else _Worker(work))
                busy[-1].begin(waiting.pop(), seconds)
            ready = connection.wait([worker.pipe for worker in busy], timeout=1)
            for worker in [w for w in busy if w.pipe in ready or w.deadline < time.monotonic()]:
                busy.remove(worker)
                cell = worker.finish()
                idle += [worker] * (not worker.pipe.closed)
                yield cell
    finally:
        for worker in (*busy, *idle):
            worker.end(patience=10 * (worker in idle))
