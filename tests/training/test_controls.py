import pytest
from torch import optim
from torch.testing import assert_close

from workbench import Workbench, WorkbenchError
from workbench.training import OptimizerControls, WarmupCosine, decouple_weight_decay

NATIVE = {
    optim.SGD: {"momentum": 0.7},
    optim.Adam: {"betas": (0.7, 0.8)},
    optim.AdamW: {"betas": (0.7, 0.8)},
    optim.RMSprop: {"momentum": 0.7, "alpha": 0.8},
}


def three_groups(model):
    return [{"params": part.parameters(), "name": name} for name, part in model.named_children()]


@pytest.mark.parametrize("kind", NATIVE)
def test_setting_by_common_names_trains_like_the_optimizers_own_arguments(kind, make_net, train):
    ours, theirs = make_net(), make_net()
    controls = OptimizerControls(kind(ours.parameters(), lr=1.0))
    controls.lr, controls.momentum, controls.weight_decay = 0.01, 0.7, 0.1
    if kind is not optim.SGD:
        controls.beta = 0.8
    train(ours, controls.optimizer, 3)
    train(theirs, kind(theirs.parameters(), lr=0.01, weight_decay=0.1, **NATIVE[kind]), 3)
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert (controls.momentum, controls.beta) == ([0.7], [None if kind is optim.SGD else 0.8])


def test_groups_are_chosen_by_position_name_or_glob(make_net):
    controls = OptimizerControls(optim.Adam(three_groups(make_net())))
    controls.lr = [1, 2, 3]
    controls.set(["head", 0], lr=[5, 4])
    controls.set("bl*", momentum=0.5)
    assert controls.lr == [4, 2, 5]
    assert controls.momentum == [0.9, 0.5, 0.9]
    assert controls.get("lr", -1) == [5]
    assert "blocks: lr 2, momentum 0.5, beta 0.999, weight_decay 0" in repr(controls)


@pytest.mark.parametrize(
    ("groups", "settings", "message"),
    [
        (None, {"lr": [1, 2]}, "lr has 2 values, but there are 3 groups.*'stem'"),
        (None, {"lr": [1, -2, 3]}, "lr of 'blocks'"),
        (None, {"lr": 5, "beta": 0.9}, "SGD has no beta"),
        (None, {"lr": 5, "momentum": 1}, "below 1"),
        (None, {"rate": 5}, "'lr'"),
        ("haed", {"lr": 5}, "Did you mean 'head'"),
        (3, {"lr": 5}, "no group 3"),
    ],
)
def test_a_wrong_setting_is_named_and_changes_nothing(groups, settings, message, make_net):
    controls = OptimizerControls(optim.SGD(three_groups(make_net()), lr=0.1))
    with pytest.raises(WorkbenchError, match=message):
        controls.set(groups, **settings)
    assert controls.lr == [0.1] * 3


@pytest.mark.parametrize("kind", [optim.SGD, optim.RMSprop])
def test_momentum_can_be_switched_on_in_mid_run(kind, make_net, train):
    model = make_net()
    optimizer = kind(model.parameters(), lr=0.01)
    train(model, optimizer)
    OptimizerControls(optimizer).momentum = 0.9
    train(model, optimizer, 2)
    assert optimizer.state[model.head.weight]["momentum_buffer"].any()


def test_a_scheduler_carries_on_from_a_rate_that_is_set(make_net, train):
    model = make_net()
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
    train(model, optimizer, 2, scheduler)
    controls = OptimizerControls(optimizer)
    controls.lr = 0.008
    train(model, optimizer, 1, scheduler)
    assert controls.lr == pytest.approx([0.004])


@pytest.mark.parametrize("kind", [optim.Adam, optim.Adagrad, optim.RMSprop])
def test_after_a_reset_it_steps_like_a_new_optimizer(kind, make_net, train):
    model, twin = make_net(), make_net()
    optimizer = kind(model.parameters(), lr=0.01)
    train(model, optimizer, 2)
    twin.load_state_dict(model.state_dict())
    OptimizerControls(optimizer).reset()
    train(model, optimizer, 2)
    train(twin, kind(twin.parameters(), lr=0.01), 2)
    assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", NATIVE)
def test_a_rebuilt_optimizer_with_its_state_carries_on_exactly(kind, make_net, train):
    model, twin = make_net(), make_net()
    controls = OptimizerControls(kind(model.parameters(), lr=1.0, maximize=True))
    reference = OptimizerControls(kind(twin.parameters(), lr=1.0, maximize=True))
    for each, net in ((controls, model), (reference, twin)):
        each.set(lr=0.01, momentum=0.6, weight_decay=0.1)
        decouple_weight_decay(each.optimizer, spare_norms_of=net)
        train(net, each.optimizer, 2)
    rebuilt = controls.rebuild(three_groups(model), keep_state=True)
    train(model, rebuilt, 2)
    train(twin, reference.optimizer, 2)
    assert type(rebuilt) is kind
    assert len(rebuilt.param_groups) == 3
    assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_rebuilding_takes_base_rates_and_lets_the_new_groups_win(make_net):
    model = make_net()
    controls = OptimizerControls(optim.AdamW(three_groups(model)))
    controls.lr = [1, 2, 3]
    WarmupCosine(controls.optimizer, 10, warmup=5)
    new = controls.rebuild([{"params": model.blocks[1].parameters()}, {"params": model.head.weight, "lr": 7}])
    assert controls.lr == [2, 7]
    assert not new.state


@pytest.mark.parametrize("with_closure", [False, True])
def test_decoupled_decay_turns_adam_into_adamw(with_closure, make_net, train, loss_of):
    model, twin = make_net(), make_net()
    optimizer = optim.Adam(model.parameters(), lr=0.01, weight_decay=0.3)
    decouple_weight_decay(optimizer)
    decouple_weight_decay(optimizer)  # as when a cell is run again
    for step in range(3):
        optimizer.zero_grad()
        backward = lambda step=step: loss_of(model, step).backward()  # noqa: E731
        optimizer.step(closure=backward) if with_closure else (backward(), optimizer.step())
    train(twin, optim.AdamW(twin.parameters(), lr=0.01, weight_decay=0.3), 3)
    assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert optimizer.param_groups[0]["weight_decay"] == 0.3


@pytest.mark.parametrize("kind", NATIVE)
def test_decoupled_decay_only_shrinks_and_spares_frozen_layers_and_norms(kind, make_net, loss_of):
    model = make_net()
    optimizer = kind(model.parameters(), lr=0.1, weight_decay=0.5)
    decouple_weight_decay(optimizer, spare_norms_of=model)
    Workbench(model).freeze("head")
    before = {name: parameter.clone() for name, parameter in model.named_parameters()}
    (loss_of(model) * 0).backward()
    optimizer.step()
    for name, parameter in model.named_parameters():
        spared = name.startswith(("head", "stem.1")) or "norm" in name
        assert_close(parameter, before[name] * (1 if spared else 0.95))
