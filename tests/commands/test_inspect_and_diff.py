import argparse
import io
import json
import math
import sys

import numpy as np
import pytest
import torch

from workbench.cli import main
from workbench.commands import inspect


@pytest.fixture
def files(tmp_path):
    weights = {"body.0.weight": torch.tensor([[0.0, 2.0], [math.nan, 4.0]]), "head.weight": torch.tensor([1.0, 3.0])}
    cycle = []
    cycle.append(cycle)
    extras = {"epoch": torch.tensor(3), "loss": np.float32("nan"), "args": argparse.Namespace(lr=0.1), "cycle": cycle}
    torch.save({"model": weights, "model_ema": {"w": torch.ones(1)}, **extras}, tmp_path / "a.pth")
    torch.save({"body.0.weight": weights["body.0.weight"], "fc.weight": torch.tensor([2.0, 6.0])}, tmp_path / "b.pth")
    return str(tmp_path / "a.pth"), str(tmp_path / "b.pth")


def strict_json(capsys):
    return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)


def test_inspect_prints_the_tree_and_the_extras(files, capsys):
    assert main(["inspect", files[0], "--depth", "1"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[2:4] == ["body float32 4 16 B 25% 1 NaN", "head float32 2 8 B 0%"]
    assert "epoch: 3" in lines


def test_inspect_prints_strict_json(files, capsys):
    main(["inspect", files[0], "--json"])
    found = strict_json(capsys)
    assert (found["key"], found["other_keys"]) == ("model", ["model_ema"])
    assert [found["extras"][key] for key in ("epoch", "loss", "args")] == [3, None, {"lr": 0.1}]
    assert [found["tensors"][0][key] for key in ("shape", "zeros", "nans", "mean")] == [[2, 2], 1, 1, 2.0]
    main(["inspect", files[0], "--json", "--ema", "--no-values"])
    assert [(each["name"], each["zeros"]) for each in strict_json(capsys)["tensors"]] == [("w", None)]


def test_a_large_file_is_read_only_on_request(files, capsys, monkeypatch):
    monkeypatch.setattr(inspect, "READ_UNASKED", 10)
    main(["inspect", files[0]])
    assert "add --values" in capsys.readouterr().out
    main(["inspect", files[0], "--values"])
    assert "1 NaN" in capsys.readouterr().out


def test_diff_prints_text_or_json_and_can_say_so_in_its_exit_code(files, capsys):
    assert main(["diff", *files, "--rename", "head", "fc", "--json"]) == 0
    found = strict_json(capsys)
    assert (found["renamed"], found["most_moved"]) == ({"head.weight": "fc.weight"}, {"fc": 1.0})
    assert main(["diff", *files, "--exit-code"]) == 3
    assert main(["diff", files[0], files[0], "--exit-code"]) == 0
    assert capsys.readouterr().out.endswith("identical\nBoth sides have NaN at 1 position, in 'body.0.weight'.\n")


def test_a_bad_file_gets_one_line_and_no_traceback(tmp_path, capsys):
    (tmp_path / "model.pth").write_text("<html>Not found</html>")
    assert main(["inspect", str(tmp_path / "model.pth"), "--json"]) == 1
    output = capsys.readouterr()
    assert (output.out, output.err.count("\n")) == ("", 1)
    assert "HTML page" in output.err


def test_a_terminal_with_only_ascii_gets_the_same_table(files, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    main(["inspect", files[0], "--all"])
    assert b"2x2" in sys.stdout.buffer.getvalue()
