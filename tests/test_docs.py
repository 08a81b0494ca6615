"""The manual's examples run as they are written."""

import re
import runpy
from pathlib import Path

import pytest

from kernmill._cli import main

ROOT = Path(__file__).parents[1]
PAGES = [
    str(path.relative_to(ROOT))
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
    if "```python" in path.read_text() and path.name != "specs.md"
]


def blocks(page, language):
    found = re.findall(rf"(?ms)^```{language}\n(.*?)^```$", (ROOT / page).read_text())
    assert found
    return "\n".join(found)


@pytest.mark.filterwarnings("error::kernmill.SlowPathWarning")
@pytest.mark.parametrize("page", PAGES)
def test_python_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("example.py").write_text(blocks(page, "python"))
    runpy.run_path("example.py")


def test_the_generated_tables_are_current():
    generate = runpy.run_path(str(ROOT / "docs/generate.py"))
    assert generate["text"]() == generate["PAGE"].read_text(), "run python docs/generate.py"


@pytest.mark.parametrize(("language", "name"), [("toml", "spec.toml"), ("python", "spec.py")])
def test_spec_examples(language, name, tmp_path):
    (tmp_path / name).write_text(blocks("docs/specs.md", language))
    assert main(["compile", str(tmp_path / name), "--out", str(tmp_path)]) == 0
