"""`kernmill cache`."""

import hashlib
import json
import multiprocessing
import os
import signal
import time

import processes
import pytest
from stand_in_entries import ARTIFACT, entries, fetch, files

from kernmill._cache import tuning_file
from kernmill._cli import main
from kernmill.targets import TARGETS

SIZE, KEY = len(ARTIFACT.data), "0" * 32


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Its entries were last used one, two and three days ago."""
    monkeypatch.setenv("KERNMILL_CACHE", str(tmp_path))
    for days, name in enumerate("abc", 1):
        fetch(name, target="x86-avx2" if name == "a" else "cuda-sm90")
        age(*tmp_path.glob(f"*/{name}-*"), days=days)
    return tmp_path


@pytest.fixture
def command(capsys):
    def run(*arguments):
        assert main(["cache", *arguments, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def age(path, days):
    os.utime(path, (time.time() - 86400 * days,) * 2)


def names(cache):
    return "".join(sorted(path.name[0] for path in entries(cache)))


def counts(entries=0, damaged=0, unfinished=0, size=None):
    size = entries * SIZE if size is None else size
    return {"entries": entries, "damaged": damaged, "unfinished": unfinished, "bytes": size}


def test_it_shows_each_target_and_changes_nothing(cache, command, capsys):
    before = {path: path.stat().st_mtime for path in files(cache)}
    targets = {"x86-avx2": counts(1), "cuda-sm90": counts(2)}
    assert command() == {"folder": str(cache), "targets": targets, "total": counts(3)}
    assert main(["cache"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["cuda-sm90", "2", "0", "0", f"{2 * SIZE:,}"] in rows
    assert before == {path: path.stat().st_mtime for path in files(cache)}


def test_a_missing_cache_is_empty_and_is_not_made(tmp_path, monkeypatch, command):
    monkeypatch.setenv("KERNMILL_CACHE", str(tmp_path / "none"))
    assert command()["total"] == command("prune", "--all")["removed"] == counts()
    assert not (tmp_path / "none").exists()


@pytest.mark.parametrize(
    ("options", "left"),
    [
        ("", "abc"),
        ("--older-than 2.5d", "ab"),
        ("--older-than 36h", "a"),
        (f"--max-size {2 * SIZE}", "ab"),
        (f"--max-size {2 * SIZE - 1}", "a"),
        ("--max-size 1GiB", "abc"),
        ("--max-size 1G --older-than 2.5d", "ab"),
        ("--all", ""),
    ],
)
def test_entries_go_by_age_or_size(options, left, cache, command):
    report = command("prune", *options.split())
    assert names(cache) == left
    assert (report["total"], report["removed"]) == (counts(len(left)), counts(3 - len(left)))


def test_a_hit_makes_an_entry_young(cache, command):
    fetch("c", build=None, target="cuda-sm90")
    command("prune", "--older-than", "1h")
    assert names(cache) == "c"


@pytest.mark.parametrize("options", ["--older-than 30", "--older-than=-1d", "--max-size 1X"])
def test_an_unclear_amount_deletes_nothing(options, cache, capsys):
    with pytest.raises(SystemExit):
        main(["cache", "prune", *options.split()])
    assert "expected a number and one of" in capsys.readouterr().err and names(cache) == "abc"


def test_damage_and_what_a_kill_left_go_but_a_newer_format_stays(cache, command):
    def killed():
        os.fsync = lambda descriptor: signal.raise_signal(signal.SIGKILL)
        fetch("d")

    damaged, newer, _ = entries(cache)
    damaged.write_bytes(b"12345")
    newer.write_bytes(b"new" + hashlib.sha256(b"new").hexdigest().encode())
    processes.join(processes.fork(killed), status=-signal.SIGKILL)
    assert command("prune")["removed"] == counts(damaged=1, unfinished=1, size=5 + SIZE)
    assert names(cache) == "ac" and files(cache) == entries(cache)


def test_nothing_goes_that_is_not_an_entry(cache, command):
    others = ["notes.txt", f"a-{KEY}.vmfb", f"mine/a-{KEY}.vmfb", "x86-avx2/x86-avx2.vmfb"]
    others += [f"x86-avx2/a-{KEY}.vmfb.bak", f"x86-avx2/b-{KEY}.vmfb/file", "x86-avx2/my.lock"]
    before = files(cache)
    for name in others:
        (cache / name).parent.mkdir(exist_ok=True)
        (cache / name).touch()
    (cache / f"x86-avx2/c-{KEY}.vmfb").symlink_to(cache / "notes.txt")
    tuning_file.record(cache, TARGETS["x86-avx2"], "problem", "choice")
    kept = sorted(set(files(cache)) - set(before))
    assert command("prune", "--all")["removed"] == counts(3)
    assert files(cache) == kept and cache / "tuning.json" in kept


def test_the_emulators_programs_go_unless_they_may_be_running(cache, command):
    (cache / "emulator").mkdir()
    for name, days in {f"old-{KEY}": 1, f"old-{KEY}.cc": 1, f"new-{KEY}": 0}.items():
        (cache / "emulator" / name).write_bytes(b"1")
        age(cache / "emulator" / name, days)
    assert command("prune", "--all")["targets"] == {"emulator": counts(1, size=1)}
    assert files(cache) == [cache / "emulator" / f"new-{KEY}"]


def test_a_running_build_keeps_its_files(cache, command):
    writing, resume = multiprocessing.Event(), multiprocessing.Event()

    def slow():
        os.fsync = lambda descriptor: (writing.set(), resume.wait(processes.HANG_SECONDS))
        assert fetch("d") == ARTIFACT

    builder = processes.fork(slow)
    try:
        assert writing.wait(processes.HANG_SECONDS)
        assert command("prune", "--all")["total"] == counts(unfinished=1, size=SIZE)
    finally:
        resume.set()
    processes.join(builder)
    assert names(cache) == "d"


def test_processes_go_on_while_it_prunes(cache, command):
    def serve():
        for number in range(40):
            assert fetch(f"entry{number % 4}") == ARTIFACT

    servers = [processes.fork(serve) for _ in range(3)]
    while any(server.is_alive() for server in servers):
        assert command("prune", "--all")["removed"]["damaged"] == 0
    for server in servers:
        processes.join(server)
