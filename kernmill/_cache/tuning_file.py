"""The results of `kernmill tune`: tuning.json, in the cache's folder so that it travels with it."""

import json
from pathlib import Path

from kernmill._cache import shared_files
from kernmill.errors import ArtifactError
from kernmill.targets import Target

FORMAT = 1
NAME = "tuning.json"


def read(folder: Path, target: Target) -> dict[str, str]:
    """For each problem that was measured, the label of the choice that won."""
    return _targets(folder / NAME).get(target.name, {})


def record(folder: Path, target: Target, problem: str, label: str) -> None:
    path = folder / NAME
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with shared_files.locked(path.with_suffix(".lock")):
            targets = _targets(path)
            targets.setdefault(target.name, {})[problem] = label
            text = json.dumps({"format": FORMAT, "targets": targets}, indent=1, sort_keys=True)
            shared_files.replace({path: f"{text}\n".encode()})
    except OSError as why:
        raise ArtifactError(f"cannot write {path}: {why}. KERNMILL_CACHE sets the folder") from why


def _targets(path: Path) -> dict[str, dict[str, str]]:
    try:
        document = json.loads(path.read_bytes())
        if document["format"] != FORMAT:
            raise ValueError(
                f"it has format version {document['format']}, and this release reads {FORMAT}"
            )
        return {
            name: {problem: str(label) for problem, label in choices.items()}
            for name, choices in document["targets"].items()
        }
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as why:
        raise ArtifactError(f"cannot read {path}: {why}. KERNMILL_CACHE sets the folder") from None
    except (ValueError, LookupError, TypeError, AttributeError) as why:
        raise ArtifactError(f"cannot read {path}: {why}. Without it, builds use rules") from None
