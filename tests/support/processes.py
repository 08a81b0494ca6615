"""Runs Python in a process of its own, for tests of what is imported, cached or inherited."""

import multiprocessing
import os
import subprocess
import sys
import textwrap

HANG_SECONDS = 900


def start(*command, cwd=None, **settings):
    environment = os.environ | {name: str(value) for name, value in settings.items()}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(list(map(str, command)), cwd=cwd, env=environment, **pipes)


def finish(process, status=0):
    """The process's output and its error output, once it has ended with `status`."""
    with process:
        try:
            output, errors = process.communicate(timeout=HANG_SECONDS)
        finally:
            process.kill()
    assert process.returncode == status, f"status {process.returncode}\n{output}\n{errors}"
    return output, errors


def run(*command, **options):
    return finish(start(*command, **options))[0]


def python(source, *arguments, interpreter=sys.executable, **options):
    return run(interpreter, "-c", textwrap.dedent(source), *arguments, **options)


def fork(function, *arguments):
    """Start `function` in a copy of this process, which has paid for the imports."""
    child = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    child.start()
    return child


def join(child, status=0):
    child.join(HANG_SECONDS)
    found = child.exitcode
    child.kill()
    assert found == status, f"status {found}: see the captured stderr"
