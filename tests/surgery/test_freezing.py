import copy
import io

import pytest
import torch
from torch import nn

from tests.models import convnet, gpt2, images, snapshot, train
from workbench import Workbench, surgery


def through_pickle(model):
    buffer = io.BytesIO()
    torch.save(model, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("copied", [lambda model: model, copy.deepcopy, through_pickle])
def test_frozen_weights_and_statistics_survive_train_mode(copied):
    model = convnet()
    surgery.freeze(model, "stem")
    model = copied(model)
    stem, rest = snapshot(model.stem)["tensors"], model.blocks[0].bn.running_mean.clone()
    train(model.train(), images(), torch.optim.AdamW(model.parameters(), 0.1))
    assert snapshot(model.stem)["tensors"] == stem
    assert not torch.equal(model.blocks[0].bn.running_mean, rest)


def test_statistics_may_be_left_to_move():
    model = convnet()
    surgery.freeze(model, "stem", statistics=False)
    model.train()(images())
    assert model.stem[1].running_mean.any()
    assert not model.stem[1].weight.requires_grad


def test_unfreezing_gives_the_norm_the_mode_of_the_model():
    model = convnet().train()
    before = snapshot(model)
    surgery.freeze(model, nn.BatchNorm2d)
    assert not model.stem[1].training
    surgery.unfreeze(model)
    assert snapshot(model) == before


def test_freezing_between_backward_and_step_stops_momentum():
    model = convnet()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.1)
    train(model, images(), optimizer)
    model(images()).sum().backward()
    surgery.freeze(model, "fc")
    before = model.fc.weight.clone()
    optimizer.step()
    assert torch.equal(model.fc.weight, before)


def test_the_report_names_a_tied_head():
    report = surgery.freeze(gpt2(), "transformer")
    assert "'lm_head.weight' is frozen too" in repr(report)


def test_freezing_twice_says_that_nothing_changed():
    wb = Workbench(convnet())
    wb.freeze("stem")
    assert "already frozen" in wb.freeze("stem").summary
    assert "no parameters" in wb.freeze("drop").summary


def test_nothing_is_said_of_statistics_that_cannot_move():
    from torchvision.ops import FrozenBatchNorm2d

    wb = Workbench(nn.Sequential(nn.Conv2d(3, 4, 1), FrozenBatchNorm2d(4), surgery.FrozenBatchNorm(4)))
    assert wb.freeze().summary == "Froze 16 parameters in 2 tensors."
    assert "statistics" not in wb.unfreeze("0").summary + wb.groups_code()
