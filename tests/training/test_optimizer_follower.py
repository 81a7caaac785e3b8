"""An attached optimizer gets only what it can take, at the right rates, and undo brings its state back."""

import copy

import pytest
import timm.optim
import timm.scheduler
import torch
from torch import nn
from torch.optim import lr_scheduler, swa_utils

from tests.models import mlp, rows, train
from workbench import Workbench


def rates(optimizer):
    return [group["lr"] for group in optimizer.param_groups]


def members(optimizer, model):
    stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    return [name for name, parameter in model.named_parameters() if id(parameter) in stepped]


WARMUP = {"warmup_t": 4, "warmup_lr_init": 1e-3}
SCHEDULES = {
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: 0.9**step),
    "multiplicative": lambda o: lr_scheduler.MultiplicativeLR(o, lambda step: 0.9),
    "step": lambda o: lr_scheduler.StepLR(o, 2),
    "multistep": lambda o: lr_scheduler.MultiStepLR(o, [1, 4]),
    "constant": lambda o: lr_scheduler.ConstantLR(o, total_iters=4),
    "linear": lambda o: lr_scheduler.LinearLR(o),
    "exponential": lambda o: lr_scheduler.ExponentialLR(o, 0.8),
    "polynomial": lambda o: lr_scheduler.PolynomialLR(o, 10, 2),
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 10),
    "cosine to a floor": lambda o: lr_scheduler.CosineAnnealingLR(o, 10, eta_min=0.01),
    "restarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 4, eta_min=0.01),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, rates(o), [3 * lr for lr in rates(o)], 3),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, rates(o), 10),
    "plateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=0, factor=0.5),
    "swa": lambda o: swa_utils.SWALR(o, [lr / 4 for lr in rates(o)], anneal_epochs=5),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, 0.5), lr_scheduler.CosineAnnealingLR(o, 10, eta_min=0.01)], [3]
    ),
    "chained": lambda o: lr_scheduler.ChainedScheduler([lr_scheduler.LinearLR(o), lr_scheduler.ExponentialLR(o, 0.9)]),
    "timm cosine": lambda o: timm.scheduler.CosineLRScheduler(o, 10, lr_min=0.01, **WARMUP),
    "timm tanh": lambda o: timm.scheduler.TanhLRScheduler(o, 10, lr_min=0.01, **WARMUP),
    "timm poly": lambda o: timm.scheduler.PolyLRScheduler(o, 10, lr_min=0.01),
    "timm step": lambda o: timm.scheduler.StepLRScheduler(o, 2, 0.5, **WARMUP),
    "timm multistep": lambda o: timm.scheduler.MultiStepLRScheduler(o, [2, 5], 0.5),
    "timm plateau": lambda o: timm.scheduler.PlateauLRScheduler(o, patience_t=0, decay_rate=0.5, **WARMUP),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SCHEDULES)
def test_edits_in_mid_schedule_give_the_rates_of_a_run_that_began_with_them(name):
    def run(edit_at):
        wb = Workbench(mlp())
        wb.set_rates(0.1, layer_decay=0.5)
        wb.freeze(["0", "2"])

        def edit():
            wb.unfreeze()
            wb.set_rates(0.2)
            wb.group("4", name="head", lr=0.7)

        edit() if edit_at is None else None
        optimizer = torch.optim.SGD(wb.param_groups(), momentum=0.9)
        scheduler, seen = SCHEDULES[name](optimizer), []
        wb.attach(optimizer, scheduler=scheduler)
        for step in range(1, 9):
            edit() if step == edit_at else None
            seen.append({group["name"]: group["lr"] for group in optimizer.param_groups if group["params"]})
            scheduler.step(*((step, 1.0) if "timm" in name else (1.0,) if name == "plateau" else ()))
        return seen

    wanted = run(edit_at=None)
    for edit_at in (2, 7):
        for got, right in zip(run(edit_at)[edit_at - 1 :], wanted[edit_at - 1 :], strict=True):
            assert got == pytest.approx(right)


@pytest.mark.parametrize(
    "edit",
    [
        lambda wb: wb.replace_head(3),
        lambda wb: wb.set_rates(lr=0.02, layer_decay=0.8),
        lambda wb: wb.replace("0", nn.Linear(wb.model[0].in_features, wb.model[0].out_features)),
        lambda wb: wb.insert(nn.LayerNorm(wb.model[4].in_features), before="4"),
    ],
)
def test_muon_keeps_to_its_own_parameters(edit):
    wb = Workbench(mlp(), rows())
    muon = torch.optim.Muon([wb.model[0].weight])
    wb.attach(muon)
    edit(wb)
    assert members(muon, wb.model) == ["0.weight"]
    train(wb.model, rows(), muon)


def test_an_optimizer_built_from_the_plan_gets_nothing_that_it_cannot_step():
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 2, bias=False))
    wb = Workbench(model, torch.randn(2, 4))
    muon = torch.optim.Muon(wb.param_groups())
    wb.attach(muon)
    wb.replace("1", nn.Linear(4, 2))
    assert members(muon, model) == ["0.weight", "1.weight"]
    assert [(finding.kind, finding.names) for finding in wb.check()] == [("not_in_optimizer", ("1.bias",))]


@pytest.mark.parametrize("kind", [torch.optim.SparseAdam, torch.optim.Adam])
def test_sparse_and_dense_gradients_each_go_to_an_optimizer_that_takes_them(kind):
    model = nn.Sequential(nn.Embedding(5, 4, sparse=True), nn.Linear(4, 2, bias=False))
    own, other = ("0", "1") if kind is torch.optim.SparseAdam else ("1", "0")
    wb = Workbench(model)
    wb.freeze(other)
    wb.attach(optimizer := kind(model.get_submodule(own).parameters()))
    wb.unfreeze()
    assert members(optimizer, model) == [f"{own}.weight"]


def test_param_names_follow_a_renumbering_and_keep_their_prefix():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8)) for _ in range(3)))
    wb = Workbench(model, torch.randn(2, 8))
    groups = [{"params": list(block.named_parameters(f"net.{index}"))} for index, block in enumerate(model)]
    wb.attach(optimizer := torch.optim.AdamW(groups))
    wb.remove("1")
    names = [name for group in optimizer.param_groups for name in group["param_names"]]
    assert names == [name for name, _ in model.named_parameters("net")]


def convnet():
    return nn.Sequential(nn.Conv2d(3, 20, 1), nn.ReLU(), nn.Flatten(), nn.Linear(20, 18), nn.ReLU(), nn.Linear(18, 2))


def state_of(optimizer):
    return copy.deepcopy(optimizer.state_dict()["state"])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["adamw", "adafactor", "adafactorbv", "lookahead_adam", "nadamw", "novograd", "lamb"])
@pytest.mark.parametrize("channels", [3, 1])
def test_training_goes_on_after_a_change_of_shape_and_undo_brings_the_state_back(name, channels):
    images = torch.randn(4, 3, 1, 1)
    wb = Workbench(convnet(), images)
    optimizer = timm.optim.create_optimizer_v2(wb.model, name, lr=0.01)
    wb.attach(optimizer)

    def steps(inputs):
        for _ in range(7):
            optimizer.zero_grad()
            wb.model(inputs).square().sum().backward()
            optimizer.step()

    steps(images)
    before = state_of(optimizer)
    wb.slim(amount=0.25) if channels == 3 else wb.set_input_channels(channels)
    wb.undo()
    torch.testing.assert_close(state_of(optimizer), before, rtol=0, atol=0)
    wb.redo()
    steps(images[:, :channels])
    wb.undo(force=True)
    steps(images)


def test_lookahead_does_not_pull_pruned_weights_back():
    wb = Workbench(mlp(), rows())
    optimizer = timm.optim.create_optimizer_v2(wb.model, "lookahead_adam", lr=0.01)
    wb.attach(optimizer)
    for _ in range(6):  # its period
        train(wb.model, rows(), optimizer)
    wb.prune("0", amount=0.5)
    for _ in range(6):
        train(wb.model, rows(), optimizer)
    assert (wb.model[0].weight == 0).float().mean() == 0.5


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: lr_scheduler.CyclicLR(o, [lr / 10 for lr in rates(o)], rates(o), 3),
        lambda o: lr_scheduler.OneCycleLR(o, [10 * lr for lr in rates(o)], 10),
    ],
)
def test_an_unfrozen_layer_joins_a_schedule_that_scales_all_base_rates(schedule):
    def run(frozen):
        wb = Workbench(mlp())
        wb.set_rates(0.1, layer_decay=0.5)
        wb.freeze("0") if frozen else None
        optimizer = torch.optim.SGD(wb.param_groups(), momentum=0.9)
        wb.attach(optimizer, scheduler=(scheduler := schedule(optimizer)))
        scheduler.step()
        wb.unfreeze()
        scheduler.step()
        return {group["name"]: group["lr"] for group in optimizer.param_groups}

    assert run(frozen=True) == pytest.approx(run(frozen=False))
