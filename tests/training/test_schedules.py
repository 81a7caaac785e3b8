import copy

import pytest
import torch
from torch import optim
from torch.testing import assert_close

from workbench import Workbench, WorkbenchError, surgery
from workbench.training import GradualPruning, GradualUnfreezing, OneCycle, WarmupCosine
from workbench.training.resuming.resuming import resume
from workbench.training.resuming.saving import save_checkpoint


def decayed(model, kind=optim.AdamW):
    wb = Workbench(model)
    wb.set_rates(lr=0.01, layer_decay=0.1, weight_decay=0.05)
    return wb, kind(wb.param_groups())


def history(optimizer, scheduler, steps):
    rows = []
    for _ in range(steps):
        rows.append([[g["lr"], g["betas"][0] if "betas" in g else g["momentum"]] for g in optimizer.param_groups])
        optimizer.step()
        scheduler.step()
    return torch.tensor(rows, dtype=torch.float64)


def test_warmup_cosine_equals_the_schedule_of_transformers(make_net):
    from transformers import get_cosine_schedule_with_warmup

    ours, theirs = decayed(make_net())[1], decayed(make_net())[1]
    expected = history(theirs, get_cosine_schedule_with_warmup(theirs, 7, 40), 41)
    assert_close(history(ours, WarmupCosine(ours, 40, warmup=7), 41), expected, rtol=1e-9, atol=1e-18)


@pytest.mark.parametrize("kind", [optim.SGD, optim.AdamW, optim.RMSprop])
def test_one_cycle_equals_pytorchs_given_a_peak_for_each_group(kind, make_net):
    ours, theirs = decayed(make_net(), kind)[1], decayed(make_net(), kind)[1]
    peer = optim.lr_scheduler.OneCycleLR(theirs, [group["lr"] for group in theirs.param_groups], total_steps=33)
    assert_close(history(ours, OneCycle(ours, 33), 33), history(theirs, peer, 33), rtol=1e-9, atol=0)


@pytest.mark.parametrize(
    "make", [lambda o: WarmupCosine(o, 20, warmup=3, start=0.1, floor=0.2), lambda o: OneCycle(o, 20)]
)
def test_our_schedules_keep_the_ratios_to_the_floor_and_past_the_end(make, make_net):
    wb, optimizer = decayed(make_net())
    planned = torch.tensor([group["lr"] for group in optimizer.param_groups], dtype=torch.float64)
    scheduler = make(optimizer)
    wb.attach(optimizer, scheduler=scheduler)
    previewed = torch.tensor([*scheduler.preview()["learning rate"].values()], dtype=torch.float64).T
    rates = history(optimizer, scheduler, 25)[..., 0]
    assert_close(rates / rates[:, -1:], (planned / planned[-1]).expand_as(rates))
    assert_close(rates[:21], previewed)
    assert torch.equal(rates[-1], rates[20])
    assert not wb.check()


@pytest.mark.parametrize(
    "make",
    [
        lambda o: optim.lr_scheduler.CosineAnnealingLR(o, 20, eta_min=1e-4),
        lambda o: optim.lr_scheduler.OneCycleLR(o, 0.01, total_steps=20),
    ],
)
def test_check_notices_a_scheduler_that_flattens_the_rates(make, make_net):
    wb, optimizer = decayed(make_net())
    wb.attach(optimizer, scheduler=make(optimizer))
    assert [finding.kind for finding in wb.check()] == ["rates_flattened"]


def test_a_schedule_resumes_from_its_own_state_alone(make_net):
    first, second = decayed(make_net())[1], decayed(make_net())[1]
    running, resumed = OneCycle(first, 20), OneCycle(second, 20)
    history(first, running, 7)
    resumed.load_state_dict(running.state_dict())
    assert torch.equal(history(second, resumed, 10), history(first, running, 10))
    with pytest.raises(WorkbenchError, match="not the state of a WarmupCosine"):
        WarmupCosine(second, 20).load_state_dict(running.state_dict())


def trainable(model):
    return [
        name
        for name in ("stem", "blocks.0", "blocks.1", "head")
        if next(model.get_submodule(name).parameters()).requires_grad
    ]


def test_unfreezing_goes_from_the_head_down_and_each_stage_joins_at_its_own_rate(make_net, train):
    model = make_net()
    wb = Workbench(model)
    wb.set_rates(lr=0.01, layer_decay=0.5)
    unfreezing = GradualUnfreezing(wb, every=2)
    optimizer = optim.AdamW(wb.param_groups())
    scheduler = WarmupCosine(optimizer, 20)
    wb.attach(optimizer, scheduler=scheduler)
    preview, seen, shares = unfreezing.preview()["trainable share"]["trainable"], [], []
    for step in range(7):
        seen.append(len(trainable(model)))
        shares.append(sum(p.numel() for p in model.parameters() if p.requires_grad) / 723)
        assert not model.stem[1].running_mean.any()
        train(model, optimizer, 1, scheduler, unfreezing, first=step)
    assert seen == [1, 1, 2, 2, 3, 3, 4]
    assert shares == pytest.approx(preview[:7])
    assert model.stem[1].running_mean.any()
    rates = {id(p): group["lr"] for group in optimizer.param_groups for p in group["params"]}
    assert rates[id(model.stem[0].weight)] == pytest.approx(0.01 * 0.5**3 * scheduler.factor(7))


SCHEDULERS = {
    "ours": lambda optimizer: OneCycle(optimizer, 10),
    "lambda": lambda optimizer: optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step),
}


@pytest.mark.parametrize("scheduler_name", SCHEDULERS)
@pytest.mark.parametrize("saved_at", [1, 2, 5])
def test_a_run_that_unfreezes_and_prunes_resumes_bit_for_bit(saved_at, scheduler_name, make_net, train, tmp_path):
    def start():
        wb = Workbench(make_net())
        wb.set_rates(lr=0.01, layer_decay=0.5, weight_decay=0.1)
        others = {"unfreezing": GradualUnfreezing(wb), "pruning": GradualPruning(wb, "blocks", amount=0.6, end=6)}
        optimizer = optim.AdamW(wb.param_groups())
        scheduler = SCHEDULERS[scheduler_name](optimizer)
        wb.attach(optimizer, scheduler=scheduler)
        return wb, {"optimizer": optimizer, "scheduler": scheduler, "others": others}

    def run(wb, parts, first, last):
        train(wb.model, parts["optimizer"], last - first, parts["scheduler"], *parts["others"].values(), first=first)

    wb, parts = start()
    run(wb, parts, 0, saved_at)
    save_checkpoint(tmp_path / "last.pth", wb.model, **parts)
    run(wb, parts, saved_at, 8)
    restarted, new_parts = start()
    resume(tmp_path / "last.pth", restarted.model, **new_parts)
    grouped = [id(p) for group in new_parts["optimizer"].param_groups for p in group["params"]]
    assert sorted(grouped) == sorted(id(p) for p in restarted.model.parameters() if p.requires_grad)
    run(restarted, new_parts, saved_at, 8)
    assert_close(restarted.model.state_dict(), wb.model.state_dict(), rtol=0, atol=0)


def test_after_unfreezing_by_hand_an_optimizer_built_in_another_order_gets_the_right_moments(make_net, train):
    wb = Workbench(make_net())
    wb.set_rates(lr=0.01, layer_decay=0.5)
    wb.freeze("blocks.0")  # of the same shapes as blocks.1, so a mix-up would raise nothing
    optimizer = optim.AdamW(wb.param_groups())
    wb.attach(optimizer)
    train(wb.model, optimizer)
    wb.unfreeze()
    train(wb.model, optimizer)
    restarted = Workbench(copy.deepcopy(wb.model))
    restarted.set_rates(lr=0.01, layer_decay=0.5)
    new = optim.AdamW(restarted.param_groups())
    restarted.attach(new)
    new.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    train(wb.model, optimizer)
    train(restarted.model, new)
    assert_close(restarted.model.state_dict(), wb.model.state_dict(), rtol=0, atol=0)
    restarted.detach()
    assert set(new.state_dict()) == {"state", "param_groups"}


@pytest.mark.parametrize("statistics", [True, False])
def test_the_statistics_of_a_waiting_stage_stop_unless_asked_to_move(statistics, make_net, train):
    wb = Workbench(make_net())
    GradualUnfreezing(wb, ["stem"], statistics=statistics)
    train(wb.model, torch.optim.SGD(wb.param_groups()))
    assert wb.model.stem[1].num_batches_tracked == (0 if statistics else 1)


@pytest.mark.parametrize("source", ["param_groups", "all", "trainable"])
def test_a_stage_trains_or_is_refused_when_no_optimizer_was_attached(source, make_net, train):
    wb = Workbench(model := make_net())
    unfreezing = GradualUnfreezing(wb, {0: "head", 1: "blocks.1", 2: ""})
    given = {"param_groups": wb.param_groups(), "all": model.parameters(), "trainable": model.head.parameters()}
    optimizer, before = optim.Adam(given[source]), next(model.blocks[1].parameters()).clone()
    if source == "trainable":
        with pytest.raises(WorkbenchError, match="attach"):
            unfreezing.step()
        assert trainable(model) == ["head"]
        wb.attach(optimizer)
    unfreezing.step()
    train(model, optimizer)
    assert trainable(model) == ["blocks.1", "head"]
    assert not torch.equal(before, next(model.blocks[1].parameters()))


def test_pruning_follows_the_cubic_curve_and_an_ema_copy_made_before_is_as_sparse(make_net, train):
    model = make_net()
    wb, optimizer = decayed(model)
    ema = optim.swa_utils.AveragedModel(model, multi_avg_fn=optim.swa_utils.get_ema_multi_avg_fn(0.9))
    ema.update_parameters(model)
    wb.attach(optimizer, ema=ema)
    pruning = GradualPruning(wb, "blocks", amount=0.8, initial=0.1, start=2, end=9, every=2, scope="global")
    curve = {step: 0.8 - 0.7 * (1 - (step - 2) / 7) ** 3 for step in (2, 4, 6, 8, 9)}
    expected = 0
    for step in range(1, 12):
        train(model, optimizer, 1, pruning, first=step)
        ema.update_parameters(model)
        expected = curve.get(step, expected)
        for each in (model, ema.module):
            weights = [layer.weight for block in each.blocks for layer in (block.up, block.down)]
            assert surgery.sparsity(weights) == pytest.approx(expected, abs=1 / 512)
    assert pruning.preview()["pruned share"]["pruned"][5] == pytest.approx(curve[4])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda wb, o: GradualUnfreezing(wb, ["blocks.1", "blocks.7"]), "blocks.7"),
        (lambda wb, o: GradualUnfreezing(wb.model), "needs a Workbench"),
        (lambda wb, o: GradualPruning(wb, amount=0.5, end=5, scope="world"), "scope"),
        (lambda wb, o: GradualPruning(wb, amount=0.5, end=5, scop="global"), "scop"),
        (lambda wb, o: GradualPruning(wb, amount=0.5, start=5, end=5), "end"),
        (lambda wb, o: WarmupCosine(o, 10, warmup=10), "less than steps"),
        (lambda wb, o: OneCycle(optim.Adagrad(wb.model.parameters()), 10), "momentum=None"),
        (lambda wb, o: wb.plot_schedule(o), "not a AdamW"),
    ],
)
def test_a_wrong_schedule_fails_at_once_and_changes_nothing(make, message, make_net):
    wb, optimizer = decayed(make_net())
    with pytest.raises(WorkbenchError, match=message):
        make(wb, optimizer)
    assert len(wb.recipe) == 1
    assert "initial_lr" not in optimizer.param_groups[0]


def test_each_schedule_is_drawn_without_being_stepped(make_net):
    wb, optimizer = decayed(make_net())
    cycle, pruning = OneCycle(optimizer, 30), GradualPruning(wb, amount=0.5, end=10)
    rates, momentum = wb.plot_schedule(cycle).axes
    assert max(rates.lines[-1].get_ydata()) == pytest.approx(0.01)
    assert min(momentum.lines[0].get_ydata()) == pytest.approx(0.85)
    assert wb.plot_schedule(pruning).axes[0].lines[0].get_ydata()[-1] == 0.5
    assert wb.plot_schedule(GradualUnfreezing(wb)).axes[0].lines[0].get_ydata()[-1] == 1
    assert (cycle.last_epoch, pruning.position) == (0, 0)


def test_a_pattern_that_fixes_the_share_is_refused_before_training(make_net):
    wb = Workbench(make_net())
    with pytest.raises(WorkbenchError, match="cannot be reached gradually"):
        GradualPruning(wb, "blocks", amount=0.5, end=4, pattern="2:4")
    GradualPruning(wb, "blocks", amount=0.5, end=1, pattern="2:4").step()
    assert surgery.sparsity(wb.model.blocks[0].up.weight) == 0.5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_default_stages_leave_fixed_positions_and_filters_frozen(dtype):
    from transformers.models.whisper.modeling_whisper import sinusoids

    positions = torch.nn.Embedding.from_pretrained(sinusoids(32, 64))
    learned = torch.nn.Embedding(32, 64).requires_grad_(False)
    blur, identity = torch.nn.Conv1d(4, 4, 3, groups=4, bias=False), torch.nn.Linear(4, 4, bias=False)
    blur.weight.requires_grad_(False).copy_(torch.tensor([0.25, 0.5, 0.25]))
    torch.nn.init.eye_(identity.weight)
    wb = Workbench(torch.nn.Sequential(positions, learned, blur, identity, torch.nn.Linear(4, 2)).to(dtype))
    wb.freeze("3")
    unfreezing = GradualUnfreezing(wb)
    for _ in range(5):
        unfreezing.step()
    assert [each.weight.requires_grad for each in wb.model] == [False, True, False, True, True]
