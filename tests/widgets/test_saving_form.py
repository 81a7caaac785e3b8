import pytest

import workbench
from tests.models import mlp, snapshot
from tests.widgets.fake_browser import Shown
from workbench import Workbench, widgets


@pytest.fixture
def shown(tmp_path):
    wb = Workbench(mlp())
    wb.prune(amount=0.5)
    header = Shown(widgets.Header(wb, folder=tmp_path / "out"))
    header.click("Save")
    return header


def test_save_writes_what_it_lists_and_shows_its_code(shown, tmp_path):
    listed, code = shown.text, shown.blocks("code")[0]["text"]
    assert not list(tmp_path.iterdir())
    shown.click("Write")
    assert all(file.name in listed for file in (tmp_path / "out").iterdir())
    assert snapshot(workbench.restore(tmp_path / "out", mlp())) == snapshot(shown.panel.wb.model)
    assert shown.panel.live.screen.last_code == code == f'wb.save("{tmp_path / "out"}")'


def test_an_earlier_save_is_replaced_only_by_a_button_that_says_so(shown, tmp_path):
    Workbench(mlp()).save(tmp_path / "out")
    before = (tmp_path / "out/recipe.yaml").read_text()
    shown.click("Write")
    assert "earlier save" in shown.error
    assert (tmp_path / "out/recipe.yaml").read_text() == before
    shown.click("Replace the save")
    assert "prune" in (tmp_path / "out/recipe.yaml").read_text()


def test_another_file_is_overwritten_only_on_request_and_only_in_that_folder(shown, tmp_path):
    for name in ("out", "other"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.safetensors").write_text("mine")
    shown.click("Write")
    retry = shown.panel._message["retry"]["action"]
    shown.panel.folder = tmp_path / "other"
    shown.act(*retry)
    assert {file.read_text() for file in tmp_path.glob("*/*")} == {"mine"}
    shown.panel.folder = tmp_path / "out"
    shown.act(*retry)
    assert shown.panel.live.screen.last_code.endswith("overwrite=True)")
    assert snapshot(workbench.restore(tmp_path / "out", mlp())) == snapshot(shown.panel.wb.model)


def test_an_empty_path_is_called_empty(shown, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    history = Shown(widgets.HistoryPanel(shown.panel.wb, path=""))
    shown.panel.folder = " "
    for panel, label in [(shown, "Write"), (history, "Save"), (history, "Apply")]:
        panel.click(label)
        assert "path is empty" in panel.error
    assert not list(tmp_path.iterdir())
