"""The library functions that read from outside the process, where no guard can follow."""

from types import FrameType

from kernmill._jit.state import is_followed

_CLOCKS = "time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime"
_READERS = {  # By package.
    "time": {*_CLOCKS, *(f"{clock}_ns" for clock in _CLOCKS), "localtime", "gmtime"},
    "datetime": {"now", "utcnow", "today"},
    "io": {"open"},
    "_io": {"open", "read", "readline", "readlines"},
    "pathlib": {"open", "read_text", "read_bytes", "exists", "is_file", "stat"},
    "genericpath": {"exists", "isfile", "getmtime", "getsize"},
    "posix": {"urandom", "stat", "listdir"},
    "numpy": {"load", "loadtxt", "genfromtxt", "fromfile"},
    "torch": {"load"},
    "uuid": {"uuid1", "uuid4"},
}
NAMES = set[str]().union(*_READERS.values())


def reader(frame: FrameType, event: str, callee: object) -> str | None:
    """For a profile function: the name of such a function, if the traced code is calling it."""
    if event == "c_call":
        owner = getattr(callee, "__self__", None)
        kind = owner if isinstance(owner, type) else type(owner)
        module, name = callee.__module__ or kind.__module__, getattr(callee, "__name__", "")
    elif event == "call" and frame.f_back and not is_followed(frame.f_globals):
        module, name, frame = frame.f_globals["__name__"], frame.f_code.co_name, frame.f_back
    else:
        return None
    reads = name in _READERS.get(str(module).partition(".")[0], ())
    return f"{name}()" if reads and is_followed(frame.f_globals) else None
