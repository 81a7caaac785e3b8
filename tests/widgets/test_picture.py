import math

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from tests.widgets.fake_browser import Shown
from workbench import Workbench
from workbench.checkpoints.datafile import Blob
from workbench.checkpoints.stored import in_memory
from workbench.views import tensor_picture
from workbench.views.tensor_picture import INFINITE, NAN, OUTLIER, ZERO, TensorPicture, Window
from workbench.widgets import CheckpointExplorer, WeightsPanel, explorer


def ask(shown, window, cells=None):
    question = {"serial": shown.blocks("picture")[0]["serial"], "window": window}
    return shown.panel.answer(question | ({"cells": cells} if cells else {}))


@pytest.mark.parametrize("tile", [7, 1 << 18])
def test_cells_and_norms_agree_with_the_obvious_computation(monkeypatch, tile):
    monkeypatch.setattr(tensor_picture, "_TILE", tile)
    torch.manual_seed(0)
    values = torch.randn(53, 41) * (torch.rand(53, 41) > 0.5)
    values[:12, :12], values[30, 7], values[20, 20], values[50, 40] = 0, -1e30, math.nan, -math.inf
    picture, finite = TensorPicture(in_memory(values)), values.nan_to_num(0, 0, 0).double()
    for window in (Window(0, 53, 0, 41), Window(17, 40, 5, 23), Window(49, 99, 38, 99)):
        cells = picture.cells(window, 9, 7)
        for row, column in np.ndindex(cells.kinds.shape):
            top, bottom, left, right = cells.part(row, column)
            part, numbers = values[top:bottom, left:right], finite[top:bottom, left:right].flatten()
            assert cells.extremes[row, column] == numbers[numbers.abs().argmax()]
            assert cells.zeros[row, column] == (part == 0).double().mean()
            kinds = {
                NAN: part.isnan().any(),
                INFINITE: part.isinf().any(),
                OUTLIER: numbers.min() < -9,
                ZERO: not part.any(),
            }
            assert cells.kinds[row, column] == next((kind for kind, holds in kinds.items() if holds), 0)
    assert picture.survey.spots == [(20, 20, NAN), (50, 40, INFINITE), (30, 7, OUTLIER)]
    for axis in (0, 1):
        assert np.sqrt(picture.survey.squares[axis]) == pytest.approx(finite.norm(dim=1 - axis).numpy(), rel=1e-5)


@pytest.mark.parametrize("shape", [(), (9,), (3, 4), (4, 3, 2, 2), (2, 30, 40), (2, 1, 3, 1, 5)])
@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "float8_e4m3fn", "int64", "bool", "complex64"])
def test_the_index_and_the_value_are_exact_for_any_shape_and_dtype(shape, dtype):
    tensor = torch.zeros(shape, dtype=getattr(torch, dtype))
    index = tuple(size // 2 for size in shape)
    tensor[index] = {"int64": 2**60 + 1, "bool": True, "complex64": 1 - 2j}.get(dtype, -1 / 3)
    picture = TensorPicture(in_memory(tensor))
    [(row, column, _)] = picture.survey.spots
    place, value = picture.describe(Window(row, row + 1, column, column + 1))[0].split(" = ")
    assert place == str(list(index))
    assert torch.tensor(eval(value), dtype=tensor.dtype).item() == tensor[index].item()


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_a_close_view_reads_only_its_own_part_of_a_file(tmp_path, monkeypatch, save):
    monkeypatch.setattr(explorer, "_READ_FOR_STATIC_FORMS", 0)
    monkeypatch.setattr(explorer, "_READ_BEFORE_PICTURE", 0)
    weight = torch.randn(300, 200)
    weight[123, 45] = 77.5
    save({"fc.weight": weight}, tmp_path / "w")
    shown = Shown(CheckpointExplorer(tmp_path / "w").panel)
    assert not shown.blocks("histogram")
    answer, buffers = ask(shown, [0, 300, 0, 200], [30, 20])
    assert shown.blocks("histogram")
    assert answer["spots"] == [(123, 45, OUTLIER)]
    assert buffers[1].index(OUTLIER) == 12 * 20 + 4
    read, gather = [], Blob.gather
    monkeypatch.setattr(Blob, "gather", lambda *args: read.append(gather(*args)) or read[-1])
    monkeypatch.setattr(Blob, "stream", None)
    _, buffers = ask(shown, [120, 130, 40, 48], [30, 20])
    assert sum(map(len, read)) == 10 * 8 * 4
    assert np.array_equal(np.sign(np.frombuffer(buffers[0], np.int8)), weight[120:130, 40:48].sign().flatten())
    assert ask(shown, [120, 130, 40, 48])[0][0] == "[123, 45] = 77.5"


def test_the_picture_follows_edits_and_an_old_question_gets_no_answer():
    wb = Workbench(nn.Sequential(nn.Conv2d(4, 8, 3).to(memory_format=torch.channels_last)))
    shown = Shown(WeightsPanel(wb))
    old = shown.blocks("picture")[0]
    assert (old["size"], ask(shown, [0, 8, 0, 36], [99, 99])[1][1].count(ZERO)) == ([8, 36], 0)
    wb.prune(amount=0.5)
    kinds = np.frombuffer(ask(shown, [0, 8, 0, 36], [99, 99])[1][1], np.uint8)
    assert np.array_equal(kinds == ZERO, (wb.model[0].weight == 0).flatten())
    assert shown.panel.answer({"serial": old["serial"], "window": [0, 1, 0, 1]}) == (None, [])
    assert shown.blocks("choice")[0]["options"] == [["0.weight"] * 2, ["0.bias"] * 2]
    shown.panel.tensor = "0.bias"
    assert shown.blocks("picture")[0]["size"] == [1, 8]
