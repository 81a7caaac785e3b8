import torch
from torch import nn

from workbench import Workbench


class Labels(nn.Linear):
    def forward(self, x):
        return [str(label) for label in super().forward(x).argmax(1).tolist()]


def test_calibrate_says_why_it_cannot_follow_the_drift():
    batch = torch.ones(4, 3)
    assert Workbench(nn.Linear(3, 2), batch).calibrate([batch]).notes == []
    [note] = Workbench(Labels(3, 2), batch).calibrate([batch]).notes
    assert note.startswith("The drift of the outputs is not followed.")
    assert "tensor" in note
