import itertools
import os
import warnings

import pytest
import yaml

from tests.disasters import fails_cleanly_on_full_disk, killed_at
from tests.models import mlp
from workbench import Recipe, Workbench, WorkbenchError
from workbench.editing import autosave

NAMES = pytest.mark.parametrize("name", ["recipe.yaml", "recipe.json"])


def edits(path):
    return [step.edit for step in Recipe.load(path)]


def both(wb):
    with wb.transaction():
        wb.unfreeze("0"), wb.set_rates(0.1)


def session(wb):
    yield from (lambda: wb.freeze("0"), lambda: wb.prune(amount=0.5), lambda: both(wb), wb.undo, wb.undo, wb.redo)
    yield from (lambda: wb.freeze("2"), wb.undo, wb.undo, wb.undo, wb.redo, wb.redo)


@NAMES
def test_the_file_follows_edits_undo_and_redo_and_any_yaml_reader_agrees(tmp_path, name):
    wb = Workbench(mlp(), autosave=tmp_path / name)
    for action in session(wb):
        action()
        assert Recipe.load(tmp_path / name) == wb.recipe
        assert [step["edit"] for step in yaml.safe_load((tmp_path / name).read_text())["steps"]] == edits(
            tmp_path / name
        )
    assert os.listdir(tmp_path) == [name]


@NAMES
def test_a_death_after_any_byte_leaves_the_recipe_before_or_after(tmp_path, name, monkeypatch):
    path, states, write = tmp_path / name, [], autosave._write

    def watched(file, offset, data):
        before = path.read_bytes()
        if offset == len(before):  # an append, which a kill can stop anywhere
            states.extend(before + data[:count] for count in (*range(30), *range(30, len(data), 17)))
        write(file, offset, data)
        states.append(path.read_bytes())

    monkeypatch.setattr(autosave, "_write", watched)
    wb, seen = Workbench(mlp(), autosave=path), 0
    for action in session(wb):
        before = wb.recipe
        action()
        while states:
            (tmp_path / "dead").write_bytes(states.pop())
            assert Recipe.load(tmp_path / "dead") in (before, wb.recipe)
            seen += 1
    assert seen > 100


def test_an_edit_writes_as_much_after_a_long_history_as_after_a_short_one(tmp_path, monkeypatch):
    wb, written, write = Workbench(mlp(), autosave=tmp_path / "r.yaml"), [], autosave._write
    monkeypatch.setattr(autosave, "_write", lambda *given: (written.append(len(given[2])), write(*given)))
    wb.freeze("0")
    inode = (tmp_path / "r.yaml").stat().st_ino
    for _ in range(20):
        wb.unfreeze("0"), wb.freeze("0")
    assert written == written[:4] * 20
    assert (tmp_path / "r.yaml").stat().st_ino == inode


def test_what_earlier_kernels_wrote_is_kept_and_can_be_applied(tmp_path):
    path = tmp_path / "recipe.yaml"
    first = Workbench(mlp(), autosave=path)
    first.prune(amount=0.5), first.freeze("0")
    second = Workbench(mlp(), autosave=path)
    second.apply(path)
    second.undo()
    for _ in range(3):
        Workbench(mlp(), autosave=path).set_rates(0.1)
    kept = {file.name: edits(file) for file in tmp_path.iterdir()}
    assert kept == {
        "recipe.1.yaml": ["prune", "freeze"],
        "recipe.2.yaml": [],
        "recipe.3.yaml": ["set_rates"],
        "recipe.yaml": ["set_rates"],
    }


def test_a_kill_while_a_new_kernel_takes_over_loses_nothing(tmp_path):
    for step in itertools.count():
        path = tmp_path / str(step) / "recipe.yaml"
        Workbench(mlp(), autosave=path).freeze("0")
        was_killed = killed_at(step, lambda path=path: Workbench(mlp(), autosave=path).set_rates(0.1))
        assert ["freeze"] in map(edits, path.parent.glob("recipe*.yaml"))
        if not was_killed:
            break
    assert step > 3


def test_a_change_by_hand_during_the_session_is_kept(tmp_path):
    wb = Workbench(mlp(), autosave=tmp_path / "r.yaml")
    wb.freeze("0"), wb.freeze("2")
    mine = (tmp_path / "r.yaml").read_text() + "# my note\n"
    (tmp_path / "r.yaml").write_text(mine)
    wb.set_rates(0.1), wb.undo(), wb.undo()
    assert ((tmp_path / "r.1.yaml").read_text(), Recipe.load(tmp_path / "r.yaml")) == (mine, wb.recipe)


def test_another_file_is_refused_before_any_edit(tmp_path):
    (tmp_path / "config.yaml").write_text("lr: 0.1\n")
    with pytest.raises(WorkbenchError, match=r"config\.yaml.*Choose another path"):
        Workbench(mlp(), autosave=tmp_path / "config.yaml")


def test_a_full_disk_keeps_the_file_whole(tmp_path):
    wb = Workbench(mlp(), autosave=tmp_path / "r.yaml")
    wb.freeze("0")
    before = (tmp_path / "r.yaml").read_bytes()

    def edit():
        with warnings.catch_warnings(record=True, action="always") as told:
            wb.set_rates(0.1)
        raise WorkbenchError(str(told[0].message))

    assert fails_cleanly_on_full_disk(len(before) + 40, edit)
    assert (tmp_path / "r.yaml").read_bytes() == before
