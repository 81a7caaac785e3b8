import base64
import math

import numpy as np
import pytest
import torch

import workbench
from tests.widgets.fake_browser import Shown
from workbench import WorkbenchError
from workbench.views import timeline_map
from workbench.widgets import TimelineView


@pytest.fixture
def run(tmp_path):
    state = {f"blocks.{index}.$fc$.weight": torch.ones(2) for index in range(6)}
    for step in range(4):
        for index, name in enumerate(state):
            state[name] = state[name] * (math.nan if (index, step) == (4, 3) else 1 + index / 10)
        torch.save({"model": state, "step": 10 * step, "loss": 1 / (1 + step)}, tmp_path / f"{step}.pt")
    return workbench.timeline(tmp_path)


def colors(block):
    codes = np.frombuffer(base64.b64decode(block["codes"]), np.uint8).reshape(block["rows"], -1)
    return np.array(block["palette"])[codes]


def test_a_click_opens_the_diff_of_the_cell_that_was_on_screen(run):
    view = TimelineView(run)
    shown = Shown(view.panel)
    [block] = shown.blocks("timeline")
    marks = dict(block["marks"])
    assert (colors(block)[0, 1], colors(block)[4, 3]) == (marks["unchanged"], marks["NaN or Inf"])
    assert view.panel.answer({"view": block["view"], "cell": [2, 1]})[0] == [
        "blocks.2.$fc$ at step 10",
        "moved 20% since step 0 · norm 2.036 · zeros 0% · 1.pt · loss 0.5",
    ]
    view.panel.layers = "5"
    assert shown.blocks("timeline")[0]["rows"] == 1
    shown.act("open_diff", block["view"], 2, 2)
    assert view.diff.selected == ["blocks.2.$fc$"]
    repeated = eval(shown.blocks("code")[0]["text"])
    assert repr(repeated) == view.diff.outline.listing().text() == repr(run.diff(20))
    view.panel.layers = "nothing"
    assert "No layer matches" in shown.text


def test_nan_stays_visible_when_cells_are_pooled(run, monkeypatch):
    monkeypatch.setattr(timeline_map, "MOST_CELLS", (2, 2))
    view = TimelineView(run)
    shown = Shown(view.panel)
    [block] = shown.blocks("timeline")
    assert (colors(block) == dict(block["marks"])["NaN or Inf"]).tolist() == [[False, False], [False, True]]
    shown.act("open_diff", block["view"], 1, 1)
    assert (view.diff.selected, view.diff.outline.difference.b) == (["blocks.4.$fc$"], str(run.paths[3]))


def test_the_figure_and_the_saved_output(run):
    ax = run.plot("growth", ["blocks.3", "blocks.4"]).axes[0]
    assert ax.images[0].get_array().shape[:2] == (2, 4)
    assert [text.get_text() for text in ax.get_legend().texts] == ["NaN or Inf"]
    assert 'src="data:image/png' in run._repr_mimebundle_()["text/html"]
    with pytest.raises(WorkbenchError, match="Did you mean 'loss'"):
        run.plot(metric="los")


def test_a_layer_named_with_slashes_is_picked_in_its_diff(tmp_path):
    for step in (1, 2):
        np.savez(tmp_path / f"step{step}.npz", **{"net/a/kernel": np.ones(2) * step, "net/b/kernel": np.ones(2)})
    view = TimelineView(workbench.timeline(tmp_path))
    Shown(view.panel).act("open_diff", ["speed", ""], 1, 0)
    assert view.diff.selected == ["net.b"]
