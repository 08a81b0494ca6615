"""The artifact file: a standard .vmfb, which is a zip archive, with members of our own added.

The archive's comment, the last 64 bytes of the file, is the SHA-256 of all that precedes it.
"""

import hashlib
import io
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from kernmill.errors import ArtifactError
from kernmill.runtime.artifact import manifest as manifests
from kernmill.runtime.artifact import manifest_checks
from kernmill.runtime.artifact.manifest import KernelLaunch, Manifest

_MANIFEST = "kernmill/manifest.json"
_DIGEST_LENGTH = 64


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data[:-_DIGEST_LENGTH]).hexdigest().encode()


def is_intact(data: bytes) -> bool:
    return data[-_DIGEST_LENGTH:] == _digest(data)


def _manifest_in(data: bytes) -> Manifest:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            manifest = manifests.loads(archive.read(_MANIFEST))
            manifest_checks.verify(manifest)
            for step in (s for e in manifest.entries.values() if e.plan for s in e.plan.steps):
                if isinstance(step, KernelLaunch):
                    archive.getinfo(step.image)
    except ArtifactError:
        raise
    except Exception as why:  # zipfile, zlib and json have a dozen kinds between them.
        raise ArtifactError(f"its manifest is malformed: {type(why).__name__}: {why}") from None
    return manifest


@dataclass(frozen=True)
class Artifact:
    manifest: Manifest
    data: bytes = field(repr=False)

    @classmethod
    def assemble(cls, vmfb: bytes, manifest: Manifest, members: Mapping[str, bytes]) -> Self:
        stream = io.BytesIO(vmfb)
        with zipfile.ZipFile(stream, "a") as archive:
            for name, data in {_MANIFEST: manifests.dumps(manifest).encode(), **members}.items():
                archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
            archive.comment = bytes(_DIGEST_LENGTH)
        blank = stream.getvalue()
        return cls(manifest, blank[:-_DIGEST_LENGTH] + _digest(blank))

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            data = path.read_bytes()
            if not is_intact(data):
                raise ArtifactError("it is damaged, or not kernmill's: its digest does not match")
            return cls(_manifest_in(data), data)
        except (ArtifactError, OSError, ValueError) as why:
            raise ArtifactError(f"cannot read {path}: {why}") from None

    @property
    def digest(self) -> str:
        return self.data[-_DIGEST_LENGTH:].decode()

    def member(self, name: str) -> bytes:
        with zipfile.ZipFile(io.BytesIO(self.data)) as archive:
            return archive.read(name)


def read_library(path: Path) -> list[Artifact]:
    """The artifacts in a library's folder, or the one in a file."""
    files = sorted(path.glob("*.vmfb")) if path.is_dir() else [path]
    if not files:
        raise ArtifactError(f"{path} holds no .vmfb file: build one with `kernmill compile`")
    return [Artifact.read(file) for file in files]
