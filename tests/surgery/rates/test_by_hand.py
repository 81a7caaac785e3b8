"""What is typed for a group belongs to its parameters."""

import json
import random
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from torch import nn

import workbench
from tests.models import convnet, mlp, rows, train
from workbench import Workbench, WorkbenchError, surgery


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.blocks, self.fc = nn.Linear(4, 8), nn.Sequential(*(Block() for _ in range(4))), nn.Linear(8, 3)

    def forward(self, x):
        return self.fc(self.blocks(self.stem(x)))


def settings(model, groups):
    """The options of each parameter, by its name."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    pairs = [(names[p], {k: v for k, v in group.items() if k != "params"}) for group in groups for p in group["params"]]
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


def table(wb):
    return settings(wb.model, wb.param_groups())


def test_a_typed_rate_survives_layer_decay_going_to_one_and_back():
    wb = Workbench(mlp())
    wb.set_rates(0.1, layer_decay=0.5)
    wb.group(name="layer_0_decay", lr=0.7)
    before = table(wb)
    assert "stay: 'layer_0_decay'" in repr(wb.set_rates(layer_decay=1))
    assert {name for name, each in table(wb).items() if each["lr"] != 0.1} == {"0.weight"}
    assert table(wb)["0.weight"]["lr"] == 0.7
    wb.set_rates(layer_decay=0.5)
    assert table(wb) == before
    wb.ungroup("layer_0_decay")
    assert table(wb)["0.weight"]["lr"] == 0.025


def test_the_weight_decay_of_a_hand_made_group_leaves_its_twin_alone_and_its_rate_does_not():
    wb = Workbench(convnet())
    wb.set_rates(weight_decay=0.05)
    wb.group("stem", name="first", lr=0.1)
    wb.group(name="first", weight_decay=0.2, lr=0.3)
    rates = wb.group_table().loc[["first", "first_no_decay"], ["lr", "weight_decay"]]
    assert rates.to_numpy().tolist() == [[0.3, 0.2], [0.3, 0]]


def test_new_parameters_take_what_was_typed_for_their_layer():
    wb = Workbench(Net(), torch.ones(2, 4))
    wb.set_rates(0.1, layer_decay=0.5)
    wb.group(name="layer_2_decay", lr=0.7)
    wb.group("fc.weight", name="head", lr=0.9)
    wb.factorize("fc", rank=1)
    wb.replace("blocks.1.up", nn.Linear(8, 16))
    assert table(wb)["blocks.1.up.weight"]["lr"] == 0.7
    assert [each["lr"] for name, each in table(wb).items() if name.startswith("fc") and "weight" in name] == [0.9] * 2
    wb.add_lora("*.up", rank=2)
    assert [table(wb)[f"blocks.{n}.up.lora.A"]["lr"] for n in (0, 1)] == [0.1 / 16, 0.7]


def test_moved_layers_take_the_options_of_their_new_group():
    wb = Workbench(Net())
    wb.set_rates(0.1, layer_decay=0.5, weight_decay=0.05)
    wb.group("fc", name="head", lr=0.9, eps=1e-3)
    wb.group(name="head", weight_decay=0.2)
    wb.group("blocks", name="body")
    wb.group("blocks.3", into="head")
    now = table(wb)
    assert (now["blocks.3.up.weight"], now["blocks.3.norm.weight"]) == (now["fc.weight"], now["fc.bias"])
    assert now["blocks.2.up.weight"]["name"] == "body"
    wb.group("blocks.0", into="layer_0_decay")
    assert table(wb)["blocks.0.up.weight"] == table(wb)["stem.weight"] == now["stem.weight"] | {"name": "group_1"}


@pytest.mark.parametrize("into", ["blocks.decay", "decay", "mixed", "mixed_2"])
@pytest.mark.parametrize("moved", ["stem", "blocks.0.up"])
def test_layers_from_another_part_join_the_very_row(moved, into):
    wb = Workbench(Net())
    wb.set_rates(0.1, weight_decay=0.05)
    wb.set_rates(0.2, weight_decay=0.3, betas=(0.5, 0.6), target="blocks")
    wb.group(["blocks.3", "fc"], name="mixed")
    before = table(wb)
    host = next(name for name, row in before.items() if row["name"] == into)
    wb.group(moved, into=into)
    after = table(wb)
    assert after[f"{moved}.weight"] == after[host]
    assert after[f"{moved}.bias"] | {"name": into} == before[host] | {"weight_decay": 0}
    assert all(after[n] | {"name": 0} == before[n] | {"name": 0} for n in before if not n.startswith(moved))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda wb: wb.group("0", betass=(0.9, 0.9)), "Did you mean 'betas'"),
        (lambda wb: wb.set_rates(layer_decy=0.5), "Did you mean 'layer_decay'"),
        (lambda wb: wb.set_rates(beta=0.5), "Did you mean 'betas'"),
        (lambda wb: wb.group("0", betas=0.9), "betas must be"),
        (lambda wb: wb.group("0", betas=(0.9, 1)), "betas must be"),
        (lambda wb: wb.group("0", eps=-1), "eps must be"),
        (lambda wb: wb.group("0", nesterov="yes"), "True or False"),
        (lambda wb: wb.group("0", params=1), "'params'"),
        (lambda wb: wb.group("1"), "no parameters"),
        (lambda wb: wb.set_rates(0.1, target="1"), "no parameters"),
        (lambda wb: wb.set_rates(target="0"), "Say what to set"),
        (lambda wb: wb.group("0", into="nowhere"), "No group is named"),
        (
            lambda wb: wb.apply({"version": 1, "steps": [{"edit": "set_rates", "request": {"options": {"ep": 1}}}]}),
            "'eps'",
        ),
    ],
)
def test_bad_input_is_refused_and_nothing_changes(call, message):
    wb = Workbench(mlp())
    before = table(wb)
    with pytest.raises(WorkbenchError, match=message):
        call(wb)
    assert (table(wb), wb.can_undo) == (before, False)


def test_options_reach_an_attached_optimizer_and_leave_it_again():
    wb, twin = Workbench(mlp()), mlp()
    wb.attach(optimizer := torch.optim.Adam(wb.param_groups()))
    by_hand = torch.optim.Adam([{"params": twin[0].parameters()}, {"params": twin[1:].parameters()}])
    with pytest.raises(WorkbenchError, match="'momentum' is not an option of Adam"):
        wb.group("0", momentum=0.5)
    with pytest.raises(WorkbenchError, match="2 numbers"):
        wb.group("0", betas=(0.5, 0.5, 0.5))
    wb.group("0", name="first", betas=(0.5, 0.6), eps=0.1)
    by_hand.param_groups[0].update(betas=(0.5, 0.6), eps=0.1)
    for model, each in ((wb.model, optimizer), (twin, by_hand)):
        train(model, rows(), each, steps=3)
    assert all(map(torch.equal, wb.model.parameters(), twin.parameters()))
    wb.group(name="decay", amsgrad=True)
    train(wb.model, rows(), optimizer)  # the state gains the buffer that this needs
    wb.group("4", name="last")
    assert settings(wb.model, optimizer.param_groups)["4.weight"]["betas"] == (0.9, 0.999)
    wb.ungroup("first")
    assert {group["betas"] for group in optimizer.param_groups if group["params"]} == {(0.9, 0.999)}


def test_what_was_typed_during_a_run_is_still_there_after_it_is_resumed(tmp_path):
    def start():
        wb = Workbench(mlp())
        wb.set_rates(0.1, layer_decay=0.5)
        wb.attach(optimizer := torch.optim.Adam(wb.param_groups()))
        return wb, optimizer

    wb, optimizer = start()
    wb.group(name="layer_0_decay", lr=0.7, betas=(0.5, 0.6))
    train(wb.model, rows(), optimizer)
    workbench.save_checkpoint(tmp_path / "run.pt", wb.model, optimizer=optimizer)
    again, optimizer = start()
    workbench.resume(tmp_path / "run.pt", again.model, optimizer=optimizer)
    assert table(again) == table(wb)
    again.set_rates(layer_decay=1)
    first = settings(again.model, optimizer.param_groups)["0.weight"]
    assert (first["lr"], first["betas"]) == (0.7, (0.5, 0.6))


def test_what_the_first_release_stored_gives_the_groups_that_it_gave_there():
    """There, a value went by its group's name, and a hand-made group's weight decay took in its twin."""
    folder = Path(__file__).parent / "data"
    restored, replayed, again = (
        Workbench(workbench.restore(folder / "saved", mlp())),
        Workbench(mlp()),
        Workbench(mlp()),
    )
    replayed.apply(folder / "saved" / "recipe.yaml")
    again.apply(replayed.recipe)
    expected = json.loads((folder / "groups.json").read_text())
    for wb in (restored, replayed, again):
        assert table(wb) == expected
        wb.set_rates(layer_decay=1)
        assert table(wb)["2.weight"]["lr"] == 0.6


class Oracle:
    """Keeps each parameter's options beside the parameter itself."""

    def __init__(self, wb):
        self.wb, self.rule = wb, {"lr": 1e-3, "layer_decay": 1.0, "weight_decay": 0.0, "decay_biases": False}
        self.typed = {parameter: {} for parameter in wb.model.parameters()}

    def check(self):
        model, rule = self.wb.model, self.rule
        depths, found = surgery.layer_depths(model), table(self.wb)
        assert found.keys() == {name for name, each in model.named_parameters() if each.requires_grad}
        for name, parameter in model.named_parameters():
            decays = parameter.ndim > 1 or (rule["decay_biases"] and "norm" not in name)
            lr = rule["lr"] * rule["layer_decay"] ** (max(depths.values()) - depths[name])
            wanted = {"lr": lr, "weight_decay": rule["weight_decay"] * decays}
            if name in found:
                got = {key: value for key, value in found[name].items() if key != "name"}
                # A new parameter may take over what was typed for its layer. From then on that is its own.
                typed = self.typed.setdefault(parameter, {k: v for k, v in got.items() if wanted.get(k) != v})
                assert got == wanted | typed, name


def rows_of(wb):
    return {each["name"]: each | {"params": list(map(id, each["params"]))} for each in wb.param_groups()}


def type_a_cell(wb, oracle, rng):
    before, group = rows_of(wb), rng.choice(wb.param_groups())
    key = rng.choice(["lr", "lr", "weight_decay", "eps"])
    wb.group(name=group["name"], twin=False, **{key: (value := rng.random())})
    before[group["name"]][key] = value
    assert rows_of(wb) == before
    for parameter in group["params"]:
        oracle.typed[parameter][key] = value


def change_the_rule(wb, oracle, rng):
    choices = {"lr": [0.1, 0.3], "layer_decay": [1, 0.5], "weight_decay": [0, 0.05], "decay_biases": [False, True]}
    settings = {key: rng.choice(choices[key]) for key in rng.sample(sorted(choices), 2)}
    wb.set_rates(**settings)
    oracle.rule |= settings


def make_a_group(wb, oracle, rng):
    path, lr = a_block(wb, rng), rng.random()
    wb.group(path, lr=lr)
    oracle.typed |= {parameter: {"lr": lr} for parameter in wb.model.get_submodule(path).parameters()}


def freeze_for_a_while(wb, oracle, rng):
    wb.freeze(a_block(wb, rng))
    change_the_rule(wb, oracle, rng)
    oracle.check()
    wb.unfreeze()


def operate(wb, oracle, rng):
    block = a_block(wb, rng)
    linear = rng.choice([path for path, each in wb.model.named_modules() if type(each) is nn.Linear])
    edits = [
        lambda: wb.remove(block) if len(wb.model.blocks) > 2 else wb.duplicate(block),
        lambda: wb.duplicate(block),
        lambda: wb.insert(nn.Tanh(), after=linear),
        lambda: wb.replace(linear, lambda old: nn.Sequential(nn.Identity(), old)),
        lambda: wb.replace(block, Block()),
        lambda: (wb.add_lora(linear, rank=1), wb.unfreeze()),
        lambda: wb.slim(f"{block}.up", amount=0.25),
    ]
    with suppress(WorkbenchError):  # such as a second adapter on one layer
        rng.choice(edits)()


def a_block(wb, rng):
    return f"blocks.{rng.choice(list(wb.model.blocks._modules))}"


@pytest.mark.parametrize("seed", range(12))
def test_each_parameter_keeps_what_was_typed_for_it(seed):
    rng, wb = random.Random(seed), Workbench(Net(), torch.ones(2, 4))
    oracle, start = Oracle(wb), table(wb)
    wb.attach(optimizer := torch.optim.AdamW(wb.param_groups()))
    for step in rng.choices(
        [type_a_cell, change_the_rule, operate, make_a_group, freeze_for_a_while], [6, 4, 4, 1, 1], k=25
    ):
        step(wb, oracle, rng)
        oracle.check()
        stepped = settings(wb.model, optimizer.param_groups)
        for name, planned in table(wb).items():
            assert {key: stepped[name][key] for key in ("eps", *planned)} == pytest.approx({"eps": 1e-8} | planned)
    while wb.can_undo:
        wb.undo()
    assert table(wb) == start


def test_a_saved_model_its_recipe_and_its_code_give_the_same_groups(tmp_path):
    wb = Workbench(Net(), torch.ones(2, 4))
    wb.set_rates(0.1, weight_decay=0.05, betas=(0.8, 0.9))
    wb.set_rates(0.01, layer_decay=0.5, target="blocks", eps=1e-5)
    wb.group(name="blocks.layer_2_decay", lr=0.7, betas=(0.5, 0.6))
    wb.group("fc", name="head", lr=0.3)
    wb.group(name="head", lr=0.4, twin=False)
    wb.group("stem", into="head")
    wb.remove("blocks.0")
    wb.save(tmp_path / "saved")
    restored = Workbench(workbench.restore(tmp_path / "saved", Net()))
    replayed, scripted = (Workbench(Net(), torch.ones(2, 4)) for _ in range(2))
    replayed.apply(tmp_path / "saved" / "recipe.yaml")
    for step in wb.recipe:
        exec(step.code, {"wb": scripted})
    assert table(restored) == table(replayed) == table(scripted) == table(wb)
    assert table(wb)["blocks.1.up.weight"]["lr"] == 0.7
