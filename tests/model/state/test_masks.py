import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from tests.models import convnet, images, mlp, rows, train
from workbench import Workbench, resume, save_checkpoint, surgery

OPTIMIZERS = {
    "momentum": lambda ps: torch.optim.SGD(ps, 0.05, momentum=0.9, nesterov=True),
    "adamw": lambda ps: torch.optim.AdamW(ps, 0.05),
    "fused": lambda ps: torch.optim.AdamW(ps, 0.05, fused=True),
    "adafactor": lambda ps: torch.optim.Adafactor(ps, 0.05),
    "lbfgs": lambda ps: torch.optim.LBFGS(ps, 0.1, max_iter=3),
    "muon": lambda ps: torch.optim.Muon([p for p in ps if p.ndim == 2], 0.05),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_zeros_hold_under_an_optimizer_with_earlier_state(name):
    model = mlp()
    optimizer = OPTIMIZERS[name](model.parameters())
    train(model, rows(), optimizer, 2)
    surgery.prune(model, amount=0.5)
    pruned = model[2].weight.clone()
    train(model, rows(), optimizer, 2)
    assert torch.equal(model[2].weight == 0, pruned == 0)
    assert not torch.equal(model[2].weight, pruned)


@pytest.mark.parametrize(
    "convert", [lambda m: m.double(), lambda m: m.bfloat16(), lambda m: m.to(memory_format=torch.channels_last)]
)
def test_zeros_hold_after_a_conversion(convert):
    model = convnet()
    surgery.prune(model, amount=0.5)
    zeros = model.blocks[0].conv1.weight == 0
    convert(model)
    train(model, images().to(model.fc.weight.dtype), torch.optim.SGD(model.parameters(), 0.1))
    assert torch.equal(model.blocks[0].conv1.weight == 0, zeros)


def test_a_copy_keeps_its_masks_and_is_independent():
    model = mlp()
    surgery.prune(model, amount=0.5)
    twin = copy.deepcopy(model)
    surgery.release_masks(model)
    for each in (model, twin):
        train(each, rows(), torch.optim.SGD(each.parameters(), 0.1, weight_decay=0.1))
    assert surgery.sparsity(twin[0].weight) == 0.5
    assert surgery.sparsity(model[0].weight) < 0.25


def test_the_output_projection_of_attention():
    attention, x = nn.MultiheadAttention(8, 2), rows()
    surgery.prune(attention, "out_proj", 0.5)
    optimizer = torch.optim.Adam(attention.parameters(), 0.1)
    for _ in range(2):
        attention(x, x, x)[0].square().sum().backward()
        optimizer.step()
    assert surgery.sparsity(attention.out_proj.weight) == 0.5


@pytest.mark.parametrize("method", ["magnitude", "random"])
def test_earlier_zeros_count_towards_the_amount_and_hold(method):
    layer = nn.Linear(8, 10)
    layer.weight.data[:, ::2] = 0
    surgery.prune(layer, amount=0.7, method=method)
    train(layer, rows(), torch.optim.Adam(layer.parameters(), 0.1))
    assert (layer.weight == 0).sum() == 56
    assert not layer.weight[:, ::2].any()


def test_ten_rounds_leave_one_mask_for_each_tensor():
    model, sizes = mlp(), set()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for round_ in range(1, 11):
        surgery.prune(model, amount=round_ / 16)
        train(model, rows(), optimizer)
        optimizer.zero_grad()
        sizes.add(len(pickle.dumps(model)) // 200)
    assert list(surgery.get_masks(model)) == ["0.weight", "2.weight", "4.weight"]
    assert max(sizes) - min(sizes) <= 1
    assert surgery.sparsity(model[2].weight) == 10 / 16


def test_adopted_zeros_hold_until_released():
    model = mlp()
    model[4].weight.data[0] = 0
    wb, optimizer = Workbench(model), torch.optim.SGD(model.parameters(), 0.1)
    assert wb.adopt_masks().changed == ["4.weight"]
    train(model, rows(), optimizer)
    assert not model[4].weight[0].any()
    wb.release_masks()
    train(model, rows(), optimizer)
    assert model[4].weight[0].any()


def test_an_undone_mask_holds_nothing():
    wb = Workbench(mlp())
    wb.prune(amount=0.5)
    wb.undo()
    train(wb.model, rows(), torch.optim.SGD(wb.model.parameters(), 0.1))
    assert wb.model[0].weight.all()


def test_comparing_masks():
    before = {"w": torch.tensor([True, True, False, False]), "same": torch.tensor([False])}
    after = {"w": torch.tensor([True, False, True, False]), "same": torch.tensor([False])}
    changes = surgery.compare_masks(before, after)
    assert list(changes) == ["w"]
    assert changes["w"].masked.tolist() == [False, True, False, False]
    assert changes["w"].unmasked.tolist() == [False, False, True, False]


def test_masks_do_not_keep_a_model_alive():
    model = mlp()
    surgery.prune(model, amount=0.5)
    weight = weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("then", ["nothing", "copy", "pickle", "unfreeze", "slim", "undo", "release"])
def test_gradients_are_those_of_pytorchs_pruning_so_an_update_by_hand_keeps_the_zeros(then):
    wb = Workbench(mlp(), rows())
    if then == "unfreeze":
        wb.freeze()
    wb.prune("0", amount=0.5)
    wb.unfreeze()
    if then in ("slim", "undo"):
        wb.slim(amount=0.25)
    {"undo": wb.undo, "release": wb.release_masks}.get(then, list)()
    model = {"copy": copy.deepcopy, "pickle": lambda m: pickle.loads(pickle.dumps(m))}.get(then, lambda m: m)(wb.model)
    twin = copy.deepcopy(model)
    surgery.finalize(twin)
    weight = twin[0].weight
    if then != "release":
        prune.custom_from_mask(twin[0], "weight", weight != 0)
    for each in (model, twin):
        torch.manual_seed(0)
        each(rows()).square().sum().backward()
    assert torch.equal(model[0].weight.grad, weight.grad)
    assert model[0].weight.grad[weight == 0].any() == (then == "release")


def test_a_checkpoint_resumes_as_it_was_though_something_wrote_under_a_mask(tmp_path):
    surgery.prune(model := mlp(), "0", amount=0.5)
    model[0].weight.data.fill_(1)
    save_checkpoint(tmp_path / "last.pth", model)
    resume(tmp_path / "last.pth", again := mlp())
    assert (again[0].weight == 1).all()
    assert torch.equal(surgery.get_masks(again)["0.weight"], surgery.get_masks(model)["0.weight"])
