"""The manual's examples run as they are written, and all that it points to exists."""

import doctest
import inspect
import re
import runpy
import shlex
from functools import cache
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import kernmill as km
from kernmill import _cli

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *(str(path.relative_to(ROOT)) for path in sorted(ROOT.glob("docs/**/*.md")))]
LANGUAGES = {"python", "console", "sh", "toml", "py", "cpp", "text"}
SOURCE_PATH = re.compile(
    r"(\.ci|benchmarks|compiler|docs|examples|kernmill|runtime|targets|templates|tests|tools)/[\w./-]*"
)
ARTIFACT_MEMBERS = {"kernmill/manifest.json", "kernmill/module.mlir"}


@cache
def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text())


def fences(page):
    """Each code block's language, the file that it names if any, and its token."""
    return [(*t.info.partition(" ")[::2], t) for t in tokens(page) if t.type == "fence"]


def blocks(page, language):
    found = [token.content for kind, _, token in fences(page) if kind == language]
    assert found
    return "\n".join(found)


def inline(page, *kinds):
    return [part for token in tokens(page) for part in token.children or () if part.type in kinds]


def links(page):
    """Each link inside the repository, as a path and an anchor."""
    for token in inline(page, "link_open", "image"):
        path, _, anchor = (token.attrs.get("href") or token.attrs["src"]).partition("#")
        if "://" not in path:
            yield (ROOT / page).parent.joinpath(path or Path(page).name).resolve(), anchor


def anchors(page):
    """As GitHub derives them from headings."""
    found = tokens(page)
    titles = (found[n + 1].content for n, t in enumerate(found) if t.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def pages_with(*languages):
    return [page for page in PAGES if any(kind in languages for kind, _, _ in fences(page))]


@pytest.mark.long
@pytest.mark.filterwarnings("error::kernmill.SlowPathWarning")
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.targets] if "/targets/" in page else [])
        for page in pages_with("python", "console")
        if page != "docs/specs.md"
    ],
)
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    variables = {"__name__": "__main__"}
    for language, file, token in fences(page):
        if language == "python":  # The padding makes a traceback show the page's own lines.
            source = "\n" * (token.map[0] + 1) + token.content
            exec(compile(source, ROOT / page, "exec"), variables)
        elif language == "toml" and file:
            Path(file).write_text(token.content)
        elif language == "console":
            for step in re.split(r"(?m)^\$ kernmill ", token.content)[1:]:
                command, _, expected = step.partition("\n")
                capsys.readouterr()
                assert _cli.main(shlex.split(command)) == 0
                output = capsys.readouterr().out
                assert doctest.OutputChecker().check_output(expected, output, doctest.ELLIPSIS)


@pytest.mark.parametrize(("language", "name"), [("toml", "spec.toml"), ("python", "spec.py")])
def test_spec_examples_build(language, name, tmp_path):
    (tmp_path / name).write_text(blocks("docs/specs.md", language))
    assert _cli.main(["compile", str(tmp_path / name), "--out", str(tmp_path)]) == 0


@pytest.mark.parametrize("page", pages_with("sh"))
def test_shell_commands_name_real_options_and_files(page):
    for line in blocks(page, "sh").replace("\\\n", "").splitlines():
        words = shlex.split(re.sub(r"^(\w+=\S* +)*| > .*", "", line), comments=True)
        match words:
            case ["kernmill", *arguments]:
                _cli._parser().parse_args(arguments)
            case ["make", target, *_]:
                assert f"\n{target}:" in (ROOT / "Makefile").read_text()
            case ["python", "-m", module, *_] if module.startswith("benchmarks"):
                path = ROOT / module.replace(".", "/")
                assert path.is_dir() or path.with_suffix(".py").is_file()
        assert all((ROOT / word).exists() for word in words if SOURCE_PATH.fullmatch(word)), line


@pytest.mark.parametrize("page", PAGES)
def test_code_blocks_have_a_language_and_quotes_are_exact(page):
    for language, file, token in fences(page):
        assert language in LANGUAGES, f"line {token.map[0] + 1}"
        if language == "py" and file:
            assert token.content in (ROOT / file).read_text()


@pytest.mark.parametrize("page", PAGES)
def test_links_and_source_paths_lead_somewhere(page):
    for path, anchor in links(page):
        assert path.exists()
        assert not anchor or anchor in anchors(path), path
    named = {t.content for t in inline(page, "code_inline") if SOURCE_PATH.fullmatch(t.content)}
    assert not [name for name in named - ARTIFACT_MEMBERS if not (ROOT / name).exists()]


def test_every_page_can_be_reached_from_the_readme():
    reached = [ROOT / "README.md"]
    for page in reached:
        reached += {path for path, _ in links(page) if path.suffix == ".md"} - set(reached)
    assert set(reached) == {ROOT / page for page in PAGES}


def test_the_api_page_has_every_public_name_and_the_real_signatures():
    listed = {t.content for t in inline("docs/python.md", "code_inline")}
    assert {f"km.{name}" for name in km.__all__} <= listed
    for function in (km.quantize, km.compile, km.load):
        formals = inspect.signature(function).parameters.values()
        bare = inspect.Signature([formal.replace(annotation=formal.empty) for formal in formals])
        assert f"km.{function.__name__}{bare}".replace("'", '"') in listed


def test_the_generated_tables_are_current():
    generate = runpy.run_path(str(ROOT / "docs/op_tables.py"))
    assert generate["text"]() == generate["PAGE"].read_text(), "run python docs/op_tables.py"
