import pytest
import torch
from torch import nn

import workbench
from tests.models import snapshot
from workbench import Recipe, Workbench, WorkbenchError
from workbench.editing import provenance

X = torch.linspace(-1, 1, 16).view(2, 8)


def net(seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)).eval()


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(8))

    def forward(self, x):
        return self.gain * x


def trained_norm():
    norm = nn.BatchNorm1d(8)
    norm(torch.randn(4, 8))
    return norm


def tied_to(layer):
    new = nn.Linear(8, 8)
    new.weight = layer.weight
    return new


def state(model):
    tied = [name for name, _ in model.named_parameters()]
    return (
        {name: tensor.tolist() for name, tensor in model.state_dict().items()},
        tied,
        [p.requires_grad for p in model.parameters()],
    )


def run(code, **names):
    exec(code, names := {"model": net(), **names})
    return names["wb"].model


GIVEN = {
    "replace": lambda wb: wb.replace("2", nn.Linear(8, 4)),
    "by path": lambda wb: wb.replace(["0", "2"], {"0": nn.Linear(8, 8), "2": nn.Linear(8, 4)}),
    "frozen": lambda wb: wb.replace("2", nn.Linear(8, 4).requires_grad_(False)),
    "tied": lambda wb: wb.replace("2", tied_to(wb.model[0])),
    "the model's own layer": lambda wb: wb.replace("2", wb.model[0]),
    "around the old layer": lambda wb: wb.replace("2", nn.Sequential(wb.model[2], nn.Linear(8, 2))),
    "insert": lambda wb: wb.insert(nn.Linear(8, 8), after=["0", "2"]),
    "only statistics": lambda wb: wb.insert(trained_norm(), before="1"),
}


@pytest.mark.parametrize("case", GIVEN)
def test_a_given_module_comes_back_with_its_weights_by_every_route(tmp_path, case):
    torch.manual_seed(1)
    wb = Workbench(net(), X)
    GIVEN[case](wb)
    expected = state(wb.model)
    for parameter in wb.model.parameters():  # training afterwards is no part of the step
        parameter.data += 1
    wb.recipe.save(tmp_path / "r.yaml"), wb.recipe.save(tmp_path / "r.json")
    for recipe in (wb.recipe, tmp_path / "r.yaml", tmp_path / "r.json"):
        other, third = Workbench(net(), X), Workbench(net(), X)
        other.apply(recipe), third.apply(other.recipe.to_dict())
        assert state(other.model) == state(third.model) == expected
    assert state(run(wb.code())) == expected


@pytest.mark.parametrize("maker", [Scale, Scale(), lambda old: Scale()], ids=["class", "module", "factory"])
def test_a_custom_module_gets_its_weights_from_the_recipe(maker):
    wb, other, third = (Workbench(net(), X) for _ in range(3))
    wb.replace("1", Scale())
    with pytest.raises(WorkbenchError, match=r"callables=.*Scale"):
        other.apply(wb.recipe.to_dict())
    other.apply(wb.recipe.to_dict(), callables={"Scale": maker})
    third.apply(other.recipe.to_dict(), callables={"Scale": Scale})
    assert state(other.model) == state(third.model) == state(wb.model)
    with pytest.raises(NameError, match="scale_"):
        run(wb.code(), Scale=Scale)


def test_weights_past_the_budget_must_be_handed_over_unchanged(monkeypatch):
    monkeypatch.setattr(provenance, "RECIPE_BUDGET", 600)
    wb, other, head = Workbench(net(), X), Workbench(net(), X), nn.Linear(8, 8)
    wb.replace("0", nn.Linear(8, 8)), wb.replace("2", head)
    name = f"linear_{workbench.fingerprint(head)[:4]}"
    assert f"# Define these first: {name}\n" in wb.code()
    assert state(run(wb.code(), **{name: head})) == state(wb.model)
    for callables in ({}, {name: nn.Linear(8, 8)}):
        with pytest.raises(WorkbenchError, match=f"Step 2 .*{name}"):
            other.apply(wb.recipe.to_dict(), callables=callables)
    other.apply(wb.recipe.to_dict(), callables={name: head})
    assert state(other.model) == state(wb.model)


def test_a_layer_that_was_changed_by_hand_is_built_anew_and_damaged_weights_are_refused():
    wb, other = Workbench(net(), X), Workbench(net(), X)
    wb.replace("2", nn.Linear(8, 4))
    edited, damaged = wb.recipe.to_dict(), wb.recipe.to_dict()
    edited["steps"][0]["request"]["replacement"]["arguments"]["out_features"] = 5
    record = damaged["steps"][0]["weights"][0]
    record["values"] = record["values"][:-20] + record["values"][-20:-4][::-1] + record["values"][-4:]
    with pytest.raises(WorkbenchError, match="damaged"):
        other.apply(damaged)
    other.apply(edited)
    assert other.model(X).shape == (2, 5)


def test_an_assembly_repeats_its_adapters():
    new = Workbench(net(), X).assemble(["0", nn.Linear(8, 8), "2"])
    new.freeze("0")
    again = Workbench(net(), X).assemble(["0", nn.Linear(8, 8), "2"])
    again.apply(new.recipe.to_dict())
    assert state(again.model) == state(run(new.code())) == state(new.model)


def test_a_load_is_refused_once_its_file_has_changed(tmp_path):
    wb, other, file = Workbench(net()), Workbench(net()), tmp_path / "w.pth"
    torch.save(net(1).state_dict(), file)
    wb.load(file)
    recipe = wb.recipe.to_dict()
    Workbench(same := net()).apply(recipe)
    assert state(same) == state(run(wb.code())) == state(net(1))
    with pytest.raises(WorkbenchError, match="source"):
        wb.recipe.save(file, overwrite=True)

    torch.save(net(2).state_dict(), file)
    with pytest.raises(WorkbenchError, match=r"w\.pth' has changed"):
        other.apply(recipe)
    assert snapshot(other.model) == snapshot(net())
    with pytest.raises(AssertionError, match="not the weights"):
        run(wb.code())
    recipe["steps"][0]["request"]["source"] = str(file.rename(tmp_path / "chosen.pth"))
    other.apply(recipe)
    assert state(other.model) == state(net(2))


def test_a_load_from_a_model_is_refused_once_that_has_trained():
    wb, teacher = Workbench(net()), net(1)
    wb.load(teacher)
    assert state(run(wb.code(), source_model=teacher)) == state(teacher)
    teacher[2].bias.data[0] += 1
    with pytest.raises(WorkbenchError, match="'source_model' has changed"):
        Workbench(net()).apply(wb.recipe)


def test_streaming_refuses_a_step_that_brings_weights(tmp_path):
    torch.save(net().state_dict(), tmp_path / "w.pth")
    for edit in (GIVEN["replace"], GIVEN["insert"], lambda wb: wb.load(tmp_path / "w.pth")):
        edit(wb := Workbench(net(), X))
        with pytest.raises(WorkbenchError, match="Step 1"):
            workbench.apply_to_checkpoint(wb.recipe, tmp_path / "w.pth", tmp_path / "out", progress=False)


def test_a_recipe_with_no_record_of_the_weights_applies_and_says_so():
    wb = Workbench(net(), X)
    wb.replace("2", nn.Linear(8, 4))
    recipe = wb.recipe.to_dict()
    del recipe["steps"][0]["weights"]
    assert "does not hold the weights" in Workbench(net(), X).apply(Recipe.from_dict(recipe)).notes[0]
