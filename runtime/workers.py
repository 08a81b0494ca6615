"""Runs Python jobs on threads.

`ThreadPoolExecutor` refuses all work once the main thread has returned, and a server's threads
may outlive it.
"""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def thread_map(job: Callable[[Item], Result], items: Iterable[Item], threads: int) -> list[Result]:
    """`job` of each item, on up to `threads` new threads, which have ended when this does.

    A failure or an interrupt drops the items that have not started.
    """
    tasks = [(item, Future[Result]()) for item in items]
    waiting, stop = iter(tasks), threading.Event()

    def work() -> None:
        while not stop.is_set() and (task := next(waiting, None)):
            item, future = task
            try:
                future.set_result(job(item))
            except BaseException as why:
                stop.set()
                future.set_exception(why)

    started = []
    try:
        for _ in range(min(threads, len(tasks))):
            (worker := threading.Thread(target=work)).start()
            started.append(worker)
        return [future.result() for _, future in tasks]
    finally:
        stop.set()
        for worker in started:
            worker.join()
