"""An edited model is still an ordinary one."""

import io
import subprocess
import sys

import pytest
import torch
from torch import nn

from tests.models import convnet, images
from workbench import Workbench


@pytest.fixture
def edited():
    wb = Workbench(convnet().eval(), images())
    wb.freeze("stem")
    wb.prune("blocks", amount=0.5)
    wb.replace("blocks.0", "frozen_batch_norm")
    return wb


def test_freezing_and_pruning_keep_the_keys_and_add_no_hooks():
    model = convnet()
    wb = Workbench(model, images())
    wb.freeze("stem")
    wb.prune(amount=0.5)
    assert list(model.state_dict()) == list(convnet().state_dict())
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_it_compiles_whole_and_exports(edited):
    expected = edited.model(images())
    assert torch.equal(torch.compile(edited.model, backend="eager", fullgraph=True)(images()), expected)
    torch.testing.assert_close(torch.export.export(edited.model, (images(),)).module()(images()), expected)


def test_finalized_it_unpickles_without_this_package(tmp_path):
    wb = Workbench(nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.BatchNorm2d(4)).eval(), images())
    wb.freeze()
    wb.prune(amount=0.5)
    wb.replace("2", "frozen_batch_norm")
    expected = wb.model(images())
    wb.finalize()
    torch.save((wb.model, images(), expected), tmp_path / "model.pt")
    script = (
        "import sys, torch; sys.modules['workbench'] = None; m, x, y = torch.load('model.pt', weights_only=False); "
        "torch.testing.assert_close(m(x), y)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_a_workbench_leaves_nothing_on_an_unedited_model():
    model, buffer = nn.Sequential(nn.Linear(2, 2)), io.BytesIO()
    Workbench(model, torch.ones(1, 2)).layers()
    torch.save(model, buffer)
    assert b"workbench" not in buffer.getvalue()
