import itertools
import os

import pytest

from tests.disasters import fails_cleanly_on_full_disk, killed_at
from workbench import WorkbenchError
from workbench.base.files import OverwriteRule, atomic_folder, atomic_write, finish_commit


def rule(**options):
    return OverwriteRule("a note", lambda path: path.read_text().startswith("ours"), **options)


def write(path, text="ours", **options):
    with atomic_write(path, rule(**options)) as partial:
        partial.write_text(text)


def write_folder(path, files, remove=(), **options):
    with atomic_folder(path, rule(**options), remove=remove) as staging:
        for name, text in files.items():
            (staging / name).write_text(text)


def contents(folder, hidden=True):
    return {
        file.name: file.is_file() and file.read_text() for file in folder.iterdir() if hidden or file.name[0] != "."
    }


@pytest.mark.parametrize("theirs", [b"theirs", b"\xff\xfe\x00"])
def test_only_our_own_files_are_replaced_without_overwrite(tmp_path, theirs):
    (tmp_path / "a").touch(0o600)
    write(tmp_path / "a")
    write(tmp_path / "a", "ours again")
    (tmp_path / "b").write_bytes(theirs)
    with pytest.raises(WorkbenchError, match=r"not a note that workbench wrote.*overwrite=True"):
        write(tmp_path / "b")
    assert (tmp_path / "b").read_bytes() == theirs
    write(tmp_path / "b", overwrite=True)
    assert contents(tmp_path) == {"a": "ours again", "b": "ours"}
    assert (tmp_path / "a").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_source_is_never_replaced_under_any_name(tmp_path, link):
    write(tmp_path / "a")
    link(tmp_path / "a", tmp_path / "b")
    for name, source in itertools.product("ab", "ab"):
        with pytest.raises(WorkbenchError, match="depends on"):
            write(tmp_path / name, "new", overwrite=True, sources=[tmp_path / source])
    assert contents(tmp_path) == {"a": "ours", "b": "ours"}


def test_nothing_is_written_into_a_hub_cache(tmp_path):
    snapshot = tmp_path / "models--a--b" / "snapshots" / "123"
    snapshot.mkdir(parents=True)
    (tmp_path / "link").symlink_to(snapshot)
    with pytest.raises(WorkbenchError, match="Hugging Face cache"):
        write(tmp_path / "link" / "a", overwrite=True)
    with pytest.raises(WorkbenchError, match="Hugging Face cache"):
        write_folder(tmp_path / "link", {"a": "ours"}, overwrite=True)
    assert not contents(snapshot)


def test_one_foreign_file_refuses_a_whole_folder(tmp_path):
    write_folder(tmp_path, before := {"a": "ours", "b": "theirs"})
    with pytest.raises(WorkbenchError, match="overwrite=True"):
        write_folder(tmp_path, {"a": "ours 2", "b": "ours 2"})
    with pytest.raises(WorkbenchError, match="overwrite=True"):
        write_folder(tmp_path, {"a": "ours 2"}, remove=["b"])
    assert contents(tmp_path) == before


@pytest.mark.parametrize("old", [{}, {"a": "ours 1", "b": "ours 1", "stale": "ours 1", "notes": "theirs"}])
def test_a_kill_at_any_step_leaves_the_old_folder_or_the_new(tmp_path, old):
    files, outcomes = {"a": "ours 2", "b": "ours 2", "c": "ours 2"}, set()
    new = files | ({"notes": "theirs"} if old else {})
    for step in itertools.count():
        folder = tmp_path / str(step) / "out"
        if old:
            write_folder(folder, old)
        if not killed_at(step, lambda folder=folder: write_folder(folder, files, ["stale"])):
            break
        seen = contents(folder, hidden=False) if folder.exists() else {}
        assert not {"ours 1", "ours 2"} <= set(seen.values())
        finish_commit(folder)
        seen = contents(folder, hidden=False) if folder.exists() else {}
        assert seen in (old, new)
        outcomes.add(seen == new)
        write_folder(folder, files, ["stale"])
        assert contents(folder) == new
        assert list(contents(folder.parent)) == ["out"]
    assert outcomes == ({False, True} if old else {False})


def test_the_next_write_clears_away_what_a_killed_one_left(tmp_path):
    write(tmp_path / "a")
    for step in itertools.count():
        killed_at(step, lambda: write(tmp_path / "a", "ours 2"))
        if list(tmp_path.glob(".*/a")):
            break
    assert (tmp_path / "a").read_text() == "ours"
    with atomic_write(tmp_path / "a") as running:
        running.write_text("ours 3")
        write(tmp_path / "a")
        assert list(tmp_path.glob(".*/a")) == [running]


def test_a_full_disk_keeps_the_earlier_files(tmp_path):
    write_folder(tmp_path, before := {"a": "ours", "b": "ours"})
    assert fails_cleanly_on_full_disk(100, lambda: write(tmp_path / "a", "x" * 200))
    assert fails_cleanly_on_full_disk(100, lambda: write_folder(tmp_path, {"a": "x", "b": "x" * 200}))
    assert contents(tmp_path) == before


def test_a_second_run_of_a_long_job_is_refused(tmp_path):
    with atomic_folder(tmp_path / "out", rule()) as staging:
        (staging / "a").write_text("first")
        with (
            pytest.raises(WorkbenchError, match="Another run"),
            atomic_folder(tmp_path / "out", rule(), resumable=True),
        ):
            pass
    assert contents(tmp_path / "out") == {"a": "first"}


def test_a_link_in_place_of_a_commit_moves_nothing(tmp_path):
    write_folder(tmp_path / "other", {"a": "theirs"})
    (tmp_path / ".workbench.commit").symlink_to(tmp_path / "other")
    finish_commit(tmp_path)
    assert contents(tmp_path / "other") == {"a": "theirs"}


def test_another_users_commit_in_a_shared_folder_moves_nothing(tmp_path, monkeypatch):
    write(tmp_path / "a")
    write_folder(tmp_path / ".workbench.commit", {"a": "theirs"})
    tmp_path.chmod(0o1777)
    monkeypatch.setattr(os, "getuid", lambda: tmp_path.stat().st_uid + 1)
    finish_commit(tmp_path)
    assert (tmp_path / "a").read_text() == "ours"
