"""Everything that kernmill raises or warns about. Any module may import this one."""

import difflib
from collections.abc import Iterable, Mapping


class Error(Exception):
    """The base of every kernmill error."""


class SpecError(Error):
    """A spec file, or a function given to the compiler, is malformed."""


class ArgumentError(Error):
    """A call has an argument of the wrong type, shape, device or value."""


class UnsupportedError(Error):
    """The request is valid, but this release, target or host cannot serve it."""


class ArtifactError(Error):
    """A compiled artifact is missing, damaged or made for another machine."""


class CompileError(Error):
    """A tool of the toolchain failed, or is not installed."""


class SlowPathWarning(UserWarning):
    """A call gives the right result, but more slowly than a tuned kernel would."""


def _unknown(
    what: str, name: object, known: Iterable[str], spellings: Mapping[str, str] | None = None
) -> str:
    """A message for a name that is not among the known ones, with the nearest of those.

    `spellings` has other words, in lower case, for known names.
    """
    choices = list(known)
    meanings = {**(spellings or {}), **{choice.lower(): choice for choice in choices}}
    nearest = difflib.get_close_matches(str(name).lower(), meanings, n=1)
    hint = f"did you mean {meanings[nearest[0]]!r}? " if nearest else ""
    return f"unknown {what} {name!r}; {hint}expected one of: {', '.join(choices)}"
