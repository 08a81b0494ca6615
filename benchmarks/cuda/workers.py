"""Runs tasks in forked processes, so that they overlap, and so that a crash costs only one."""

import multiprocessing
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any

Task = Callable[[], dict[str, Any]]


class _Worker:
    def __init__(self, tasks: list[Task]) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        fork = multiprocessing.get_context("fork")
        self.process = fork.Process(target=_serve, args=(tasks, theirs), daemon=True)
        self.process.start()
        theirs.close()

    def result(self) -> dict[str, Any]:
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionResetError):
            self.process.join()
            return {"failed": f"its process ended with status {self.process.exitcode}"}

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


def _serve(tasks: list[Task], pipe: Connection) -> None:
    while True:
        task = tasks[pipe.recv()]
        try:
            pipe.send(task())
        except Exception:
            pipe.send({"failed": traceback.format_exc(-4)})


def run(
    tasks: list[Task], groups: list[list[int]], jobs: int
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each task's number and result, as they come. One worker does a whole group, in order.

    A worker whose task fails is replaced, as its CUDA context may be spoilt.
    """
    waiting = deque(deque(group) for group in sorted(groups, key=len, reverse=True))
    busy: dict[Any, tuple[_Worker, deque[int]]] = {}

    def assign(worker: _Worker, group: deque[int]) -> None:
        worker.pipe.send(group[0])
        busy[worker.pipe] = worker, group

    while waiting or busy:
        while waiting and len(busy) < jobs:
            assign(_Worker(tasks), waiting.popleft())
        for pipe in wait(list(busy)):
            worker, group = busy.pop(pipe)
            number, result = group.popleft(), worker.result()
            if group:
                waiting.appendleft(group)
            if waiting and "failed" not in result:
                assign(worker, waiting.popleft())
            else:
                worker.stop()
            yield number, result
