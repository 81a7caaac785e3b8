import torch
from torch import nn

from workbench import Workbench


class Block(nn.Module):
    """As in T5 and WavLM, only the block that runs first computes the bias."""

    def __init__(self):
        super().__init__()
        self.bias, self.mix = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, bias):
        bias = self.bias(x) if bias is None else bias
        return self.mix(x) + bias, bias


class Stack(nn.ModuleList):
    def forward(self, x, bias=None):
        for block in self:
            x, bias = block(x, bias)
        return x


def test_a_copy_need_not_run_every_layer_that_its_block_runs():
    model, x = Stack([Block(), Block()]), torch.randn(2, 4)
    first, second = model
    expected = second(*first(*first(x, None)))[0]
    Workbench(model, x).duplicate("0")
    assert torch.equal(model(x), expected)


def test_a_copy_that_changes_the_shape_of_the_output_is_reported():
    model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.ConvTranspose1d(2, 2, 2, 2))
    report = Workbench(model, torch.ones(1, 2, 3)).duplicate("1")
    assert "The model's output shapes went from [(1, 2, 6)] to [(1, 2, 12)]." in report.notes
