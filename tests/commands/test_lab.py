import json
import os

import pytest
import torch

from workbench.cli import main


@pytest.fixture
def started(monkeypatch):
    """The command and environment that JupyterLab would start with."""
    calls = []

    def record(program, command, environment):
        calls.append((command, environment))
        raise SystemExit

    monkeypatch.setattr(os, "execve", record)
    monkeypatch.delenv("JUPYTER_TOKEN", raising=False)

    def start(*arguments):
        with pytest.raises(SystemExit):
            main(["lab", *map(str, arguments)])
        return calls[-1]

    return start


def test_it_starts_on_loopback_and_passes_options_on(started, tmp_path):
    command, _ = started(tmp_path / "new folder", "--no-browser")
    assert {"--ip=127.0.0.1", "--no-browser", str(tmp_path / "new folder/1_quick_start.ipynb")} <= set(command)


def test_it_says_where_a_token_of_the_users_own_goes_and_never_prints_it(started, tmp_path, monkeypatch, capsys):
    started(tmp_path)
    assert not capsys.readouterr().err
    monkeypatch.setenv("JUPYTER_TOKEN", "mine-alone")
    started(tmp_path)
    started(tmp_path, "--IdentityProvider.token=mine-alone")
    said = capsys.readouterr().err
    assert "JUPYTER_TOKEN in place of '...'" in said
    assert "--IdentityProvider.token in place of '...'" in said
    assert "mine-alone" not in said


def test_a_damaged_checkpoint_is_reported_before_jupyter_starts(started, tmp_path, capsys):
    torch.save({"weight": torch.ones(100)}, path := tmp_path / "cut.pth")
    path.write_bytes(path.read_bytes()[:300])
    assert main(["lab", str(tmp_path / "folder"), "--open", str(path)]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "cut.pth" in line
    assert not (tmp_path / "folder").exists()


def test_it_never_writes_over_a_file(started, tmp_path):
    (tmp_path / "1_quick_start.ipynb").write_text("mine")
    started(tmp_path)
    assert (tmp_path / "1_quick_start.ipynb").read_text() == "mine"
    assert json.loads((tmp_path / "8_offline_tour.ipynb").read_text())["cells"]


def test_a_folder_that_cannot_be_made_gets_a_message(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main(["lab", str(tmp_path / "file/inside")]) == 1
    assert "cannot be copied" in capsys.readouterr().err


def test_the_value_of_a_port_or_an_address_is_not_taken_for_the_folder(started, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command, _ = started("--port", 8899, "--ip", "localhost")
    assert [part for part in command if part.startswith(("--ip", "--port"))] == ["--ip=localhost", "--port=8899"]
    assert os.listdir(tmp_path) == ["workbench-tutorials"]
