"""What `load` gives."""

import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from kernmill.errors import ArgumentError, UnsupportedError

_OWN_MAPPING = 1 << 20


class Checkpoint(dict[str, Any]):
    """Tensors and `Weight`s by name.

    `config` is the folder's config.json, or a GGUF file's metadata. `act_quant` has, for each
    weight whose activations the checkpoint quantizes, that option of `ops.linear`. `unread` has,
    for each tensor of a GGUF type that has no decoder, the error that asking for it raises.
    """

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.config = config
        self.act_quant: dict[str, str] = {}
        self.unread: dict[str, str] = {}

    def __missing__(self, name: str) -> NoReturn:
        if name in self.unread:
            raise UnsupportedError(f"{name}: {self.unread[name]}")
        raise KeyError(name)


class Unread(NamedTuple):
    """In place of a tensor that cannot be decoded."""

    why: str


class Item(NamedTuple):
    """A tensor or a weight that is yet to be read."""

    name: str
    size: int  # On disk.
    read: Callable[[], tuple[Any, str | None]]  # Also gives its `act_quant`.


@contextmanager
def blaming(what: object) -> Iterator[None]:
    """Errors begin with the name of a file or a tensor."""
    try:
        yield
    except (ArgumentError, UnsupportedError) as why:
        raise type(why)(f"{what}: {why}") from None


def read_bytes(path: Path, start: int, size: int) -> Any:
    """A tensor's, as a torch tensor."""
    import torch

    if size < _OWN_MAPPING:
        data = torch.empty(size, dtype=torch.uint8, device="cpu")
    else:  # Freed on the heap, it would leave a hole that the next is too large for.
        data = torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=torch.uint8)
    with path.open("rb") as file:
        file.seek(start)
        check_end(start + size, start + file.readinto(data.numpy().data))
    return data


def check_end(end: int, length: int) -> None:
    """Of a tensor, in a file of that length."""
    if end > length:
        raise ArgumentError(
            f"the file is truncated: it has {length} bytes, and this tensor ends at {end}"
        )
