"""After a cell, a large model's values are compared in idle time."""

import types

import pytest

from tests.models import mlp
from workbench import Workbench, widgets
from workbench.widgets import live
from workbench.widgets.kernel import Kernel, kernel


@pytest.fixture
def idle(monkeypatch):
    """The callbacks that wait in the kernel's event loop."""
    waiting = []
    monkeypatch.setattr(Kernel, "_loop", types.SimpleNamespace(call_later=lambda _, step: waiting.append(step)))
    monkeypatch.setattr(live, "_READ_AT_ONCE", 1)
    return waiting


@pytest.fixture
def tree():
    shown = widgets.LayerTree(Workbench(mlp()))
    shown.on_shown()
    shown.live.cell_ended()
    return shown


def test_the_end_of_a_cell_reads_no_weight_and_one_changed_value_is_noticed_afterwards(tree, idle, monkeypatch):
    read, checksums, editor = [], live.checksums, tree.live.editor
    monkeypatch.setattr(live, "checksums", lambda tensors: read.extend(tensors) or checksums(tensors))
    for changes in (False, True):
        read.clear()
        revision = editor.revision
        editor.context.model[4].weight.data[1, 1] += changes
        tree.live.cell_ended()
        assert not read
        idle.pop()()
        assert len(read) == 1
        while idle:
            idle.pop()()
        assert editor.revision == revision + changes


def test_the_next_cell_ends_the_comparison(tree, idle, monkeypatch):
    tree.live.cell_ended()
    monkeypatch.setattr(kernel(), "busy", False)
    kernel()._cell_started(types.SimpleNamespace(cell_id="next"))
    monkeypatch.setattr(live, "checksums", pytest.fail)
    idle.pop()()
    assert not idle


def test_a_frozen_flag_is_noticed_at_once(tree, idle):
    revision = tree.live.editor.revision
    tree.live.editor.context.model[0].requires_grad_(False)
    tree.live.cell_ended()
    assert tree.live.editor.revision > revision
